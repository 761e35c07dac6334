"""An ordinary user's home folder, under /home, with the project in it.

Agents behave differently under /tmp and /var/tmp. So pytest moves into a mount namespace with a
/home of its own before it starts its workers, and the machine's stays as it is.
"""

import ctypes
import os
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import require

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_CAPABILITY_VERSION_3 = 0x20080522
_MARK = Path("/home/.of-the-tests")
_libc = ctypes.CDLL(None, use_errno=True)

DOTFILES = {
    ".gitconfig": "[user]\nname = Me\nemail = me@mail.example\n[init]\ndefaultBranch = main\n",
    ".inputrc": "set completion-ignore-case on\n",
    ".vimrc": "set number\n",
}
"""These are links into ~/dotfiles."""
BELONGINGS = [
    ".bash_history",
    ".cache/thumbnails/a.png",
    ".config/notes/state.json",
    ".local/share/notes/diary.db",
    "Documents/taxes.txt",
    "code/other/README.md",
]


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _bind(source, target):
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, _BIND | _RECURSIVE, None))


def _cover_home(store):
    uid, gid = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_MOUNTS):
        _check(_libc.unshare(_NEW_USER | _NEW_MOUNTS))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _check(_libc.mount(None, b"/", None, _RECURSIVE | _PRIVATE, None))
    # The checkout, Python or Node may be in one of these.
    present = {path: os.open(path, os.O_PATH) for path in Path("/home").iterdir() if path.is_dir()}
    _bind(store, "/home")
    for path, fd in present.items():
        path.mkdir()
        _bind(f"/proc/self/fd/{fd}", path)
        os.close(fd)
    if uid:
        _check(_libc.capset(struct.pack("II", _CAPABILITY_VERSION_3, 0), bytes(24)))
    _MARK.touch()


def _remove(folder):
    """An overlay leaves a folder that nobody can enter."""
    subprocess.run(["chmod", "-R", "u+rwX", folder], stderr=subprocess.DEVNULL)
    subprocess.run(["rm", "-rf", "--one-file-system", folder], stderr=subprocess.DEVNULL)


def pytest_configure(config):
    if not _MARK.exists() and not config.option.collectonly:
        store = tempfile.mkdtemp(prefix="execbroker-test-", dir="/var/tmp")
        config.add_cleanup(lambda: _remove(store))
        try:
            _cover_home(store)
        except OSError as error:
            print(f"cannot make a /home for the agents' tests: {error}")


@pytest.fixture(autouse=True)
def home(home, monkeypatch):
    require(_MARK.exists(), "needs a mount namespace, and this folder on pytest's command line")
    path = Path(tempfile.mkdtemp(prefix="user-", dir="/home"))
    files = {f"dotfiles/{name}": text for name, text in DOTFILES.items()}
    for name, text in (files | dict.fromkeys(BELONGINGS, "the user's own\n")).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    for name in DOTFILES:
        (path / name).symlink_to(f"dotfiles/{name}")
    monkeypatch.setenv("HOME", str(path))
    yield path
    _remove(path)


@pytest.fixture
def workspace(home):
    path = home / "code/shop"
    path.mkdir()
    return path
