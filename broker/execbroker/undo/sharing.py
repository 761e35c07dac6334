"""Noticing that another program had a database open for writing while a command did.

Their rows are then mixed in one file, which no undo may take back. Writes make no stop, so this
counts: the kernel reports each close of the file, and the keeper each open by the session.
"""

from __future__ import annotations

import ctypes
import os
import stat
import struct
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from .content import Beneath
from .holders import descriptors, is_open
from .reading import reading
from .records import Step

SIDE_FILES = ("-wal", "-shm", "-journal")
SQLITE = b"SQLite format 3\0"

_NAMES = (".db", ".sqlite", ".sqlite3")
_SMALLEST_PAGE = 512
_CLOSE_WRITE, _OVERFLOW = 0x8, 0x4000  # See inotify(7).
_EVENT = struct.Struct("iIII")
_MOST_UNREAD = 1000
_CALL = 2_000_000  # An open is made within this many nanoseconds of its stop.


class _Watch(Struct):
    number: int
    """It is -1 if the file could not be watched."""
    file: tuple[int, int]
    began: int
    early: int = 0
    """How many of the session's opens came before the watch."""
    open_then: int = 0
    """How many of those were still open. It is counted only if there are several."""
    later: int = 0


class Sharing:
    def __init__(self, beneath: Beneath, now: Callable[[], int]) -> None:
        self._beneath, self._now = beneath, now
        self._opens = Counter[str]()
        self._watches: dict[str, _Watch] = {}
        self._closes = Counter[int]()
        self._events: _Inotify | None = None
        self._unread = 0

    def note(self, step: Step) -> None:
        """The session is about to open a file for writing."""
        path, size = step.path, step.before.size if step.before else 0
        if (watch := self._watches.get(path)) is not None:
            self._count(watch, step.time)
        elif path.endswith(SIDE_FILES):
            base = path.rpartition("-")[0]
            if base in self._opens and (watch := self._watch(base, is_known=True)):
                for _ in range(self._opens.pop(base)):
                    self._count(watch, 0)
        else:
            may_be = not size % _SMALLEST_PAGE if size else path.endswith(_NAMES)
            if may_be and (watch := self._watch(path, is_known=not size)):
                for _ in range(self._opens.pop(path, 0)):
                    self._count(watch, 0)
                self._count(watch, step.time)
            else:
                self._opens[path] += 1
        if self._watches:
            self._unread += 1
            if self._unread > _MOST_UNREAD:
                self._read()

    def _count(self, watch: _Watch, when: int) -> None:
        if when > watch.began - _CALL:
            watch.later += 1
            return
        watch.early += 1
        if watch.early == 2:
            own = sum(w and file == watch.file and _is_traced(p) for p, file, w in descriptors())
            self._read()
            watch.open_then = own + self._closes[watch.number]

    def _watch(self, path: str, *, is_known: bool) -> _Watch | None:
        """None if the file is no database."""
        began = self._now()
        with suppress(OSError), self._beneath.parent(path) as (folder, name):
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            try:
                status = os.fstat(fd)
                if not stat.S_ISREG(status.st_mode):
                    return None
                with reading(folder, name) as file:
                    if not is_known and os.pread(file, len(SQLITE), 0) != SQLITE:
                        return None
                self._events = self._events or _Inotify()
                # The kernel merges equal events that are adjacent, and the folder's part them.
                number = self._events.add(fd) if self._events.add(folder) >= 0 else -1
            finally:
                os.close(fd)
            self._read()
            self._closes[number] = 0
            self._watches[path] = _Watch(number, (status.st_dev, status.st_ino), began)
        return self._watches.get(path)

    def _read(self) -> None:
        self._unread = 0
        for number, mask in self._events.read() if self._events else ():
            if mask & _OVERFLOW:
                for watch in self._watches.values():
                    watch.number = -1
            elif mask & _CLOSE_WRITE:
                self._closes[number] += 1

    def was_shared(self, path: str) -> bool:
        """Call this once the session has closed the file. If it cannot be told, it is so."""
        self._opens.pop(path, None)
        if path not in self._watches:
            return False
        is_held = is_open(self._beneath, path)
        self._read()
        watch = self._watches.pop(path)
        closes = self._closes.pop(watch.number, 0)
        if not self._watches:
            self._events = None
            self._closes.clear()
        own = watch.later + min(watch.early, max(watch.open_then, 1))
        return is_held or watch.number < 0 or closes > own


def _is_traced(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        return b"\nTracerPid:\t0\n" not in file.read()
    return True


class _Inotify:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._fd: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def __del__(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)

    def add(self, fd: int) -> int:
        path = f"/proc/self/fd/{fd}".encode()
        return int(self._libc.inotify_add_watch(self._fd, path, _CLOSE_WRITE))

    def read(self) -> list[tuple[int, int]]:
        """The number of each waiting event's watch, and its mask."""
        found = []
        with suppress(OSError):
            while data := os.read(self._fd, 1 << 16):
                at = 0
                while at < len(data):
                    number, mask, _, length = _EVENT.unpack_from(data, at)
                    found.append((number, mask))
                    at += _EVENT.size + length
        return found
