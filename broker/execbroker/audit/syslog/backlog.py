"""How far each log has been sent to a syslog collector.

A log with records to send has a bookmark file in the state folder, locked by the session that sends
them. If that session ends first, a later session continues from the bookmark.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from ...base import locations
from .. import files, reader
from ..chain import MAX_LINE, Signer
from ..encoding import from_json, to_json
from .collector import Destination

_IN_FLIGHT = 16 << 20  # more than Linux's socket buffers hold by default, at both ends together


def _folder(to: Destination) -> Path:
    return locations.state_dir() / ("unsent" if to.setting == "syslog" else f"unsent-{to.setting}")


class Backlog:
    """The records of one log that are still to be sent."""

    def __init__(self, bookmark: Path, address: str, log: Path | None = None) -> None:
        """Create a bookmark for `log`, or without `log`, continue from an existing bookmark.

        Raises `OSError` or `ValueError`.
        """
        self._bookmark, self._address = bookmark, address
        with ExitStack() as stack:
            self._fd = os.open(bookmark, os.O_RDWR | (os.O_CREAT if log else 0), 0o600)
            stack.callback(os.close, self._fd)
            fcntl.flock(self._fd, fcntl.LOCK_EX | (0 if log else fcntl.LOCK_NB))
            self._offset, self.sent = 0, 0
            if log is None:
                meant, name, self._offset, self.sent = from_json(os.read(self._fd, 1 << 16))
                if meant != address or not os.fstat(self._fd).st_nlink:
                    raise ValueError("the bookmark is another collector's, or is done with")
            self._log = log or Path(name)
            try:
                self._file = stack.enter_context(files.open_regular(self._log))
            except FileNotFoundError:
                bookmark.unlink()
                raise
            self._save()
            self._owned = stack.pop_all()
        self._doubted = self._recent = self._offset, self.sent

    @classmethod
    def start(cls, session: str, log: Path, to: Destination) -> Backlog:
        _folder(to).mkdir(mode=0o700, parents=True, exist_ok=True)
        return cls(_folder(to) / session, to.address, log)

    @classmethod
    def left_over(cls, to: Destination) -> Iterator[Backlog]:
        """The backlogs that ended sessions left for this collector."""
        for bookmark in _folder(to).glob("*"):
            with suppress(OSError, ValueError, TypeError):
                yield cls(bookmark, to.address)

    def unsent(self, signer: Signer) -> Iterator[tuple[reader.Record, bytes]]:
        """Yield each record and its line. A record counts as sent when the next is requested."""
        for record, line in self._signed(signer):
            yield record, line
            self.sent = record["seq"]

    def _signed(self, signer: Signer) -> Iterator[tuple[reader.Record, bytes]]:
        # The writer removes a partial line, so seek away first to discard stale buffered data.
        self._file.seek(0, os.SEEK_END)
        self._file.seek(self._offset)
        while (line := self._file.readline(MAX_LINE)).endswith(b"\n"):
            # A sandbox may have been able to write an ended session's log, so check each MAC.
            record = reader.parse(line) if signer.signed(line) else None
            if record and record["session"] == self._bookmark.name:
                yield record, line[:-1]
            self._advance()

    def _advance(self) -> None:
        """Count the line that was read last as dealt with."""
        self._offset = self._file.tell()
        if self._offset - self._recent[0] > _IN_FLIGHT:
            self._doubted, self._recent = self._recent, (self._offset, self.sent)

    @property
    def empty(self) -> bool:
        return self._offset >= os.fstat(self._file.fileno()).st_size

    def rewind(self) -> None:
        """Go back to resend what a lost connection may have dropped.

        Syslog has no acknowledgements, so there is no way to know what arrived.
        """
        self._offset, self.sent = self._recent = self._doubted

    def close(self, done: bool) -> None:
        with suppress(OSError), self._owned:
            if done:
                self._bookmark.unlink()
            else:
                self._save()

    def _save(self) -> None:
        data = to_json([self._address, self._log, self._offset, self.sent])
        os.pwrite(self._fd, data.ljust(os.fstat(self._fd).st_size), 0)
