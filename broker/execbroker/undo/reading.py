"""Reading a file on which this very process may have a lock.

Closing any descriptor of a file drops all of the process's POSIX locks on it. An application that
embeds the broker would so lose its hold on a database, which the next writer could then corrupt.
Such a descriptor is therefore parked, and used again, until the application has closed its own.
"""

from __future__ import annotations

import fcntl
import os
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_FLOCK = struct.Struct("hhqqi4x")
_ANY_LOCK = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_SMALLEST_PAGE = 512
_INTERVAL = 0.2  # seconds

_File = tuple[int, int]
_lock = threading.Lock()
_parked: dict[int, _File] = {}
_own: set[int] = set()  # These are the descriptors that are parked or in use.
_closer: threading.Thread | None = None


@contextmanager
def reading(folder: int | None, name: str) -> Iterator[int]:
    """A descriptor of the file or folder, whose offset may be anywhere. No link is followed."""
    fd = _unpark(folder, name) if _parked else None
    if fd is None:
        _own.add(fd := os.open(name, _READING, dir_fd=folder))
    try:
        yield fd
    finally:
        if (file := _at_risk(fd)) and _is_open_here(file):
            _park(fd, file)
        else:
            _close(fd)


def _close(fd: int) -> None:
    _own.discard(fd)
    os.close(fd)


def _file(status: os.stat_result) -> _File:
    return status.st_dev, status.st_ino


def _at_risk(fd: int) -> _File | None:
    """The file, if anyone has a lock on it, or if it may be a database that is about to get one."""
    with suppress(OSError):
        status = os.fstat(fd)
        if status.st_size and not status.st_size % _SMALLEST_PAGE:
            return _file(status)
        if _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _ANY_LOCK))[0] != fcntl.F_UNLCK:
            return _file(status)
    return None


def _is_open_here(file: _File) -> bool:
    """Whether the rest of this process has it open. If that cannot be told, it is so."""
    try:
        others = set(map(int, os.listdir("/proc/self/fd"))) - _own
    except OSError:
        return True
    for fd in others:
        with suppress(OSError):
            if _file(os.fstat(fd)) == file and not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
                return True
    return False


def _park(fd: int, file: _File) -> None:
    global _closer
    with _lock, suppress(RuntimeError):  # With no thread to be had, the next one tries again.
        _parked[fd] = file
        if _closer is None or not _closer.is_alive():
            _closer = threading.Thread(target=_close_in_time, name="execbroker-locks", daemon=True)
            _closer.start()


def _unpark(folder: int | None, name: str) -> int | None:
    wanted = _file(os.lstat(name, dir_fd=folder))
    with _lock:
        for fd, file in _parked.items():
            if file == wanted:
                del _parked[fd]
                return fd
    return None


def _close_in_time() -> None:
    global _closer
    while True:
        time.sleep(_INTERVAL)
        with _lock:
            for fd, file in list(_parked.items()):
                if not _is_open_here(file):
                    del _parked[fd]
                    _close(fd)
            if not _parked:
                _closer = None
                return
