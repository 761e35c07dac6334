"""Showing the machine that a PostgreSQL in the sandbox is alive.

Outside, the pid in `postmaster.pid` names no process. Before PostgreSQL takes such a lock for
stale, it looks whether anyone is attached to the System V segment on the file's seventh line. The
sandbox's segments cannot be seen either, so the broker attaches to one of its own and names that.
"""

from __future__ import annotations

import ctypes
import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import anyio

from ..base.paths import within_any
from ..keeper.held import HeldCall
from ..wire.line import close_all

_HEADER = struct.Struct("@iiNNIPQN")  # PGShmemHeader, which ends with the folder's device and inode
_MAGIC = 679834894
_LOCK = re.compile(rb"\d+\n(?:.*\n){5} *\d+ ( *\d{1,10})\n")
_MOST_SEGMENTS = 64
_PRIVATE = _REMOVE = 0  # IPC_PRIVATE and IPC_RMID

_segments: set[int] = set()


def take(call: HeldCall, writable: Sequence[str]) -> None:
    """The server is held as it opens its lock file. Its descriptors are the file and the folder."""
    with ExitStack() as held:
        try:
            with suppress(OSError):
                if within_any(os.readlink(f"/proc/self/fd/{call.fds[0]}"), writable):
                    _mark(call, held)
        finally:
            close_all(call.fds)
        kept = held.pop_all()

    async def keep() -> None:
        with kept, call.while_alive():
            call.reply()
            await anyio.sleep_forever()

    call.defer(keep, otherwise=0)


def _mark(call: HeldCall, held: ExitStack) -> None:
    lock, folder = call.fds
    status = os.fstat(lock)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1 or len(_segments) >= _MOST_SEGMENTS:
        return
    # Through the keeper's descriptor, the sandbox's read-only mounts still hold.
    with open(os.open(f"/proc/self/fd/{lock}", os.O_RDWR | os.O_NONBLOCK), "r+b", 0) as file:
        found = _LOCK.match(text := file.read(8192))
        if found and text.startswith(b"%d\n" % call.pid) and int(found[1]) not in _segments:
            segment = held.enter_context(_segment(os.fstat(folder)))
            line = (b"%d" % segment).rjust(len(found[1]))
            os.pwrite(file.fileno(), line + text[found.end(1) :], found.start(1))


@contextmanager
def _segment(folder: os.stat_result) -> Iterator[int]:
    """It is marked for removal at once, so that it ends with the broker. Linux still shows it."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.shmat.restype = ctypes.c_ssize_t
    header = _HEADER.pack(_MAGIC, os.getpid(), 0, 0, 0, 0, folder.st_dev, folder.st_ino)
    segment = libc.shmget(_PRIVATE, ctypes.c_size_t(len(header)), 0o600)
    address = libc.shmat(segment, None, 0)
    libc.shmctl(segment, _REMOVE, None)
    if address == -1:
        raise OSError(ctypes.get_errno(), "no shared memory")
    ctypes.memmove(address, header, len(header))
    _segments.add(segment)
    try:
        yield segment
    finally:
        _segments.discard(segment)
        libc.shmdt(ctypes.c_void_p(address))
