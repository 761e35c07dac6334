"""Appending records to a session's log."""

from __future__ import annotations

import contextlib
import os
import pwd
import stat
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from ..errors import AuditError
from ..version import __version__
from . import files
from .chain import ENVELOPE, FIRST_PREV, MAX_LINE, TORN, VERSION, Signer
from .encoding import to_json
from .keys import own_key

OnLine = Callable[[bytes], None]


class AuditLog:
    """One session's log, which threads may share.

    If it is garbage-collected before `seal`, the file is closed and stays unsealed.
    """

    def __init__(
        self, path: Path, fd: int, session: str, signer: Signer, on_line: OnLine | None
    ) -> None:
        """Take ownership of `fd`. Use `create`, which also writes the start record."""
        self.path = path
        self.session = session
        self._fd = fd
        self._on_line = on_line
        self._close = weakref.finalize(self, os.close, fd)
        self._close.atexit = False  # an exit handler may yet seal the log
        self._signer = signer
        self._lock = threading.Lock()
        self._seq = 0
        self._prev = FIRST_PREV
        self._sealed = False
        self._torn = False
        self._second = -1
        self._second_text = ""
        self._size = 0  # the bytes of whole records that the file must still hold

    @classmethod
    def create(
        cls,
        target: str | os.PathLike[str] | None = None,
        on_line: OnLine | None = None,
        **fields: object,
    ) -> AuditLog:
        """Start a log in the logs folder, in the folder `target`, or in the file `target`.

        If the file `log.jsonl` is taken, the first free one of `log.2.jsonl`, `log.3.jsonl` and so
        on is used. `fields` go into the start record. `on_line` gets each line once it is written,
        in order, and must neither wait nor raise.
        """
        signer = Signer(own_key())
        session = os.urandom(8).hex()
        name = files.entry_name(session)
        start = {
            "user": user_name(),
            "host": os.uname().nodename,
            "version": __version__,
            **fields,
            "key_id": signer.key_id,
        }
        try:
            path, fd = files.open_log(target, name)
            log = cls(path, fd, session, signer, on_line)
            try:
                log._append("start", [start])
                files.register(path, name)
            except BaseException:
                log.close()
                raise
        except OSError as error:
            place = error.filename2 or error.filename or target or files.logs_dir()
            raise AuditError(f"cannot create the audit log: {place}: {error.strerror}") from error
        return log

    def write(self, event: str, fields: Mapping[str, object]) -> int:
        """Put a record in the file and return its `seq`, or raise `AuditError`."""
        return self.write_all(event, [fields])

    def write_all(self, event: str, records: Sequence[Mapping[str, object]]) -> int:
        """As `write`, for all of the records or none. Returns the `seq` of the last."""
        if event in ("start", "seal"):
            raise AuditError(f"only the audit log itself writes a {event} record")
        with self._lock:
            if self._sealed:
                raise AuditError(f"the audit log {self.path} is sealed")
            self._require_whole()
            return self._append(event, records)

    def seal(self) -> None:
        """Write the last record, flush to disk and close. The file is closed even on failure.

        Raises `AuditError` if records were lost. A truncated file still gets its seal, from which
        the verifier can tell how many are missing.
        """
        with self._lock:
            if self._sealed:
                return
            self._sealed = True
            try:
                try:
                    self._require_whole()
                finally:
                    self._append("seal", [{}])
                    os.fsync(self._fd)
            except OSError as error:
                raise self._failure(error.strerror) from error
            finally:
                self.close()

    def close(self) -> None:
        """Close the file without writing a seal."""
        self._sealed = True
        with contextlib.suppress(OSError):  # fsync reports every error that close could
            self._close()

    def _require_whole(self) -> None:
        """Raise if the file has lost its records, which a write to it would not reveal.

        No new file is started, because the running sandbox would have no read-only mount over it.
        A file that was only renamed has lost nothing, so it stays in use.
        """
        try:
            status = os.fstat(self._fd)
        except OSError as error:
            raise self._failure(error.strerror) from error
        if not status.st_nlink or (status.st_size < self._size and stat.S_ISREG(status.st_mode)):
            what = "truncated" if status.st_nlink else "deleted or replaced"
            raise self._failure(f"it was {what} during the session; start a new session")

    def _append(self, event: str, records: Sequence[Mapping[str, object]]) -> int:
        seq, mac, now = self._seq, self._prev, self._now()
        # A bare newline could complete a record whose write was reported as failed.
        lines = [TORN] if self._torn else []
        for fields in records:
            if not ENVELOPE.isdisjoint(fields):
                fields = {f"{k}_" if k in ENVELOPE else k: v for k, v in fields.items()}
            seq += 1
            record = {
                "v": VERSION,
                "seq": seq,
                "time": now,
                "event": event,
                **fields,
                "session": self.session,
                "prev": mac,
            }
            try:
                line, mac = self._signer.sign(to_json(record))
            except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
                raise self._failure(f"the {event} record is not JSON: {error}") from error
            if len(line) > MAX_LINE:
                raise self._failure(f"the {event} record is too long")
            lines.append(line)
        data = b"".join(lines)
        try:
            written = os.write(self._fd, data)
        except OSError as error:
            raise self._failure(error.strerror) from error
        if written < len(data):
            self._take_back(written)
            raise self._failure("no room for a whole record")
        self._seq, self._prev, self._torn = seq, mac, False
        self._size += written
        if self._on_line is not None:
            for line in lines[-len(records) :]:
                self._on_line(line)
        return seq

    def _take_back(self, size: int) -> None:
        try:
            os.ftruncate(self._fd, os.lseek(self._fd, 0, os.SEEK_CUR) - size)
        except OSError:  # for example, the file is append-only
            self._torn = True

    def _now(self) -> str:
        second, millis = divmod(time.time_ns() // 1_000_000, 1000)
        if second != self._second:
            self._second = second
            self._second_text = time.strftime("%Y-%m-%dT%H:%M:%S.%%03dZ", time.gmtime(second))
        return self._second_text % millis

    def _failure(self, cause: str | None) -> AuditError:
        return AuditError(f"cannot write the audit log {self.path}: {cause}")


def user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
