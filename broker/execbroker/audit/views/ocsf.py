"""A log's execs and connections as OCSF Process Activity and Network Activity events. No I/O."""

from __future__ import annotations

import ipaddress
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from ...base.text import command_line, printable
from ..chain import ENVELOPE
from ..reader import Record
from . import wording

SCHEMA_VERSION = "1.3.0"

Event = dict[str, Any]

_PROCESS: Event = {
    "category_uid": 1,
    "category_name": "System Activity",
    "class_uid": 1007,
    "class_name": "Process Activity",
}
_NETWORK: Event = {
    "category_uid": 4,
    "category_name": "Network Activity",
    "class_uid": 4001,
    "class_name": "Network Activity",
}
_NETWORK_PROFILES = ["host", "security_control"]  # `host` brings `actor` and `device`
_LONGEST_STRING = 65535  # the schema's limit
_LONGEST_PATH = 4096
# Only this many recent processes are kept, since the shell gate logs few exits and so they cannot
# be dropped on exit.
_REMEMBERED = 4096
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = re.compile(rf"(?:{_LABEL}\.)*{_LABEL}")
_MAPPED = ENVELOPE | {"pid", "parent", "exec", "program", "rule", "reason", "status", "duration"}
_MAPPED |= {"host", "port", "connect", "sent", "received"}
_DISPOSITIONS = {1: "Allowed", 2: "Blocked", 8: "Approved", 25: "Rejected"}
_SEVERITIES = {1: "Informational", 2: "Low", 3: "Medium"}


class _Record(msgspec.Struct, kw_only=True):
    seq: int
    session: Annotated[str, msgspec.Meta(max_length=64)]
    time: Annotated[datetime, msgspec.Meta(tz=True)]
    pid: int | None = None


class _Judged(_Record, kw_only=True):
    rule: str | None = None
    reason: str | None = None
    decided_by: str | None = None
    approval: str | None = None


class _Exec(_Judged, kw_only=True):
    program: str
    argv: list[str]
    action: Literal["run", "escalate", "deny"]
    parent: int | None = None
    where: str | None = None


class _Exit(_Record, kw_only=True):
    exec: int
    status: int
    duration: Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class _Connect(_Judged, kw_only=True):
    host: Annotated[str, msgspec.Meta(max_length=255)]
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    action: Literal["allow", "deny"]
    exec: int | None = None


class _Disconnect(_Record, kw_only=True):
    connect: int
    sent: Annotated[int, msgspec.Meta(ge=0)]
    received: Annotated[int, msgspec.Meta(ge=0)]
    duration: Annotated[float, msgspec.Meta(ge=0, le=1e12)]
    failure: str | None = None


