"""A real Podman with storage of its own, and an image made from this machine's files."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from support import require

PATH = "/usr/bin:/bin"
# Not everything: tests need programs that the host has and the image lacks, such as make.
PROGRAMS = """
    bash sh git python3 grep sed find xargs
    [ basename cat chmod chown cp cut date dd dirname echo env false head id ln ls mkdir mkfifo
    mktemp mv nohup printenv printf pwd readlink realpath rm rmdir seq sleep sort stat stty tail
    base64 tee test timeout touch tr true truncate tty uname wc whoami yes
"""

# What a virtual machine with no systemd and low hard limits needs. It does no harm elsewhere.
CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]

[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{folder}/tmp"

[network]
network_config_dir = "{folder}/networks"
"""
STORAGE_CONF = """\
[storage]
driver = "{driver}"
runroot = "{folder}/run"
graphroot = "{folder}/storage"
rootless_storage_path = "{folder}/storage"
"""


def _podman(*args):
    return subprocess.run(["podman", *args], stdin=subprocess.DEVNULL, capture_output=True)


def _output(*argv):
    return subprocess.run(argv, capture_output=True, text=True).stdout


def _files():
    programs = [shutil.which(name, path=PATH) for name in PROGRAMS.split()]
    require(all(programs), f"the image needs these in {PATH}: {' '.join(PROGRAMS.split())}")
    python = shutil.which("python3", path=PATH)
    library = Path(_output(python, "-Ic", "import os; print(os.__file__)").strip()).parent
    modules = []
    for folder, folders, names in os.walk(library):
        unused = ("test", "site-packages", "config-", "ensurepip", "idlelib", "lib2to3")
        folders[:] = [name for name in folders if not name.startswith(unused)]
        modules += [os.path.join(folder, name) for name in names]
    linked = _output("ldd", *programs, *(name for name in modules if name.endswith(".so")))
    return [*programs, *modules, *re.findall(r"(/\S+) \(0x", linked), "/bin", "/lib"]


def _add(tar, path, seen):
    """Add a path with each folder and link on the way, so that it resolves as on the host."""
    if path in seen or path == "/":
        return
    seen.add(path)
    parent, name = os.path.split(path)
    _add(tar, parent, seen)
    if (real := os.path.join(os.path.realpath(parent), name)) != path:
        _add(tar, real, seen)
    elif os.path.exists(path):
        tar.add(path, recursive=False)
        if os.path.islink(path):
            _add(tar, os.path.normpath(os.path.join(parent, os.readlink(path))), seen)


def _pack(archive):
    seen = set()
    with tarfile.open(archive, "w") as tar:
        for path in _files():
            _add(tar, path, seen)
        for name in ("tmp", "var/tmp"):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            tar.addfile(entry)


@pytest.fixture(scope="session")
def image():
    """The image's name. While it lasts, `podman` sees only the tests' images and containers."""
    require(shutil.which("podman") and shutil.which("runc"), "needs podman and runc")
    name = "localhost/execbroker-test:latest"
    folder = Path(tempfile.mkdtemp(prefix="eb-podman-", dir="/var/tmp"))
    root = os.getuid() == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        patch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        (folder / "containers.conf").write_text(CONTAINERS_CONF.format(folder=folder))
        try:
            _pack(folder / "image.tar")
            # overlay is the faster, and cannot stand on every file system.
            for driver in ("overlay", "vfs"):
                storage = STORAGE_CONF.format(folder=folder / driver, driver=driver)
                (folder / "storage.conf").write_text(storage)
                shutil.rmtree(folder / "tmp", ignore_errors=True)
                done = _podman("import", f"--change=ENV PATH={PATH}", folder / "image.tar", name)
                if done.returncode == 0:
                    break
            require(done.returncode == 0, f"podman cannot import: {done.stderr.decode()}")
            yield name
        finally:
            _podman("rm", "--all", "--force", "--time=0")
            if os.path.ismount(mount := folder / "overlay/storage/overlay"):
                subprocess.run(["umount", mount], check=False)
            if not root:
                _podman("unshare", "rm", "-rf", folder)
            shutil.rmtree(folder, ignore_errors=True)
