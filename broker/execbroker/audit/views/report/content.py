"""What the page shows. A log may be forged, so every value is made printable here. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from ....base.text import command_line, printable
from ...chain import ENVELOPE
from ...reader import Record
from .. import wording
from ..context import EFFECTS, link, sequel_of
from ..folding import folded
from ..summary import FLAGS, Summary
from ..wording import cell

_DETAILS = (
    *("program", "path", "interpreter", "cwd", "where", "grant", "rule", "reason"),
    *("decided_by", "approval", "watch", "masked", "sha256"),
)


class Node(msgspec.Struct, array_like=True):
    """An exec, a connection, a request or a changed file. report.js reads these by position."""

    seq: str
    parent: int
    """An index into the execs, or -1. Always an earlier one, so that there is no cycle."""
    time: int | None
    action: str
    command: str
    details: int
    """An index into the details, which most nodes share with many others."""
    pid: str
    session: int
    """An index into the sessions."""
    kind: str
    status: str = ""
    duration: float | None = None
    sent: int | None = None
    received: int | None = None


class Content:
    def __init__(self) -> None:
        self._execs: list[Node] = []
        self._effects: list[Node] = []
        self._details: dict[tuple[tuple[str, str], ...], int] = {}
        self._shared: list[dict[str, str]] = []
        self._events: list[tuple[str, str, str, int]] = []
        self._sessions: list[dict[str, Any]] = []
        self._first: int | None = None
        self._last: int | None = None

    def add_records(self, records: Iterable[Record]) -> None:
        """Add one log's records, which a `Context` has been through. `add_session` must follow."""
        nodes: dict[tuple[str, int | None], Node] = {}
        indexes: dict[tuple[str, int | None], int] = {}
        for record in folded(records):
            event, session = record["event"], cell(record.get("session"))
            if (time := _milliseconds(record.get("time"))) is not None:  # the clock may step back
                self._first = time if self._first is None else min(self._first, time)
                self._last = time if self._last is None else max(self._last, time)
            if event == "exec" or event in EFFECTS:
                above = link(record, "parent" if event == "exec" else "exec")
                node = self._node(record, indexes.get((session, above), -1), time)
                nodes[session, record["seq"]] = node
                if event == "exec":
                    indexes[session, record["seq"]] = len(self._execs)
                (self._execs if event == "exec" else self._effects).append(node)
            elif earlier := nodes.get((session, sequel_of(record))):
                self._complete(earlier, record)
            elif event not in ("start", "sandbox", "seal", "exit"):
                brief = wording.in_brief(record)
                fields = {name: value for name, value in brief.items() if name not in ENVELOPE}
                row = str(record["seq"]), printable(event), _pairs(fields), len(self._sessions)
                self._events.append(row)

    def add_session(self, summary: Summary) -> None:
        causes = {name: list(found.items()) for name, found in summary.examples.items()}
        more = {"facts": summary.facts, "detail": summary.detail, "problems": summary.problems}
        self._sessions.append(summary.to_json() | more | {"causes": causes, "tally": summary.flags})

    def to_json(self) -> dict[str, Any]:
        return {
            "flags": FLAGS,
            "sessions": self._sessions,
            "first": self._first,
            "last": self._last,
            "execs": self._execs,
            "effects": self._effects,
            "details": self._shared,
            "events": self._events,
        }

    def _node(self, record: Record, parent: int, time: int | None) -> Node:
        details = {
            name: _pairs(value) if isinstance(value, dict) else cell(value)
            for name in _DETAILS
            if (value := record.get(name)) not in (None, "")
        }
        details["answered"] = wording.answerer(record)
        if record["event"] == "exec":
            details["origin"] = wording.origin(record)
        elif record["event"] == "connect":
            details["host"] = wording.endpoint(record)
            details["opened"] = "each request is judged" if record.get("opened") else ""
        elif record["event"] == "request":
            details |= _request_details(record)
        return Node(
            seq=str(record["seq"]),
            parent=parent,
            time=time,
            action=wording.verdict(record),
            command=wording.describe(record).what,
            details=self._share(details),
            pid=cell(record.get("pid")),
            session=len(self._sessions),
            kind=record["event"],
        )

    def _share(self, details: dict[str, str]) -> int:
        key = tuple((name, value) for name, value in details.items() if value)
        if key not in self._details:
            self._details[key] = len(self._shared)
            self._shared.append(dict(key))
        return self._details[key]

    def _complete(self, node: Node, record: Record) -> None:
        if record["event"] == "program":
            late = {"sha256": cell(record.get("sha256"))}
            if record.get("_written"):
                late["origin"] = wording.origin(record)
            node.details = self._share(self._shared[node.details] | late)
            return
        if failure := cell(record.get("failure")):
            node.details = self._share(self._shared[node.details] | {"failure": failure})
        node.status = cell(record.get("status"))
        if isinstance(duration := record.get("duration"), int | float) and 0 <= duration < 1e12:
            node.duration = duration
        node.sent, node.received = _bytes(record.get("sent")), _bytes(record.get("received"))


def _request_details(record: Record) -> dict[str, str]:
    push = wording.push(record)
    return {
        "path": "",  # The node's own words have it, and details are shared.
        "host": wording.endpoint(record),
        "request": "push" if push else "read" if record.get("reads") else "write",
        "credential": wording.credentials(record),
        "refs": ", ".join(f"{ref.change} {cell(ref.name)}" for ref in push.refs) if push else "",
    }


def _bytes(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 53 else None


def _milliseconds(value: object) -> int | None:
    try:
        moment = datetime.fromisoformat(str(value))
        return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
    except (ValueError, OverflowError):
        return None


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
