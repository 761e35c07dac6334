"""Streaming a log, damaged or not. Nothing here checks a MAC, so a record may hold anything."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ..errors import AuditError
from .chain import MAX_LINE, TORN, VERSION
from .encoding import from_json
from .files import in_use

Record = dict[str, Any]

# Quotes inside a string are escaped, so an argument cannot pass for a record.
_RECORD_START = re.compile(rb'\{"v":\d{1,9},"seq":')
_RECORD_END = re.compile(rb',"mac":"[0-9a-f]{32}"\}')


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError as error:
        raise AuditError(f"the audit log {path} is missing: {error.strerror}") from error
    except OSError as error:
        raise AuditError(f"cannot read the audit log {path}: {error.strerror}") from error


def lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line with its number. One too long to be a record comes back blank."""
    number = 0
    while line := file.readline(MAX_LINE):
        number += 1
        if len(line) == MAX_LINE and not line.endswith(b"\n"):
            while line and not line.endswith(b"\n"):
                line = file.readline(1 << 20)
            line = b"\n"
        yield number, line


def _growing_lines(file: BinaryIO, idle: Callable[[], None]) -> Iterator[tuple[int, bytes]]:
    """Like `lines`, but follow the file until its session closes it.

    A partial line is held back until it is complete.
    """
    number = 0
    while True:
        # Check the lock before reading, so that a session's last lines are not missed. An empty
        # file is not checked, because the check takes a lock, and a session that is about to claim
        # the file would then skip it.
        live = bool(os.fstat(file.fileno()).st_size) and in_use(file.fileno())
        position = file.tell()
        for _, line in lines(file):
            if live and not line.endswith(b"\n"):
                file.seek(position)  # the writer may yet remove this partial line
                break
            number += 1
            position = file.tell()
            yield number, line
        if not live:
            return
        idle()
        time.sleep(0.1)


def parse(line: bytes) -> Record | None:
    """The record on a line, or None if it holds none."""
    try:
        record = from_json(line)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    shape = type(record.get("v")), type(record.get("seq")), type(record.get("event"))
    return record if shape == (int, int, str) else None


def _salvage(line: bytes) -> Iterator[Record]:
    """The whole records in a line that has lost a newline or gained rubbish."""
    position = 0
    for end in _RECORD_END.finditer(line):
        start = max(
            (m.start() for m in _RECORD_START.finditer(line, position, end.end())), default=-1
        )
        if start >= 0 and (record := parse(line[start : end.end()])):
            yield record
        position = end.end()


def records(
    path: Path, warn: Callable[[str], None], *, idle: Callable[[], None] | None = None
) -> Iterator[Record]:
    """Every record that can be read, in the file's order. `warn` is called for each problem.

    With `idle`, a live log is followed to its end, and `idle` is called before each wait.
    """
    versions = {VERSION}
    with opened(path) as file:
        for number, line in _growing_lines(file, idle) if idle and file.seekable() else lines(file):
            if record := parse(line):
                if len(versions) == 1 and record["v"] not in versions:
                    versions.add(record["v"])
                    warn(f"line {number} has format version {record['v']}, and may be misread")
                yield record
                continue
            warn(f"line {number} is damaged")
            if not line.endswith(TORN):  # a torn line is a failed write, whose event never ran
                yield from _salvage(line)
