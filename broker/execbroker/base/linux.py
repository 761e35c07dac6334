"""What the broker needs from Linux beyond POSIX."""

from __future__ import annotations

import errno
import os
import socket
import struct


def peer_pid(sock: socket.socket) -> int | None:
    """The process that made the other end, as the broker's namespace numbers it."""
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


def rename_without_replacing(folder: int, name: str, new_folder: int, new_name: str) -> None:
    """Raise `FileExistsError` if the new name is taken. The folders are descriptors."""
    import ctypes

    if call := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None):
        if call(folder, os.fsencode(name), new_folder, os.fsencode(new_name), 1) == 0:
            return
        if (number := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS):
            raise OSError(number, os.strerror(number))
    # This C library or file system cannot do it in one step.
    if os.access(new_name, os.F_OK, dir_fd=new_folder, follow_symlinks=False):
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
    os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)
