"""Reading and verifying a log for its summary."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from ...base.text import printable
from ...errors import AuditError
from .. import keys, reader, sources, verifier
from ..verifier import Finding
from .context import Context
from .summary import Summary

_MAX_PROBLEMS = 10


class Overview:
    """Summarises logs. One that cannot be read or verified still gets a summary, which says so."""

    def __init__(self, key: Path) -> None:
        self._key: bytes | AuditError
        try:
            self._key = keys.read_key(key)
        except AuditError as error:
            self._key = error

    def read(
        self, log: Path, consume: Callable[[Iterator[reader.Record]], object] | None = None
    ) -> tuple[Summary, list[str]]:
        """The summary, and the problems met in reading. `consume` is given the records too."""
        summary = Summary(printable(str(log)))
        if session := sources.named_session(log):  # all that is known of a missing log
            day, time = log.name[:8], log.name[9:15]
            summary.session = session
            summary.started = f"{day[:4]}-{day[4:6]}-{day[6:]}T{time[:2]}:{time[2:4]}:{time[4:]}Z"
        problems: list[str] = []

        def warn(problem: str) -> None:
            if len(problems) <= _MAX_PROBLEMS:
                problems.append(problem if len(problems) < _MAX_PROBLEMS else "and more")

        try:
            before = _stamp(log)
            finding = self._verify(log)
            if finding.state != "missing":
                records = summary.follow(Context().follow(reader.records(log, warn)))
                if consume:
                    consume(records)
                deque(records, maxlen=0)
            if _stamp(log) != before and finding.state == "intact":
                # The log is read twice, and lines that were not checked must not pass for intact.
                finding = Finding("unverified", "the log changed while it was read; try again")
        except AuditError as error:
            finding = Finding("unreadable", str(error))
        summary.finish(finding, problems)
        return summary, problems

    def _verify(self, log: Path) -> Finding:
        if os.path.exists(log) and not log.is_file():
            raise AuditError(f"the audit log {log} is not a regular file")
        if isinstance(self._key, bytes):
            return verifier.verify(log, self._key)
        return verifier.absence(log) or Finding("unverified", str(self._key))


def _stamp(log: Path) -> tuple[int, int, int] | None:
    try:
        status = log.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
