"""A session's log, in the terms of the runtime."""

from __future__ import annotations

import time
from collections.abc import Mapping

from msgspec import Struct

from ..audit import AuditLog, exec_fields
from ..errors import AuditError
from ..keeper.job import Ending
from ..model import Approval, ExecRequest
from .judge import refusal
from .routing import Route

_MOST_PROGRAMS = 1024


class Ruling(Struct):
    """A verdict that may take effect, since its record is written."""

    request: ExecRequest
    route: Route
    seq: int | None
    began: float
    approval: Approval | None = None

    @property
    def runs_in_place(self) -> bool:
        return self.route.where is not None and not self.route.moved


class Recorder:
    def __init__(self, log: AuditLog) -> None:
        self._log = log
        self._writable: dict[tuple[object, ...], bool] = {}

    def ruling(
        self, request: ExecRequest, route: Route, parent: Ruling | None, approval: Approval | None
    ) -> Ruling:
        """If the record cannot be written, the ruling is a denial."""
        seq = None
        try:
            fields = exec_fields(
                request,
                route.verdict,
                parent=parent.seq if parent else None,
                where=route.where,
                approval=approval,
            )
            fields["writable"] = self._was_writable(request, route)
            seq = self._log.write("exec", fields)
        except AuditError as error:
            route = Route(refusal(str(error)), None)
        return Ruling(request, route, seq, time.monotonic(), approval)

    def _was_writable(self, request: ExecRequest, route: Route) -> bool:
        """For the log alone. A build runs few programs many times, so a plain run looks once."""
        verdict = route.verdict
        if verdict.action == "escalate" and not verdict.ask and not verdict.writable:
            return False  # or it would not have escalated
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
        seconds = (when or time.monotonic()) - ruling.began
        fields = {
            "exec": ruling.seq,
            "pid": ruling.request.pid,
            "status": ending.status,
            "signal": ending.signal or None,
            # `round(seconds, 6)` goes by way of decimal text.
            "duration": int(seconds * 1e6) / 1e6 if seconds > 0 else 0,
        }
        self._note("exit", fields)

    def note(self, event: str, **fields: object) -> None:
        """Record what has already happened, so that a failure here has nothing to prevent."""
        self._note(event, fields)

    def _note(self, event: str, fields: Mapping[str, object]) -> None:
        try:
            self._log.write(event, fields)
        except AuditError:
            return
