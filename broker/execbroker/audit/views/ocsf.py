"""A log's execs and exits as OCSF Process Activity events. No I/O."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from ...base.text import command_line, printable
from ..chain import ENVELOPE
from ..reader import Record

SCHEMA_VERSION = "1.3.0"

Event = dict[str, Any]

_CLASS = 1007
_LONGEST_STRING = 65535  # the schema's limit
_LONGEST_PATH = 4096
# Only this many recent processes are kept, since the shell gate logs few exits and so they cannot
# be dropped on exit.
_REMEMBERED = 4096
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = re.compile(rf"(?:{_LABEL}\.)*{_LABEL}")
_MAPPED = ENVELOPE | {"pid", "parent", "exec", "program", "rule", "reason", "status", "duration"}
_DISPOSITIONS = {1: "Allowed", 2: "Blocked", 8: "Approved", 25: "Rejected"}
_SEVERITIES = {1: "Informational", 2: "Low", 3: "Medium"}


class _Record(msgspec.Struct, kw_only=True):
    seq: int
    session: Annotated[str, msgspec.Meta(max_length=64)]
    time: Annotated[datetime, msgspec.Meta(tz=True)]
    pid: int | None = None


class _Exec(_Record, kw_only=True):
    program: str
    argv: list[str]
    action: Literal["run", "escalate", "deny"]
    parent: int | None = None
    where: str | None = None
    rule: str | None = None
    reason: str | None = None
    decided_by: str | None = None
    approval: str | None = None


class _Exit(_Record, kw_only=True):
    exec: int
    status: int
    duration: Annotated[float, msgspec.Meta(ge=0, le=1e12)]


def events(records: Iterable[Record], warn: Callable[[str], None]) -> Iterator[Event]:
    """An event for each exec and exit. `warn` is called for each missing or malformed record."""
    session, expected = _Session({}), 1
    for record in records:
        if record["event"] == "start":
            session, expected = _Session(record), 1
        if record["seq"] != expected:
            warn(f"record {record['seq']} stands where record {expected} should")
        expected = record["seq"] + 1
        try:
            if record["event"] == "exec":
                yield session.launch(record)
            elif record["event"] == "exit":
                yield session.terminate(record)
        except (msgspec.ValidationError, UnicodeError) as error:
            warn(f"record {record['seq']} is malformed: {error}")


class _Session:
    """The facts from a session's earlier records that its later events repeat."""

    def __init__(self, start: Record) -> None:
        known = {key: _text(value) for key, value in start.items() if isinstance(value, str)}
        host = known.get("host", "unknown")
        self._device = {"type_id": 0, "hostname" if _HOSTNAME.fullmatch(host) else "name": host}
        self._user = {"user": {"name": known["user"]}} if "user" in known else {}
        self._product = {"name": "execbroker", "vendor_name": "execbroker"}
        if "version" in known:
            self._product["version"] = known["version"]
        self._context = {key: known[key] for key in ("workspace", "surface") if key in known}
        self._processes: OrderedDict[str, Event] = OrderedDict()

    def launch(self, record: Record) -> Event:
        it = msgspec.convert(record, _Exec)
        program = _text(it.program)
        name = program.rpartition("/")[2]
        uid = _uid(it, it.seq)
        process: Event = {
            "uid": uid,
            "name": name,
            "file": {"name": name, "path": program, "type_id": 1},
        }
        if it.pid is not None:
            process["pid"] = it.pid
        denied = it.action == "deny"
        if not denied and len(program) <= _LONGEST_PATH:
            self._processes[uid] = process
            if len(self._processes) > _REMEMBERED:
                self._processes.popitem(last=False)
        process = {**process, "cmd_line": _text(command_line(it.argv))}
        if it.where and it.where != "host":
            process["sandbox"] = _text(it.where)

        by_person = it.decided_by == "person"
        disposition = (25 if by_person else 2) if denied else (8 if by_person else 1)
        severity = 3 if denied else 2 if it.action == "escalate" else 1
        authorization: Event = {"decision": it.action}
        if it.rule:
            authorization["policy"] = {"name": _text(it.rule)}
        event = self._event(record, it, 1, "Launch", process, severity, denied)
        event["disposition_id"], event["disposition"] = disposition, _DISPOSITIONS[disposition]
        event["authorizations"] = [authorization]
        event["message"] = _text(f"{it.action} {program}")
        if it.reason:
            event["status_detail"] = _text(it.reason)
        if it.parent is not None:
            process["parent_process"] = event["actor"]["process"] = self._recall(it, it.parent)
        return event

    def terminate(self, record: Record) -> Event:
        it = msgspec.convert(record, _Exit)
        process = {**self._recall(it, it.exec), "terminated_time": _millis(it.time)}
        if it.pid is not None:
            process["pid"] = it.pid
        event = self._event(record, it, 2, "Terminate", process, 1, False)
        event["exit_code"], event["duration"] = it.status, round(it.duration * 1000)
        return event

    def _recall(self, it: _Record, seq: int) -> Event:
        uid = _uid(it, seq)
        if uid not in self._processes:
            return {"uid": uid}
        self._processes.move_to_end(uid)
        return self._processes[uid]

    def _event(
        self,
        record: Record,
        it: _Record,
        activity: int,
        name: str,
        process: Event,
        severity: int,
        denied: bool,
    ) -> Event:
        session = _text(it.session)
        return {
            "category_uid": 1,
            "category_name": "System Activity",
            "class_uid": _CLASS,
            "class_name": "Process Activity",
            "activity_id": activity,
            "activity_name": name,
            "type_uid": _CLASS * 100 + activity,
            "type_name": f"Process Activity: {name}",
            "time": _millis(it.time),
            "severity_id": severity,
            "severity": _SEVERITIES[severity],
            "action_id": 2 if denied else 1,
            "action": "Denied" if denied else "Allowed",
            "status_id": 2 if denied else 1,
            "status": "Failure" if denied else "Success",
            "metadata": {
                "version": SCHEMA_VERSION,
                "profiles": ["security_control"],
                "product": self._product,
                "uid": _uid(it, it.seq),
                "correlation_uid": session,
                "sequence": it.seq,
                "original_time": record["time"],
            },
            "device": self._device,
            "actor": {"session": {"uid": session}, **self._user},
            "process": process,
            "unmapped": {
                **self._context,
                **{k: v for k, v in record.items() if v is not None and k not in _MAPPED},
            },
        }


def _uid(it: _Record, seq: int) -> str:
    return f"{_text(it.session)}:{seq}"


def _millis(time: datetime) -> int:
    return round(time.timestamp() * 1000)


def _text(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_STRING else text[: _LONGEST_STRING - 1] + "…"
