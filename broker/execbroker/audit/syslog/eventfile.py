"""A file of OCSF events, to which any number of sessions append."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
from contextlib import suppress

from ..reader import Record


class EventFile:
    """Takes the place of a `Collector`. Every failure is an `OSError`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd = self._open()

    def _open(self) -> int:
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        fd = os.open(self._path, flags, 0o600)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(errno.EINVAL, "it is not a regular file")
        return fd

    def send(self, record: Record, line: bytes) -> None:
        # The lock keeps another session's line from following a partial one that is taken back.
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        try:
            if (written := os.write(self._fd, line + b"\n")) <= len(line):
                os.ftruncate(self._fd, os.fstat(self._fd).st_size - written)
                raise OSError(errno.ENOSPC, "there is no room for a whole event")
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def check(self) -> None:
        """Move to a new file if this one was rotated away."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._fd)):
                return
        old, self._fd = self._fd, self._open()
        os.close(old)

    def close(self) -> None:
        os.close(self._fd)
