"""A developer's machine, in namespaces: a home folder with the usual settings, and a resolver.

Every name resolves to loopback, where `servers.py` listens.
"""

import ctypes
import fcntl
import os
import pwd
import shutil
import signal
import socket
import struct
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import dnslib

from support import PYTHON, ROOT, script

FETCHED = ROOT / "build/workday"
TOKEN = "dummy-token-0123456789"

_NEW_USER_MOUNTS_AND_NETWORK, _BIND, _PR_SET_CHILD_SUBREAPER = 0x50020000, 0x1000, 36
_SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x8914, 0x8916, 1
_libc = ctypes.CDLL(None, use_errno=True)

_SETTINGS = {
    ".config/pip/pip.conf": """[global]
index-url = http://python.example/simple/
extra-index-url =
find-links =
trusted-host = python.example
disable-pip-version-check = true
progress-bar = off
""",
    ".config/uv/uv.toml": 'index-url = "http://python.example/simple/"\n',
    ".npmrc": f"""registry=http://node.example/
//node.example/:_authToken={TOKEN}
audit=false
fund=false
update-notifier=false
""",
    ".yarnrc": 'registry "http://node.example/"\ndisable-self-update-check true\n',
    ".cargo/config.toml": """[source.crates-io]
replace-with = "mirror"
[source.mirror]
registry = "sparse+http://rust.example/"
""",
    ".config/go/env": "GOPROXY=http://go.example\nGOSUMDB=off\n",
    ".m2/settings.xml": """<settings><mirrors><mirror>
<id>mirror</id><mirrorOf>*</mirrorOf><url>http://java.example/</url>
</mirror></mirrors></settings>
""",
    ".gitconfig": """[user]
name = Test
email = test@git.example
[init]
defaultBranch = main
[filter "lfs"]
clean = git-lfs clean -- %f
smudge = git-lfs smudge -- %f
process = git-lfs filter-process
required = true
[lfs]
locksverify = false
""",
}
_CACHES = [".cache/pip", ".npm", ".local/share/pnpm", "go/pkg", ".gradle", ".m2/repository"]


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def enter(scratch):
    """Move in. Call this in an `isolated` test, before it has a second thread."""
    uid, gid, name = os.getuid(), os.getgid(), pwd.getpwuid(os.getuid()).pw_name
    _check(_libc.unshare(_NEW_USER_MOUNTS_AND_NETWORK))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        # Without a second address, Yarn warns that the machine is offline.
        address = socket.AF_INET, socket.inet_aton("192.0.2.1")
        fcntl.ioctl(sock, _SIOCSIFADDR, struct.pack("16sH2x4s16x", b"lo:1", *address))
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
    # Java and ssh take the home folder from the user database.
    (scratch / "passwd").write_text(f"{name}:x:{uid}:{gid}::{scratch}/user/home:/bin/bash\n")
    (scratch / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    for folder in ("tools", "empty"):
        (scratch / folder).mkdir()
    mounts = {
        "/etc/passwd": scratch / "passwd",
        "/etc/resolv.conf": scratch / "resolv.conf",
        # Here root's files seem to be nobody's, which ssh refuses in plain bash too.
        "/etc/ssh/ssh_config.d": scratch / "empty",
        scratch / "tools": FETCHED,  # The checkout may be under /tmp, which a sandbox hides.
    }
    for target, source in mounts.items():
        if os.path.exists(target):
            _check(_libc.mount(bytes(source), os.fsencode(target), None, _BIND, None))
    _check(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.bind(("127.0.0.1", 53))
    threading.Thread(target=_resolve, args=[resolver], daemon=True).start()


def stay(scratch):
    """In the place of `enter`, for a task that must see who owns root's files."""
    shutil.copytree(FETCHED / "python", scratch / "tools/python", symlinks=True)
    shutil.copytree(FETCHED / "wheels", scratch / "tools/wheels")


def _resolve(sock):
    while True:
        packet, client = sock.recvfrom(512)
        reply = dnslib.DNSRecord.parse(packet).reply()
        if reply.q.qtype == dnslib.QTYPE.A:
            reply.add_answer(dnslib.RR(reply.q.qname, rdata=dnslib.A("127.0.0.1")))
        sock.sendto(reply.pack(), client)


def furnish(scratch, caches=True):
    """Make the home folder, and return the user's variables."""
    home, tools = scratch / "user/home", scratch / "tools"
    for name, text in _SETTINGS.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    for name in _CACHES if caches else ():
        (home / name).mkdir(parents=True)
    programs = home / ".local/bin"
    for name in ("pipx", "poetry", "tox", "pre-commit"):
        script(programs / name, f'exec {tools}/python/bin/python -m {name.replace("-", "_")} "$@"')
    for name in ("uv", "uvx"):
        (programs / name).symlink_to(tools / "python/bin" / name)
    for name in ("pnpm", "yarn"):
        (programs / name).symlink_to(tools / "node/node_modules/.bin" / name)
    (programs / "python3").symlink_to(PYTHON)
    script(programs / "pip", 'exec python3 -m pip "$@"')
    postgres = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")))[-1:]
    inherited = [path for path in os.get_exec_path() if not path.startswith(str(ROOT))]
    return {
        "HOME": str(home),
        "PATH": ":".join([str(programs), *postgres, "/usr/bin", *inherited]),
        "USER": pwd.getpwuid(os.getuid()).pw_name,
        "LANG": "C.UTF-8",
        "VIRTUALENV_NO_PERIODIC_UPDATE": "1",  # It would ask the public index, in the background.
        "GIT_AUTHOR_DATE": "2025-01-01T00:00:00Z",
        "GIT_COMMITTER_DATE": "2025-01-01T00:00:00Z",
        # Cargo before 1.68, such as Debian 12's, needs these for a sparse index.
        "RUSTC_BOOTSTRAP": "1",
        "CARGO_UNSTABLE_SPARSE_REGISTRY": "true",
    }


def end_daemons():
    """End what a command left running, such as gpg-agent. Orphans become our children."""
    while children := Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
        for pid in map(int, children):
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def remove(folder):
    """Go makes its cache read-only, and an overlay leaves a folder that nobody can enter."""
    subprocess.run(["chmod", "-R", "u+rwX", folder], check=True)
    shutil.rmtree(folder)
