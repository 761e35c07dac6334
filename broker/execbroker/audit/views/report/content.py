"""What the page shows. A log may be forged, so every value is made printable here. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from ....base.text import command_line, printable
from ...chain import ENVELOPE
from ...reader import Record
from ..listing import command

_FACTS = ("user", "host", "workspace", "surface", "approvals", "sandbox", "gate", "version")
_DETAILS = (
    *("program", "path", "interpreter", "cwd", "where", "grant", "rule", "reason"),
    *("decided_by", "approval", "watch", "masked"),
)


class Exec(msgspec.Struct, array_like=True):
    """report.js reads these by position."""

    seq: str
    parent: int
    """An index into the execs, or -1. Always an earlier one, so that there is no cycle."""
    time: int | None
    action: str
    command: str
    details: int
    """An index into the details, which most execs share with many others."""
    pid: str
    status: str = ""
    duration: float | None = None


def gather(records: Iterable[Record]) -> dict[str, Any]:
    execs: list[Exec] = []
    indexes: dict[tuple[str, str], int] = {}
    details: dict[tuple[tuple[str, str], ...], int] = {}
    facts: dict[str, str] = {}
    events: list[tuple[str, str, str]] = []
    first = last = None
    for record in records:
        event, session, seq = record["event"], _text(record.get("session")), str(record["seq"])
        time = _milliseconds(record.get("time"))
        if time is not None:  # the wall clock may step back
            first = time if first is None else min(first, time)
            last = time if last is None else max(last, time)
        facts.setdefault("session", session)
        if event == "exec":
            parent = indexes.get((session, str(record.get("parent"))), -1)
            indexes[session, seq] = len(execs)
            shared = details.setdefault(_details(record), len(details))
            action, pid = _text(record.get("action")), _text(record.get("pid"))
            execs.append(Exec(seq, parent, time, action, command(record), shared, pid))
        elif event == "exit":
            if (index := indexes.get((session, str(record.get("exec"))))) is not None:
                duration = record.get("duration")
                execs[index].status = _text(record.get("status"))
                if failure := record.get("failure"):
                    execs[index].status += f" ({_text(failure)})"
                if isinstance(duration, int | float) and 0 <= duration < 1e12:
                    execs[index].duration = duration
        elif event in ("start", "sandbox"):
            for name in _FACTS:
                if record.get(name) is not None:
                    facts.setdefault(name, _text(record[name]))
        elif event != "seal":
            fields = {name: value for name, value in record.items() if name not in ENVELOPE}
            events.append((seq, printable(event), _pairs(fields)))
    return {
        "facts": facts,
        "first": first,
        "last": last,
        "execs": execs,
        "details": [dict(each) for each in details],
        "events": events,
    }


def _text(value: object) -> str:
    return "" if value is None else printable(str(value))


def _milliseconds(value: object) -> int | None:
    try:
        moment = datetime.fromisoformat(str(value))
        return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
    except (ValueError, OverflowError):
        return None


def _details(record: Record) -> tuple[tuple[str, str], ...]:
    return tuple(
        (name, _pairs(value) if isinstance(value, dict) else _text(value))
        for name in _DETAILS
        if (value := record.get(name)) not in (None, "")
    )


def _pairs(fields: dict[str, Any]) -> str:
    return "; ".join(
        printable(name) if value is True else f"{printable(name)}: {_words(value)}"
        for name, value in fields.items()
        if value is not False and value not in (None, "", [])
    )


def _words(value: object) -> str:
    if isinstance(value, dict):
        return printable(str(value))
    return command_line(map(str, value if isinstance(value, list) else [value]))
