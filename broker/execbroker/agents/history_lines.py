"""Passing the lines that an agent appends to its history file on to the user's, by name.

A mount holds on to a file even after something outside has replaced it, so appends through the
mount alone would be lost.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from ..base.text import quote

_MAX_BYTES = 256 << 20


def lines_of(path: str) -> list[bytes]:
    """The complete lines of a file that may be missing."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read(_MAX_BYTES).split(b"\n")[:-1]
    return []


class Lines:
    """`mounted` is the file that the agent has: the user's own, or one with some of its lines."""

    def __init__(self, real: str, mounted: str, accepts: Callable[[bytes], bool]) -> None:
        self.real, self._accepts, self._is_shared = real, accepts, real == mounted
        self._fd = os.open(mounted, os.O_RDONLY)
        self._stamp = (-1, 0)
        self._seen = self._changed() or b""
        self._is_complete = True

    def _changed(self) -> bytes | None:
        status = os.fstat(self._fd)
        stamp, self._stamp = self._stamp, (status.st_size, status.st_mtime_ns)
        size = min(status.st_size, _MAX_BYTES)
        return None if stamp == self._stamp else os.pread(self._fd, size, 0)

    def _is_users(self) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self._fd), os.stat(self.real))
        return False

    def save(self) -> None:
        if (text := self._changed()) is None:
            return
        if self._is_users():
            self._seen = text
            return
        if self._is_shared and not (text.startswith(self._seen) and text.endswith(b"\n")):
            self._is_complete = False  # It may not be a file of lines at all.
            return
        known = Counter(self._seen.split(b"\n")[:-1])
        if self._is_shared:  # The replacement has the lines that came before it.
            known |= Counter(lines_of(self.real))
        new = list((Counter(text.split(b"\n")[:-1]) - known).elements())
        accepted = list(filter(self._accepts, new))
        if accepted:
            stamp, self._stamp = self._stamp, (-1, 0)  # A failure is tried again.
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with open(os.open(self.real, flags, 0o600), "ab") as file:
                file.write(b"\n".join(accepted) + b"\n")
            self._stamp = stamp
        self._seen = text
        self._is_complete = accepted == new and (self._is_complete or self._is_shared)

    def finish(self) -> str | None:
        """Returns a notice if something was not saved."""
        try:
            self.save()
        except OSError as error:
            return f"the agent's changes to {quote(self.real)} could not be saved: {error.strerror}"
        finally:
            os.close(self._fd)
        if self._is_complete:
            return None
        why = "it was replaced meanwhile" if self._is_shared else "they are not this project's"
        return f"some of the agent's changes to {quote(self.real)} were not saved, as {why}"
