"""Checking a log against its key, in one pass and constant memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from .chain import FIRST_PREV, TORN, VERSION, Signer
from .files import in_use
from .reader import Record, lines, opened, parse
from .sources import named_session

State = Literal[
    "intact",
    "unsealed",
    "damaged",
    "tampered",
    "wrong key",
    "unreadable",
    "missing",
    "unverified",
    "unconfirmed",
]


@dataclass(frozen=True, slots=True)
class Finding:
    state: State
    detail: str
    line: int | None = None
    """The first line at fault."""
    live: bool = False
    """Whether the log has no seal only because its session is still running."""


class _Line(NamedTuple):
    number: int
    text: bytes
    record: Record
    """Empty if the line holds none."""
    signed: bool


def absence(path: Path) -> Finding | None:
    """The finding for a log that is not there."""
    try:
        path.stat()
    except FileNotFoundError:
        if path.is_symlink():
            return Finding("missing", f"{path.readlink()} was deleted or moved")
        session = named_session(path)
        gone = f"the log of session {session} was deleted or moved" if session else "no such file"
        return Finding("missing", gone)
    except OSError:
        pass  # opening it will name the cause
    return None


def verify(path: Path, key: bytes) -> Finding:
    if gone := absence(path):
        return gone
    signer = Signer(key)
    with opened(path) as file:
        # Check the lock first, so that a session that ends meanwhile is not reported as crashed.
        live = bool(file.seekable() and path.stat().st_size) and in_use(file.fileno())
        stream = (_Line(n, text, parse(text) or {}, signer.signed(text)) for n, text in lines(file))
        last: Record = {}
        torn = None
        for line in stream:
            if _follows(line, last):
                last = line.record
            elif last and last["event"] != "seal" and line.text.endswith(TORN):
                # Anyone can add such a line, so it must not end the check and hide an edit.
                torn = torn or line.number
            else:
                found = _diagnose(line, last, stream, signer.key_id, live)
                if not torn or found.state != "unsealed":
                    return found
    if not last:
        return Finding("unsealed", "the file is empty")
    if (named := named_session(path)) and named != last["session"]:
        what = f"the file is named for session {named}, and holds session {last['session']}"
        return Finding("tampered", f"line 1 is foreign: {what}", 1)
    if torn:
        end = "sealed" if last["event"] == "seal" else "with no seal"
        what = f"is what a failed write leaves behind; {last['seq']} records are intact, {end}"
        return Finding("damaged", f"line {torn} {what}", torn)
    if last["event"] != "seal":
        return _unsealed(last["seq"], live, "")
    return Finding("intact", f"{last['seq']} records of session {last['session']}, sealed")


def _follows(line: _Line, last: Record) -> bool:
    record = line.record
    return (
        line.signed
        and record.get("v") == VERSION
        and record["seq"] == last.get("seq", 0) + 1
        and record.get("prev") == last.get("mac", FIRST_PREV)
        and last.get("event") != "seal"
    )


def _unsealed(good: int, live: bool, more: str) -> Finding:
    cause = (
        "the session is still running" if live else "the session crashed, or the end was cut off"
    )
    return Finding("unsealed", f"intact up to line {good}{more}, with no seal: {cause}", live=live)


def _diagnose(bad: _Line, last: Record, rest: Iterator[_Line], key_id: str, live: bool) -> Finding:
    """Name the first fault. What comes after it often tells which kind it is."""
    number, record = bad.number, bad.record
    due = last.get("seq", 0) + 1

    def tampered(what: str, line: int = number) -> Finding:
        return Finding("tampered", f"line {line} {what}", line)

    if last.get("event") == "seal":
        return tampered("was added after the seal")
    if last and not bad.text.endswith(b"\n"):
        return _unsealed(number - 1, live, f" (line {number} is incomplete)")
    if not last and record.get("v", VERSION) != VERSION and bad.signed:
        return Finding("unreadable", f"format version {record['v']} needs a newer execbroker")

    signed = (line for line in rest if line.signed and line.record)
    following = next(signed, None)
    after = following.record if following else {}
    if not last and not bad.signed and not following:
        return _nothing_signed(bad, key_id)

    session = last.get("session") or after.get("session") or record.get("session")
    if bad.signed and record.get("session") != session:
        if number == 2 and after.get("session") == record.get("session"):
            return tampered("is foreign: it belongs to another session", 1)
        return tampered("is foreign: it belongs to another session")
    if not bad.signed:
        if after.get("seq") != due and following:
            return tampered("was edited")
        return tampered("is foreign: it was inserted" if following else "was edited or added")

    seq = record.get("seq", due)
    if seq < due:
        return tampered(f"repeats record {seq}")
    if seq == due:
        return tampered("does not continue the chain")
    for line in chain([following] if following else [], signed):
        if line.record["seq"] == due and line.record.get("session") == session:
            where = f"record {due} belongs there, and is on line {line.number}"
            return tampered(f"is out of order: {where}")
    gone = f"record {due} was" if seq == due + 1 else f"records {due} to {seq - 1} were"
    return tampered(f"follows a gap: {gone} removed")


def _nothing_signed(first: _Line, key_id: str) -> Finding:
    named = first.record.get("key_id")
    if not first.record:
        return Finding("unreadable", "line 1 is not an audit record, and no line has this key", 1)
    if named == key_id:
        return Finding("tampered", "line 1 was edited", 1)
    wanted = f"the log names key {named!s:.16}" if named else "the log does not name its key"
    return Finding("wrong key", f"key {key_id} signed no line of it; {wanted}")
