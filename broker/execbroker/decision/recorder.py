"""Writing a session's rulings and their endings to its log."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from ..approval.outcome import Outcome
from ..audit import AuditLog, exec_fields
from ..audit.digests import Digests
from ..audit.fields import connection_fields, logins_fields, request_fields
from ..base.ending import Ending
from ..errors import AuditError
from ..model import Connection, ExecRequest, Gate, Grant, Where
from ..policy.hosts.judge import HostVerdict
from ..secrets.masking import mask_text
from ..traffic import Credential, HostRequest, Remote
from .connections import ConnectRuling, host_refusal
from .judge import refusal
from .requests import RequestRuling
from .routing import Route, Ruling

_MOST_PROGRAMS = 1024


class ProposedFile(Struct, frozen=True):
    path: str
    change: str
    sha256: str | None


class Proposal(Struct, frozen=True):
    """Changes to protected files, as a request."""

    files: tuple[ProposedFile, ...]
    diff: str
    """What the question shows. It is empty if the changes are harmless, and need none."""
    pid: int
    parent: Ruling | None


class Recorder:
    def __init__(self, log: AuditLog, digests: Digests, confined: bool) -> None:
        self._log = log
        self._digests = digests
        self._confined = confined
        self._writable: dict[tuple[object, ...], bool] = {}
        self._found: object = ((), ())

    def sandbox(self, backend: str, gate: Gate, confined: bool) -> None:
        """Record which backend the session has, as its first sandbox starts."""
        self._confined = confined
        self.note("sandbox", sandbox=backend, gate=gate)

    def policy(self, files: list[dict[str, object]], failure: str = "") -> bool:
        """Record the rules files in force, and why a reload failed. Returns whether it could."""
        fields = {"files": files} | ({"failure": mask_text(failure)} if failure else {})
        return self.note("policy", **fields) is not None

    def in_fact(self, where: Where) -> Where:
        """Where a command really runs. With no sandbox, every place is outside it."""
        return where if self._confined else "host"

    def ruling(
        self,
        request: ExecRequest,
        route: Route,
        parent: Ruling | None,
        outcome: Outcome | None = None,
        file: str | None = None,
    ) -> Ruling:
        """If the record cannot be written, the ruling is a denial. `file` is what to hash."""
        seq, approval = None, outcome.approval if outcome else None
        try:
            fields = exec_fields(
                request,
                route.verdict,
                parent=parent.seq if parent else None,
                where=route.where and self.in_fact(route.where),
                approval=approval,
            )
            if fields["where"] != route.where:
                fields["would_be"] = route.where
            fields["writable"] = self._was_writable(request, route)
            if outcome and outcome.record:
                fields["answer"] = outcome.record
            seq = self._digests.write_exec(fields, file)
        except AuditError as error:
            route = Route(refusal(str(error)), None)
        return Ruling(request, route, seq, time.monotonic(), approval)

    def widened(self, ruling: Ruling, more: Grant) -> None:
        """Record what a command is to get beyond its verdict's grant. Raises `AuditError`."""
        self._log.write("grant", {"exec": ruling.seq, "grant": more.to_json()})

    def protected(self, proposal: Proposal, outcome: Outcome) -> Outcome:
        """If the records cannot be written, the outcome is a refusal."""
        common = {
            "exec": proposal.parent and proposal.parent.seq,
            "pid": proposal.pid,
            "action": "allow" if outcome.allowed else "deny",
            "decided_by": outcome.decided_by,
            "approval": outcome.approval if proposal.diff else None,
            "reason": mask_text(outcome.reason),
            **({"answer": outcome.record} if outcome.record else {}),
        }
        try:
            for file in proposal.files:
                self._log.write("protected", common | structs.asdict(file))
        except AuditError as error:
            return Outcome("error", reason=str(error))
        return outcome

    def _was_writable(self, request: ExecRequest, route: Route) -> bool:
        """Only the log uses this, so for a plain run it looks at each program once."""
        verdict = route.verdict
        if verdict.action == "escalate" and not verdict.ask and not verdict.writable:
            return False  # A writable program would not have escalated.
        key = (request.path, request.program, request.shebang, request.where)
        if route.moved or key not in self._writable:
            if len(self._writable) >= _MOST_PROGRAMS:
                self._writable.clear()
            try:
                self._writable[key] = request.writable
            except (OSError, ValueError):
                self._writable[key] = True
        return self._writable[key]

    def exit(self, ruling: Ruling, ending: Ending, when: float | None = None) -> None:
        fields: dict[str, object] = {
            "exec": ruling.seq,
            "pid": ruling.request.pid,
            "status": ending.status,
            "signal": ending.signal or None,
            "duration": _duration((when or time.monotonic()) - ruling.began),
        }
        if ending.failure:
            fields["failure"] = mask_text(ending.failure)
        self.note("exit", **fields)
        if ruling.on_exit is not None:
            ruling.on_exit()

    def connect(
        self,
        connection: Connection,
        verdict: HostVerdict,
        pid: int | None,
        parent: Ruling | None,
        grant: Grant | None,
        outcome: Outcome | None = None,
    ) -> ConnectRuling:
        """`parent` is the exec that connects. If the record cannot be written, this is a denial."""
        approval = outcome.approval if outcome else None
        fields = {
            "exec": parent.seq if parent else None,
            "pid": pid,
            **connection_fields(connection, verdict.reason),
            **_verdict_fields(verdict, grant, outcome),
        }
        if verdict.opened:
            fields["opened"] = True
        try:
            seq = self._log.write("connect", fields)
        except AuditError as error:
            seq, verdict = None, host_refusal(str(error))
        return ConnectRuling(connection, verdict, seq, time.monotonic(), approval)

    def logins(self, found: tuple[Sequence[Credential], Sequence[Remote]]) -> None:
        """Record the credentials and remotes that no rules file names, if they have changed."""
        if found is not self._found and found != self._found:
            self.note("logins", **logins_fields(*found))
        self._found = found

    def request(
        self,
        request: HostRequest,
        verdict: HostVerdict,
        connect: int | None,
        parent: Ruling | None,
        grant: Grant | None,
        outcome: Outcome | None = None,
    ) -> RequestRuling:
        """`parent` is the exec that sends it. If the record cannot be written, this is a denial."""
        fields = {
            "connect": connect,
            "exec": parent.seq if parent else None,
            **request_fields(request, verdict.reason),
            **_verdict_fields(verdict, grant, outcome),
        }
        try:
            seq = self._log.write("request", fields)
        except AuditError as error:
            seq, verdict = None, host_refusal(str(error))
        return RequestRuling(request, verdict, seq, outcome.approval if outcome else None)

    def disconnect(
        self, ruling: ConnectRuling, sent: int, received: int, failure: str = "", when: float = 0
    ) -> None:
        """`failure` says why an allowed connection was cut, or was never made."""
        fields: dict[str, object] = {
            "connect": ruling.seq,
            "sent": sent,
            "received": received,
            "duration": _duration((when or time.monotonic()) - ruling.began),
        }
        if failure:
            fields["failure"] = mask_text(failure)
        self.note("disconnect", **fields)

    def files(self, changes: Sequence[Mapping[str, object]]) -> Sequence[int]:
        """Record changes to files. Returns each `seq`, or zeros if they could not be written."""
        try:
            last = self._log.write_all("file", changes)
        except AuditError:
            return [0] * len(changes)
        return range(last - len(changes) + 1, last + 1)

    def note(self, event: str, **fields: object) -> int | None:
        """Record what has already happened, so that a failure here has nothing to prevent."""
        try:
            return self._log.write(event, fields)
        except AuditError:
            return None


def _verdict_fields(
    verdict: HostVerdict, grant: Grant | None, outcome: Outcome | None
) -> dict[str, object]:
    fields: dict[str, object] = {
        "action": "allow" if verdict.action == "allow" else "deny",
        "rule": verdict.rule,
        "decided_by": verdict.decided_by,
        "approval": outcome.approval if outcome else None,
    }
    if verdict.layer:
        fields["layer"] = verdict.layer
    if outcome and outcome.record:
        fields["answer"] = outcome.record
    if verdict.granted and grant is not None:
        fields["grant"] = grant.to_json()
    return fields


def _duration(seconds: float) -> float:
    # `round(seconds, 6)` goes by way of decimal text.
    return int(seconds * 1e6) / 1e6 if seconds > 0 else 0
