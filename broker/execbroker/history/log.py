"""A log's execs, connections and requests, checked for shape. No program is looked at."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NoReturn, TypeVar

import msgspec

from ..audit import keys, reader, verifier
from ..audit.chain import FIRST_PREV
from ..audit.fields import is_about_traffic, was_confined
from ..base.hostnames import canonical, port_number
from ..base.paths import within
from ..base.text import printable
from ..errors import AuditError
from ..model import Action, Approval, Connection, ExecRequest, Gate, Grant, Where
from ..policy.hosts.rules import SessionRule, session_rule
from ..traffic import Credential, HostRequest, Push, Remote, Scheme

T = TypeVar("T")


class Exec(msgspec.Struct, kw_only=True):
    """An exec record."""

    seq: int
    pid: int
    parent: int | None
    program: str
    argv: tuple[str, ...]
    cwd: str
    gate: Gate
    action: Action
    where: Where | None
    grant: Grant | None
    rule: str | None
    decided_by: str
    approval: Approval | None
    reason: str = ""
    path: str = ""
    interpreter: str | None = None
    shebang: tuple[str, ...] = ()
    watch: bool = True
    masked: tuple[int, ...] = ()
    writable: bool | None = None
    children: tuple[str, ...] | None = None
    env: tuple[str, ...] = ()
    would_be: Where | None = None
    """The place that the verdict named, in a session that had no sandbox."""
    layer: str | None = None
    asked_where: Where | None = None
    """From its question, since a refused exec has no `where`."""

    @property
    def refused(self) -> bool:
        return self.action == "deny" and self.approval is not None

    @property
    def beyond_rules(self) -> bool:
        """Whether the user's rules had no say, as when the broker failed or another layer spoke."""
        if self.layer not in (None, "user") and (self.action != "run" or self.approval):
            return True
        if self.action != "deny":
            own = ("the session's own shell", "the interpreter of the script with SHA-256 ")
            return self.decided_by == "host" and self.parent is None and self.reason.startswith(own)
        if self.refused:
            return self.parent is None and self.rule is None  # a whole script, with no sandbox
        return self.decided_by == "broker" and self.rule is None

    def request(self, parent: ExecRequest | None, where: Where, writable: bool) -> ExecRequest:
        return ExecRequest(
            program=self.program,
            argv=self.argv,
            cwd=self.cwd,
            path=self.path,
            interpreter=self.interpreter,
            shebang=self.shebang,
            pid=self.pid,
            gate=self.gate,
            where=where,
            parent=parent,
            _writable=lambda _: writable,
        )


class Connect(msgspec.Struct, kw_only=True):
    """A connect record."""

    seq: int
    exec: int | None
    host: str
    port: int
    action: Literal["allow", "deny"]
    rule: str | None = None
    decided_by: str = ""
    approval: Approval | None = None
    reason: str = ""
    program: str | None = None
    grant: Grant | None = None
    """The command's grant, if its hosts are what allowed the connection."""
    layer: str | None = None
    failed: bool = False
    """Whether it was allowed, and then failed before anything came back."""
    opened: bool = False

    @property
    def beyond_rules(self) -> bool:
        """Whether the broker refused it for a failure of its own, or another layer decided."""
        if self.layer not in (None, "user"):
            return True
        return self.decided_by == "broker" and self.action == "deny" and self.approval is None


class Request(Connect, kw_only=True):
    """A request record. It has `failed` if its connection has."""

    connect: int | None
    scheme: Scheme
    method: str
    path: str
    reads: bool
    query: str = ""
    credential: str | None = None
    credentials: tuple[str, ...] = ()
    push: Push | None = None

    @property
    def beyond_rules(self) -> bool:
        """The broker also refuses a path that rules judge in two ways, and then names a rule."""
        by_rule = self.rule is not None and self.layer in (None, "user")
        return super().beyond_rules and not by_rule

    @property
    def spent(self) -> tuple[str, ...]:
        return self.credentials or ((self.credential,) if self.credential else ())

    def sent(self, by: ExecRequest | None = None) -> HostRequest:
        return HostRequest(
            connection=Connection(self.host, self.port, by),
            scheme=self.scheme,
            method=self.method,
            path=self.path,
            query=self.query,
            reads=self.reads,
            credentials=self.spent,
            push=self.push,
        )


class Logins(msgspec.Struct):
    """A logins record."""

    credentials: tuple[Credential, ...]
    remotes: tuple[Remote, ...]


class AllowedHost(msgspec.Struct):
    """An allow record that is about a host."""

    target: str
    reads_only: bool = False


# The field in which each kind of record names the exec that it comes from.
_ABOVE = {"exec": "parent", "connect": "exec", "request": "exec"}


