"""A live session's entry in the list: a private folder in the state folder.

A request and its reply are regular files there, so only who can write the folder can send one. The
FIFO `bell` is just a doorbell, because a sandbox could write to it through a read-only mount.
Unlike inotify it is not rationed, and unlike a socket it takes a path of any length.

A POSIX lock on the bell proves that the session lives. The kernel drops it when the broker ends, no
fork inherits it, and it needs no pid. But it also goes when its process closes any descriptor of
the bell, so a process never opens a bell of its own a second time.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import shutil
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from io import FileIO
from pathlib import Path
from typing import Any

from ..base import atomic, locations

ABOUT, BELL, REQUEST, REPLY = "about", "bell", "request-", "reply-"

_FLOCK = struct.Struct("hhqqi4x")
_own: dict[tuple[int, str], FileIO] = {}  # The key is a pid, which a fork changes, and a session.


def folder() -> Path:
    """Where the entries are."""
    return locations.private_state("sessions")


@cache
def _boot() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().strip().decode()
    return ""


class Entry:
    """The session's own side. `about` is what others can read without asking it."""

    def __init__(self, session: str, about: Mapping[str, object]) -> None:
        self.place = folder() / session
        self.outlives_session = False
        """If set, the lock stays until the process exits, and so `stop` waits for that."""
        if session.startswith("0"):  # One start in 16 clears away what killed brokers have left.
            alive(self.place.parent)
        facts = {"started": time.time(), "boot": _boot(), "host": os.uname().nodename}
        with ExitStack() as undo:
            # The folder has a hidden name until it is locked and complete.
            draft = self.place.with_name(f".{session}")
            draft.mkdir(0o700)
            undo.callback(shutil.rmtree, draft, ignore_errors=True)
            (draft / ABOUT).write_bytes(json.dumps({**about, **facts}).encode())
            os.mkfifo(draft / BELL, 0o600)
            fd = os.open(draft / BELL, os.O_RDWR | os.O_NONBLOCK)
            undo.callback(os.close, fd)
            self.bell = FileIO(fd, "r+", closefd=False)  # Or Python's exit would unlock it early.
            fcntl.lockf(self.bell, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._key = os.getpid(), session
            _own[self._key] = self.bell
            undo.callback(_own.pop, self._key)
            draft.rename(self.place)
            undo.pop_all()

    def close(self) -> None:
        shutil.rmtree(self.place, ignore_errors=True)
        if not self.outlives_session:
            del _own[self._key]
            fd = self.bell.fileno()
            self.bell.close()
            os.close(fd)

    def amend(self, **changes: object) -> None:
        with suppress(OSError):
            about = json.loads((self.place / ABOUT).read_bytes())
            atomic.write(self.place / ABOUT, json.dumps(about | changes).encode())

    def take_requests(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each new request, with its number. Whichever side deletes one first has it."""
        self.bell.read(1 << 16)
        for path in self.place.glob(f"{REQUEST}*"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                if path.is_file():
                    text = path.read_bytes()
                    path.unlink()
                    request = json.loads(text)
                    if time.time() < request["until"]:  # Its sender may have been killed.
                        yield path.name.removeprefix(REQUEST), request

    def reply(self, number: str, reply: Mapping[str, object]) -> None:
        with suppress(OSError):
            atomic.write(self.place / f"{REPLY}{number}", json.dumps(reply).encode())


class Bell:
    """A session's bell, as others hold it."""

    def __init__(self, file: FileIO, is_own: bool) -> None:
        self._file, self._is_own = file, is_own

    def ring(self) -> None:
        with suppress(BrokenPipeError, ValueError):  # The session has just ended.
            self._file.write(b"\0")

    def holder(self) -> int | None:
        """The broker's pid, which is 0 if it is in another pid namespace, or None if it is gone."""
        if self._is_own:
            return None if self._file.closed else os.getpid()
        found = fcntl.fcntl(self._file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        kind, *_, pid = _FLOCK.unpack(found)
        return None if kind == fcntl.F_UNLCK else max(int(pid), 0)


@contextmanager
def bell_of(place: Path) -> Iterator[Bell | None]:
    """The bell of an entry, or None if no process of this machine keeps that."""
    if own := _own.get((os.getpid(), place.name)):
        yield Bell(own, is_own=True)
        return
    try:
        fd = os.open(f"{place}/{BELL}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno not in (errno.ENXIO, errno.ENOENT, errno.ENOTDIR):
            raise
        fd = None
    if fd is None:
        yield None
        return
    with FileIO(fd, "w") as file:
        bell = Bell(file, is_own=False)
        yield None if bell.holder() is None else bell


def alive(parent: Path) -> dict[Path, int]:
    """Each live entry, with its `Bell.holder`. Those that are surely dead are deleted."""
    found = {}
    for place in (parent / name for name in os.listdir(parent) if not name.startswith(".")):
        with suppress(PermissionError), bell_of(place) as bell:
            if bell is not None and (pid := bell.holder()) is not None:
                found[place] = pid
            elif not _is_another_machines(place):
                shutil.rmtree(place, ignore_errors=True)
    return found


def _is_another_machines(place: Path) -> bool:
    """A FIFO does not reach across a shared home, so there a live session looks dead."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        about = json.loads((place / ABOUT).read_bytes())
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        rebooted = about["host"] == os.uname().nodename and about["started"] < booted
        return about["boot"] != _boot() and not rebooted
    return False
