"""A developer's machine, in namespaces: a user database, a resolver and a few folders.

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

from support import ROOT

from .company import SYSTEM_BUNDLE

FETCHED = ROOT / "build/workday"

_NEW_USER_MOUNTS_AND_NETWORK, _PR_SET_CHILD_SUBREAPER = 0x50020000, 36
_RECURSIVE_BIND, _DETACH = 0x5000, 2
_SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x8914, 0x8916, 1
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def bind(source, target):
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, _RECURSIVE_BIND, None))


def _mirror(folder, copy, added):
    """Make `copy` show what `folder` holds, and the paths in `added` besides."""
    on_the_way = {parent for path in added for parent in Path(path).parents}
    for entry in folder.iterdir():
        if entry.is_symlink():
            (copy / entry.name).symlink_to(os.readlink(entry))
        elif entry.is_dir():
            (copy / entry.name).mkdir()
            if entry in on_the_way:
                _mirror(entry, copy / entry.name, added)
            else:
                bind(entry, copy / entry.name)


def _change_root(root, added):
    root.mkdir()
    _check(_libc.mount(b"tmpfs", bytes(root), b"tmpfs", 0, b"mode=755"))
    _mirror(Path("/"), root, added)
    for path, source in added.items():
        os.makedirs(f"{root}{path}", exist_ok=True)
        bind(source, f"{root}{path}")
    os.chdir(root)
    _check(_libc.pivot_root(b".", b"."))
    _check(_libc.umount2(b".", _DETACH))
    os.chdir("/")


def enter(scratch, home, bundle, system_folders=None, *, online=True):
    """Move in. Call this in an `isolated` test, before it has a second thread.

    `bundle`, unless it is None, takes the place of the system's certificates.
    `system_folders` maps paths that only root could make, such as /nix, to what is mounted there.
    """
    uid, gid, name = os.getuid(), os.getgid(), pwd.getpwuid(os.getuid()).pw_name
    _check(_libc.unshare(_NEW_USER_MOUNTS_AND_NETWORK))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        if online:  # Without a second address, Yarn warns that the machine is offline.
            address = socket.AF_INET, socket.inet_aton("192.0.2.1")
            fcntl.ioctl(sock, _SIOCSIFADDR, struct.pack("16sH2x4s16x", b"lo:1", *address))
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
    # Java and ssh take the home folder from the user database. A forge's user is named git.
    users = {name: home, "git": home / "code/remote"}
    lines = [f"{user}:x:{uid}:{gid}::{folder}:/bin/bash\n" for user, folder in users.items()]
    (scratch / "passwd").write_text("".join(lines))
    (scratch / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    (scratch / "empty").mkdir()
    mounts = {
        "/etc/passwd": scratch / "passwd",
        "/etc/resolv.conf": scratch / "resolv.conf",
        # Here root's files seem to be nobody's, which ssh refuses in plain bash too.
        "/etc/ssh/ssh_config.d": scratch / "empty",
        SYSTEM_BUNDLE: bundle,
    }
    for target, source in mounts.items():
        if source and os.path.exists(target):
            bind(source, target)
    if system_folders:
        _change_root(scratch / "root", system_folders)
    _check(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.bind(("127.0.0.1", 53))
    threading.Thread(target=_resolve, args=[resolver], daemon=True).start()


def _resolve(sock):
    while True:
        packet, client = sock.recvfrom(512)
        reply = dnslib.DNSRecord.parse(packet).reply()
        if reply.q.qtype == dnslib.QTYPE.A:
            reply.add_answer(dnslib.RR(reply.q.qname, rdata=dnslib.A("127.0.0.1")))
        sock.sendto(reply.pack(), client)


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
