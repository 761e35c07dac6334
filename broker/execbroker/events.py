"""The records of a session's log, as `on_event` gets them. This does no I/O."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal

from .model import Action, Approval, Where, freeze_lists
from .traffic import Push, RefUpdate, Scheme


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """One record. Its strings may come from the sandbox, and secrets are masked as in the log."""

    kind: str
    """The record's `event`. A kind with no subclass of its own is a plain `Event`."""
    session: str
    seq: int
    time: datetime
    labels: Mapping[str, str] = field(hash=False)
    record: Mapping[str, Any] = field(repr=False, hash=False)
    """The whole record, as the log has it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecEvent(Event):
    """The verdict on a program."""

    program: str
    argv: tuple[str, ...]
    cwd: str
    action: Action
    where: Where | None
    rule: str | None
    reason: str
    approval: Approval | None
    parent: int | None
    """The `seq` of the exec that it descends from."""

    def __post_init__(self) -> None:
        freeze_lists(self, "argv")


@dataclass(frozen=True, slots=True, kw_only=True)
class ExitEvent(Event):
    """The end of a program."""

    exec: int | None
    """The `seq` of its `ExecEvent`."""
    status: int
    duration: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ConnectEvent(Event):
    """The verdict on a connection."""

    exec: int | None
    host: str
    port: int
    action: Literal["allow", "deny"]
    rule: str | None
    reason: str
    approval: Approval | None
    opened: bool = False
    """Whether it ends at the broker, which then judges each request on it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestEvent(Event):
    """The verdict on a request to an opened host, or on a push."""

    connect: int | None
    """The `seq` of its `ConnectEvent`, or None over SSH."""
    exec: int | None
    method: str
    scheme: Scheme
    host: str
    port: int
    path: str
    reads: bool
    action: Literal["allow", "deny"]
    rule: str | None
    reason: str
    credential: str | None
    approval: Approval | None
    push: Push | None = None

    def __post_init__(self) -> None:
        given: object = self.push
        if isinstance(given, dict):
            refs = tuple(RefUpdate(**ref) for ref in given["refs"])
            object.__setattr__(self, "push", Push(given["repository"], refs))


@dataclass(frozen=True, slots=True, kw_only=True)
class FileEvent(Event):
    """A change to a file, or an attempt at one."""

    exec: int | None
    path: str
    change: Literal["create", "modify", "delete", "rename", "mode"]
    to: str | None = None
    refused: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnEvent(Event):
    """The start of what an agent does for one prompt."""

    turn: int
    ids: Mapping[str, str] = field(hash=False)


_KINDS: dict[str, type[Event]] = {
    "exec": ExecEvent,
    "exit": ExitEvent,
    "connect": ConnectEvent,
    "request": RequestEvent,
    "file": FileEvent,
    "turn": TurnEvent,
}


def from_record(record: Mapping[str, Any], labels: Mapping[str, str]) -> Event:
    kind = _KINDS.get(record["event"], Event)
    values = {each.name: record[each.name] for each in fields(kind) if each.name in record}
    time = datetime.fromisoformat(record["time"])
    values |= {"kind": record["event"], "time": time, "labels": labels, "record": record}
    return kind(**values)
