"""What the broker needs from Linux beyond POSIX. On other systems these return None or False."""

from __future__ import annotations

import socket
import struct


def peer_pid(sock: socket.socket) -> int | None:
    """The process that made the other end, as the broker's namespace numbers it."""
    if not hasattr(socket, "SO_PEERCRED"):
        return None
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[0]) or None


def is_stopped(pid: int) -> bool:
    """Whether the process is stopped, either by job control or by its tracer."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b") ")[2].startswith((b"T", b"t"))
    except OSError:
        return False


def own_status(field: str) -> str | None:
    """A line of this process's status, such as `Umask`."""
    try:
        with open("/proc/self/status", errors="replace") as status:
            return status.read().split(f"\n{field}:")[1].split()[0]
    except (OSError, IndexError):
        return None
