"""From a request to a verdict that is on record. Whatever goes wrong here ends in Deny."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import anyio

from ..audit import AuditLog, exec_fields
from ..errors import AuditError
from ..model import ExecRequest, Verdict, Where
from ..policy import Policy
from .job import Ending
from .tasks import call_host

AnyPolicy = Callable[[ExecRequest], Verdict | Awaitable[Verdict]]

OWN_SHELL = Verdict(action="run", reason="the session's own shell", decided_by="host")


@dataclass(slots=True)
class Ruling:
    """A verdict that may take effect, since its record is written."""

    request: ExecRequest
    verdict: Verdict
    seq: int | None
    began: float


def refusal(reason: str) -> Verdict:
    return Verdict(action="deny", reason=reason, decided_by="broker")


def _failed(error: BaseException) -> Verdict:
    return refusal(f"the policy failed: {type(error).__name__}: {error}")


def _vetted(request: ExecRequest, verdict: object) -> Verdict:
    """What holds whatever a host's own policy says."""
    if not isinstance(verdict, Verdict) or verdict.action not in ("run", "escalate", "deny"):
        return refusal(f"the policy returned {type(verdict).__name__}, which is no verdict")
    if not isinstance(verdict.reason, str):
        return refusal(f"the policy gave {type(verdict.reason).__name__} as its reason, not text")
    if verdict.action == "escalate" and request.writable:
        reason = "not escalated, because the sandbox can write this program"
        return replace(verdict, action="run", reason=reason, decided_by="broker")
    return verdict


def decide_at_once(policy: AnyPolicy, request: ExecRequest) -> Verdict | None:
    """The verdict, if it takes no waiting: rules are pure and quick."""
    if type(policy) is not Policy:
        return None
    try:
        return policy(request)
    except Exception as error:
        return _failed(error)


async def decide(policy: AnyPolicy, request: ExecRequest) -> Verdict:
    if verdict := decide_at_once(policy, request):
        return verdict
    try:
        return _vetted(request, await call_host(policy, request))
    except (Exception, SystemExit) as error:
        return _failed(error)
    except asyncio.CancelledError as error:
        # Unless this worker is being cancelled, the policy awaited something that was.
        if anyio.current_effective_deadline() == -math.inf:
            raise
        return _failed(error)


def place_of(request: ExecRequest, verdict: Verdict) -> Where | None:
    if verdict.action == "deny":
        return None
    return "host" if verdict.action == "escalate" else request.where


class Recorder:
    """A session's log, in the terms of the runtime."""

    def __init__(self, log: AuditLog) -> None:
        self._log = log

    def ruling(self, request: ExecRequest, verdict: Verdict, parent: Ruling | None) -> Ruling:
        seq = None
        try:
            fields = exec_fields(
                request,
                verdict,
                parent=parent.seq if parent else None,
                where=place_of(request, verdict),
            )
            seq = self._log.write("exec", fields)
        except AuditError as error:
            verdict = refusal(str(error))
        return Ruling(request, verdict, seq, time.monotonic())

    def exit(self, ruling: Ruling, ending: Ending) -> None:
        self.note(
            "exit",
            exec=ruling.seq,
            pid=ruling.request.pid,
            status=ending.status,
            signal=ending.signal or None,
            duration=round(time.monotonic() - ruling.began, 6),
        )

    def note(self, event: str, **fields: object) -> None:
        """Record what has already happened, so that a failure here has nothing to prevent."""
        with suppress(AuditError):
            self._log.write(event, fields)
