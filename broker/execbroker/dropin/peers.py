"""Who may use a drop-in shell's socket: its user, from outside every sandbox."""

from __future__ import annotations

import os
import socket
import struct

# Every sandboxed process descends from one of these programs, which also adopts its orphans.
# The names are as the kernel shortens them.
_GUARDS = (b"execbroker-keep", b"execbroker-conf")


def _is_sandboxed(pid: int) -> bool:
    with open(f"/proc/{pid}/status", "rb") as status:
        if b"\nNoNewPrivs:\t0" in status.read():  # Every backend sets this flag for good.
            return False
    above = dict(_lineage(os.getpid()))  # the broker itself may be running under a keeper
    return any(name in _GUARDS and up not in above for up, name in _lineage(pid))


def _lineage(pid: int) -> list[tuple[int, bytes]]:
    found = []
    while pid > 1:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            head, _, tail = stat.read().rpartition(b") ")
        found.append((pid, head.partition(b"(")[2]))
        pid = int(tail.split()[1])
    return found


def objection(sock: socket.socket) -> str | None:
    """Why the peer is refused. Hiding the socket is not enough: Landlock cannot always."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if uid != os.geteuid():
        return "this broker is another user's"
    try:
        return "the drop-in shell cannot be used from a sandbox" if _is_sandboxed(pid) else None
    except OSError:
        return "cannot tell whether the caller is in a sandbox"