def events(records: Iterable[Record], warn: Callable[[str], None]) -> Iterator[Event]:
    """An event for each exec, exit, connect and disconnect.

    `warn` is called for each missing or malformed record.
    """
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
            elif record["event"] == "connect":
                yield session.connect(record)
            elif record["event"] == "disconnect":
                yield session.disconnect(record)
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
        self._connections: OrderedDict[int, tuple[Event, Event | None]] = OrderedDict()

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

        severity = 3 if denied else 2 if it.action == "escalate" else 1
        event = self._event(record, it, _PROCESS, 1, "Launch", severity, denied)
        event |= {"process": process, **_decision(it, it.action, program)}
        if it.parent is not None:
            process["parent_process"] = event["actor"]["process"] = self._recall(it, it.parent)
        return event

    def terminate(self, record: Record) -> Event:
        it = msgspec.convert(record, _Exit)
        process = {**self._recall(it, it.exec), "terminated_time": _millis(it.time)}
        if it.pid is not None:
            process["pid"] = it.pid
        event = self._event(record, it, _PROCESS, 2, "Terminate", 1, False)
        event["process"] = process
        event["exit_code"], event["duration"] = it.status, round(it.duration * 1000)
        return event

    def connect(self, record: Record) -> Event:
        it = msgspec.convert(record, _Connect)
        denied, endpoint = it.action == "deny", _endpoint(_text(it.host)) | {"port": it.port}
        activity, name, severity = (5, "Refuse", 3) if denied else (1, "Open", 1)
        process = None if it.exec is None else self._recall(it, it.exec)
        if not denied:
            self._connections[it.seq] = endpoint, process
            if len(self._connections) > _REMEMBERED:
                self._connections.popitem(last=False)
        event = self._event(record, it, _NETWORK, activity, name, severity, denied)
        event |= _decision(it, it.action, wording.endpoint(record))
        return _with_connection(event, _uid(it, it.seq), endpoint, process)

    def disconnect(self, record: Record) -> Event:
        it = msgspec.convert(record, _Disconnect)
        uid = _uid(it, it.connect)
        endpoint, process = self._connections.pop(it.connect, ({"uid": uid}, None))
        activity, name, severity = (4, "Fail", 2) if it.failure else (2, "Close", 1)
        event = self._event(record, it, _NETWORK, activity, name, severity, False)
        if it.failure:
            event |= {"status_id": 2, "status": "Failure", "status_detail": _text(it.failure)}
        total = it.sent + it.received
        event["traffic"] = {"bytes_out": it.sent, "bytes_in": it.received, "bytes": total}
        event["duration"] = round(it.duration * 1000)
        return _with_connection(event, uid, endpoint, process)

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
        kind: Event,
        activity: int,
        name: str,
        severity: int,
        denied: bool,
    ) -> Event:
        session = _text(it.session)
        return {
            **kind,
            "activity_id": activity,
            "activity_name": name,
            "type_uid": kind["class_uid"] * 100 + activity,
            "type_name": f"{kind['class_name']}: {name}",
            "time": _millis(it.time),
            "severity_id": severity,
            "severity": _SEVERITIES[severity],
            "action_id": 2 if denied else 1,
            "action": "Denied" if denied else "Allowed",
            "status_id": 2 if denied else 1,
            "status": "Failure" if denied else "Success",
            "metadata": {
                "version": SCHEMA_VERSION,
                "profiles": ["security_control"] if kind is _PROCESS else _NETWORK_PROFILES,
                "product": self._product,
                "uid": _uid(it, it.seq),
                "correlation_uid": session,
                "sequence": it.seq,
                "original_time": record["time"],
            },
            "device": self._device,
            "actor": {"session": {"uid": session}, **self._user},
            "unmapped": {
                **self._context,
                **{k: v for k, v in record.items() if v is not None and k not in _MAPPED},
            },
        }


def _decision(it: _Judged, action: str, subject: str) -> Event:
    by_person = it.decided_by == "person"
    disposition = (25 if by_person else 2) if action == "deny" else (8 if by_person else 1)
    authorization: Event = {"decision": action}
    if it.rule:
        authorization["policy"] = {"name": _text(it.rule)}
    return {
        "disposition_id": disposition,
        "disposition": _DISPOSITIONS[disposition],
        "authorizations": [authorization],
        "message": _text(f"{action} {subject}"),
        **({"status_detail": _text(it.reason)} if it.reason else {}),
    }


def _endpoint(host: str) -> Event:
    try:
        return {"ip": str(ipaddress.ip_address(host))}
    except ValueError:
        return {"hostname" if _HOSTNAME.fullmatch(host) else "name": host}


def _with_connection(event: Event, uid: str, endpoint: Event, process: Event | None) -> Event:
    event["dst_endpoint"] = endpoint
    event["connection_info"] = {
        "uid": uid,
        "direction_id": 2,
        "direction": "Outbound",
        "protocol_name": "tcp",
        "protocol_num": 6,
    }
    if process:
        event["actor"]["process"] = process
    return event


def _uid(it: _Record, seq: int) -> str:
    return f"{_text(it.session)}:{seq}"


def _millis(time: datetime) -> int:
    return round(time.timestamp() * 1000)


def _text(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_STRING else text[: _LONGEST_STRING - 1] + "…"