class Log:
    """Opening one reads it through, and refuses it unless its records are whole and in order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.gate: Gate | None = None
        self._confined = True
        # For each record, the last one that comes from it, so that `walk` can forget it then.
        self._last_child = array("Q", [0])
        self._failed: set[int] = set()
        if path.exists() and not path.is_file():
            self._refuse("it is not a regular file")
        start: reader.Record = {}
        last: reader.Record = {}
        for seq, record in enumerate(reader.records(path, self._refuse), 1):
            if record["seq"] != seq or record.get("prev") != last.get("mac", FIRST_PREV):
                self._refuse(f"line {seq} does not follow the line before it")
            start, last = start or record, record
            self._last_child.append(0)
            if record["event"] == "sandbox" and record.get("gate") in ("trace", "shell"):
                self.gate = record["gate"]
                self._confined = was_confined(record)
            elif record["event"] == "disconnect":
                failed = record.get("failure") and not record.get("received")
                if failed and type(record.get("connect")) is int:
                    self._failed.add(record["connect"])
            elif (field := _ABOVE.get(record["event"])) and record.get(field) is not None:
                parent = record[field]
                if type(parent) is not int or not 0 < parent < seq:
                    self._refuse(f"the parent of line {seq} is not an earlier record")
                self._last_child[parent] = seq
        if start.get("event") != "start":
            self._refuse("it does not begin with the start of a session")
        self.workspace = str(start.get("workspace") or "")
        self.approvals_off = start.get("approvals") == "off"
        self.sealed = last["event"] == "seal"

    def _refuse(self, why: str) -> NoReturn:
        raise AuditError(printable(f"cannot use the log {self.path}: {why}"))

    def verify(self, key: Path | None) -> verifier.Finding:
        """With no key named and none of the user's own, the finding is `wrong key`."""
        if key is None and not keys.key_path().exists():
            return verifier.Finding("wrong key", "there is no audit key on this machine")
        return verifier.verify(self.path, keys.read_key(key or keys.key_path()))

    def writable(self, seen: Exec) -> bool:
        """As logged. For a record that does not say, as the default sandbox has it."""
        if seen.writable is not None:
            return seen.writable
        files = (seen.path, seen.program, seen.interpreter or "")
        return any(within(file, folder) for file in files for folder in (self.workspace, "/tmp"))

    def walk(
        self,
        visit: Callable[[Exec, T | None], T],
        visit_connection: Callable[[Connect, T | None], T],
        take_logins: Callable[[Logins], None] | None = None,
        take_host: Callable[[SessionRule], None] | None = None,
    ) -> Iterator[T]:
        """Visit each verdict, with what the visit to the exec above it returned.

        `visit_connection` gets the requests too.
        """
        parents: dict[int, T] = {}
        asked: dict[str, object] = {}
        for seq, record in enumerate(reader.records(self.path, self._refuse), 1):
            if seq == len(self._last_child):
                return  # a live session has written more since
            event = record["event"]
            if event == "question" and self._confined:
                if not record.get("connection") and not is_about_traffic(record):
                    asked[str(record.get("pid"))] = record.get("where")
            elif event == "logins" and take_logins:
                take_logins(self._logins(record))
            elif event == "allow" and record.get("kind") == "host" and take_host:
                take_host(self._allowed_host(record))
            if event not in _ABOVE:
                continue
            parent = None
            if (above := record.get(_ABOVE[event])) is not None:
                if above not in parents:
                    self._refuse(f"the parent of line {seq} is not an exec")
                parent = parents[above]
                if self._last_child[above] == seq:
                    del parents[above]
            if event != "exec":
                yield visit_connection(self._connect(record), parent)
                continue
            record["asked_where"] = asked.pop(str(record.get("pid")), None)
            result = visit(self._exec(record), parent)
            if self._last_child[seq]:
                parents[seq] = result
            yield result

    def _connect(self, record: reader.Record) -> Connect:
        event = record["event"]
        connect = record["seq"] if event == "connect" else record.get("connect")
        failed = type(connect) is int and connect in self._failed
        try:
            kind = Connect if event == "connect" else Request
            seen = msgspec.convert(record | {"failed": failed}, kind)
            if not seen.beyond_rules:
                seen.host, seen.port = canonical(seen.host), port_number(seen.port)
        except (msgspec.ValidationError, ValueError) as error:
            self._refuse(f"line {record['seq']} is not a {event} record: {error}")
        return seen

    def _logins(self, record: reader.Record) -> Logins:
        try:
            return msgspec.convert(record, Logins)
        except (msgspec.ValidationError, ValueError) as error:
            self._refuse(f"line {record['seq']} is not a logins record: {error}")

    def _allowed_host(self, record: reader.Record) -> SessionRule:
        try:
            seen = msgspec.convert(record, AllowedHost)
            return session_rule(seen.target, reads_only=seen.reads_only)
        except (msgspec.ValidationError, ValueError) as error:
            self._refuse(f"line {record['seq']} is not an allow record: {error}")

    def _exec(self, record: reader.Record) -> Exec:
        try:
            seen = msgspec.convert(record, Exec)
        except (msgspec.ValidationError, UnicodeError) as error:
            self._refuse(f"line {record['seq']} is not an exec record: {error}")
        if "\0" in "".join((seen.program, seen.path, seen.cwd, *seen.argv, *seen.shebang)):
            self._refuse(f"line {seen.seq} holds a NUL character, which no exec can")
        if (seen.where is None) != (seen.action == "deny"):
            self._refuse(f"the action and the place on line {seen.seq} disagree")
        seen.path = seen.path or seen.program
        seen.where = seen.would_be or seen.where
        return seen
