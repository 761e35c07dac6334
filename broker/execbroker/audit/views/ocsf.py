"""A log's execs, connections, requests and changed files as OCSF events. No I/O."""

from __future__ import annotations

import ipaddress
import math
import os
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from time import monotonic
from typing import Annotated, Any, Literal

import msgspec

from ...base.text import command_line, printable
from ..chain import ENVELOPE
from ..reader import Record
from . import wording
from .context import awaits_hash, link, refused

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
_HTTP: Event = {**_NETWORK, "class_uid": 4002, "class_name": "HTTP Activity"}
_SSH: Event = {**_NETWORK, "class_uid": 4007, "class_name": "SSH Activity"}
_FILE: Event = {**_PROCESS, "class_uid": 1001, "class_name": "File System Activity"}
_BASE: Event = {
    "category_uid": 0,
    "category_name": "Uncategorized",
    "class_uid": 0,
    "class_name": "Base Event",
}
_CHANGES = {
    "create": (1, "Create"),
    "read": (2, "Read"),
    "modify": (3, "Update"),
    "delete": (4, "Delete"),
    "rename": (5, "Rename"),
    "mode": (7, "Set Security"),
}
# OCSF 1.3 knows no other method, not even PATCH.
_METHODS = ("CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE")
_NETWORK_PROFILES = ["host", "security_control"]  # `host` brings `actor` and `device`
_LONGEST_STRING = 65535  # the schema's limit
_LONGEST_PATH = 4096
# Only this many recent processes are kept, since the shell gate logs few exits and so they cannot
# be dropped on exit.
_REMEMBERED = 4096
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = re.compile(rf"(?:{_LABEL}\.)*{_LABEL}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_MAPPED = ENVELOPE | {"pid", "parent", "exec", "program", "rule", "reason", "status", "duration"}
_MAPPED |= {"host", "port", "connect", "sent", "received", "sha256"}
_DISPOSITIONS = {1: "Allowed", 2: "Blocked", 8: "Approved", 25: "Rejected"}
_ROUTINE, _NOTABLE, _DENIED = 1, 2, 3
_SEVERITIES = {_ROUTINE: "Informational", _NOTABLE: "Low", _DENIED: "Medium"}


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
    path: str | None = None
    cwd: str | None = None


class _Exit(_Record, kw_only=True):
    exec: int
    status: int
    duration: Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class _Connect(_Judged, kw_only=True):
    host: Annotated[str, msgspec.Meta(max_length=255)]
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    action: Literal["allow", "deny"]
    exec: int | None = None


class _Request(_Connect, kw_only=True):
    scheme: Literal["https", "http", "ssh"]
    method: str
    path: str
    connect: int | None = None


class _Disconnect(_Record, kw_only=True):
    connect: int
    sent: Annotated[int, msgspec.Meta(ge=0)]
    received: Annotated[int, msgspec.Meta(ge=0)]
    duration: Annotated[float, msgspec.Meta(ge=0, le=1e12)]
    failure: str | None = None


class _File(_Record, kw_only=True):
    path: str
    change: str
    to: str | None = None
    exec: int | None = None


class _Turn(_Record, kw_only=True):
    turn: int


def events(records: Iterable[Record], warn: Callable[[str], None]) -> Iterator[Event]:
    """An event for each exec, exit, connect, request, disconnect, changed file, turn and allow.

    `warn` is called for each missing or malformed record.
    """
    stream = Stream(warn)
    for record in records:
        yield from (event for _, event in stream.take(record))
    yield from (event for _, event in stream.release(0))


class Stream:
    """Turns records into events in the log's order, each paired with its record.

    A Launch event, and all behind it, is held until the hash of its program has come.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._session, self._expected = _Session({}), 1
        self.held: deque[tuple[Record, Event]] = deque()
        self._unhashed: dict[int | None, tuple[float, Event]] = {}

    def take(self, record: Record) -> list[tuple[Record, Event]]:
        """The events that are complete now."""
        if record["event"] == "start":
            self._session, self._expected = _Session(record), 1
            self._unhashed.clear()
        if record["seq"] != self._expected:
            self._warn(f"record {record['seq']} stands where record {self._expected} should")
        self._expected = record["seq"] + 1
        if record["event"] == "program":
            if waiting := self._unhashed.pop(link(record, "exec"), None):
                waiting[1]["process"]["file"] |= _hashes(record)
        elif convert := _CONVERTERS.get(record["event"]):
            try:
                self.held.append((record, event := convert(self._session, record)))
                if awaits_hash(record):
                    self._unhashed[record["seq"]] = monotonic(), event
            except (msgspec.ValidationError, UnicodeError) as error:
                self._warn(f"record {record['seq']} is malformed: {error}")
        return self.release(math.inf)

    def release(self, patience: float) -> list[tuple[Record, Event]]:
        """The events that are complete, or have waited for `patience` seconds."""
        ready = []
        while self.held:
            seq = self.held[0][0]["seq"]
            if waiting := self._unhashed.get(seq):
                if monotonic() - waiting[0] < patience and len(self.held) <= _REMEMBERED:
                    break
                del self._unhashed[seq]
            ready.append(self.held.popleft())
        return ready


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
        uid = _uid(it, it.seq)
        process: Event = {
            "uid": uid,
            "name": program.rpartition("/")[2],
            "file": _file(program) | _hashes(record),
            "cmd_line": _text(command_line(it.argv)),
            **self._user,
            # OCSF 1.3 has no other place for these two.
            "xattributes": {"path": _text(it.path or it.program), "cwd": _text(it.cwd or "")},
        }
        if it.pid is not None:
            process["pid"] = it.pid
        denied = it.action == "deny"
        if it.where and it.where != "host":
            process["sandbox"] = _text(it.where)
        parent = None if it.parent is None else self._recall(it, it.parent)
        if parent:
            process["parent_process"] = {k: v for k, v in parent.items() if k != "parent_process"}
        if not denied and len(program) <= _LONGEST_PATH:
            self._processes[uid] = process | {"cmd_line": _cut(process["cmd_line"], _LONGEST_PATH)}
            if len(self._processes) > _REMEMBERED:
                self._processes.popitem(last=False)

        severity = _DENIED if denied else _NOTABLE if it.action == "escalate" else _ROUTINE
        event = self._event(record, it, _PROCESS, 1, "Launch", severity)
        event |= {"process": process, **_decision(it, it.action, program)}
        if parent:
            event["actor"]["process"] = process["parent_process"]
        return event

    def terminate(self, record: Record) -> Event:
        it = msgspec.convert(record, _Exit)
        process = {**self._recall(it, it.exec), "terminated_time": _millis(it.time)}
        if it.pid is not None:
            process["pid"] = it.pid
        event = self._event(record, it, _PROCESS, 2, "Terminate", _ROUTINE)
        event["process"] = process
        event["exit_code"], event["duration"] = it.status, round(it.duration * 1000)
        return event

    def connect(self, record: Record) -> Event:
        it = msgspec.convert(record, _Connect)
        denied, endpoint = it.action == "deny", _endpoint(_text(it.host)) | {"port": it.port}
        activity, name, severity = (5, "Refuse", _DENIED) if denied else (1, "Open", _ROUTINE)
        process = None if it.exec is None else self._recall(it, it.exec)
        if not denied:
            self._connections[it.seq] = endpoint, process
            if len(self._connections) > _REMEMBERED:
                self._connections.popitem(last=False)
        event = self._event(record, it, _NETWORK, activity, name, severity)
        event |= _decision(it, it.action, wording.endpoint(record))
        return _with_connection(event, _uid(it, it.seq), endpoint, process)

    def request(self, record: Record) -> Event:
        it = msgspec.convert(record, _Request)
        denied, endpoint = it.action == "deny", _endpoint(_text(it.host)) | {"port": it.port}
        severity = _DENIED if denied else _NOTABLE if record.get("push") else _ROUTINE
        if it.scheme == "ssh":
            activity, name = (5, "Refuse") if denied else (6, "Traffic")
            event = self._event(record, it, _SSH, activity, name, severity)
        else:
            url = {"scheme": it.scheme, "port": it.port, "path": _text(it.path)}
            url["url_string"] = _text(wording.url(record))
            if "hostname" in endpoint:
                url["hostname"] = endpoint["hostname"]
            known = it.method in _METHODS
            activity = _METHODS.index(it.method) + 1 if known else 99
            event = self._event(record, it, _HTTP, activity, _text(it.method.title()), severity)
            event["http_request"] = {"url": url} | ({"http_method": it.method} if known else {})
            # The schema requires a code, and the record is written before the server has answered.
            event["http_response"] = {"code": 403 if denied else 0}
        event |= _decision(it, it.action, wording.request(record))
        process = None if it.exec is None else self._recall(it, it.exec)
        return _with_connection(event, _uid(it, it.connect or it.seq), endpoint, process)

    def disconnect(self, record: Record) -> Event:
        it = msgspec.convert(record, _Disconnect)
        uid = _uid(it, it.connect)
        endpoint, process = self._connections.pop(it.connect, ({"uid": uid}, None))
        activity, name, severity = (4, "Fail", _NOTABLE) if it.failure else (2, "Close", _ROUTINE)
        event = self._event(record, it, _NETWORK, activity, name, severity)
        if it.failure:
            event |= {"status_id": 2, "status": "Failure", "status_detail": _text(it.failure)}
        total = it.sent + it.received
        event["traffic"] = {"bytes_out": it.sent, "bytes_in": it.received, "bytes": total}
        event["duration"] = round(it.duration * 1000)
        return _with_connection(event, uid, endpoint, process)

    def change(self, record: Record) -> Event:
        it, denied = msgspec.convert(record, _File), refused(record)
        activity, name = _CHANGES.get(it.change, (99, _text(it.change)))
        event = self._event(record, it, _FILE, activity, name, _DENIED if denied else _ROUTINE)
        workspace = self._context.get("workspace", "")
        event["file"] = _file(_text(os.path.join(workspace, it.path)))
        if it.to is not None:
            event["file_result"] = _file(_text(os.path.join(workspace, it.to)))
        disposition = 2 if denied else 1
        event |= {"disposition_id": disposition, "disposition": _DISPOSITIONS[disposition]}
        event["message"] = _text(wording.change(record))
        if it.exec is not None:
            event["actor"]["process"] = self._recall(it, it.exec)
        return event

    def turn(self, record: Record) -> Event:
        it = msgspec.convert(record, _Turn)
        return self._base_event(record, it, "Turn", _ROUTINE) | {"message": f"turn {it.turn}"}

    def allow(self, record: Record) -> Event:
        event = self._base_event(record, msgspec.convert(record, _Record), "Allow", _NOTABLE)
        if failure := record.get("failure"):
            event |= {"status_id": 2, "status": "Failure", "status_detail": _text(str(failure))}
        return event | {"message": _text(wording.opening(record))}

    def _base_event(self, record: Record, it: _Record, activity: str, severity: int) -> Event:
        event = self._event(record, it, _BASE, 99, activity, severity)
        for name in ("action_id", "action", "actor", "device"):  # This class has none of them.
            del event[name]
        event["metadata"]["profiles"] = []
        return event

    def _recall(self, it: _Record, seq: int) -> Event:
        uid = _uid(it, seq)
        if uid not in self._processes:
            return {"uid": uid}
        self._processes.move_to_end(uid)
        return self._processes[uid]

    def _event(
        self, record: Record, it: _Record, kind: Event, activity: int, name: str, severity: int
    ) -> Event:
        session, denied = _text(it.session), severity == _DENIED
        on_network = kind["category_uid"] == _NETWORK["category_uid"]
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
                "profiles": _NETWORK_PROFILES if on_network else ["security_control"],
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


_CONVERTERS: dict[str, Callable[[_Session, Record], Event]] = {
    "exec": _Session.launch,
    "exit": _Session.terminate,
    "connect": _Session.connect,
    "request": _Session.request,
    "disconnect": _Session.disconnect,
    "file": _Session.change,
    "turn": _Session.turn,
    "allow": _Session.allow,
}


def _file(path: str) -> Event:
    return {"name": path.rpartition("/")[2], "path": path, "type_id": 1}


def _hashes(record: Record) -> Event:
    if not isinstance(digest := record.get("sha256"), str) or not _SHA256.fullmatch(digest):
        return {}
    return {"hashes": [{"algorithm_id": 3, "algorithm": "SHA-256", "value": digest}]}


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
    return _cut(printable(text), _LONGEST_STRING)


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"
