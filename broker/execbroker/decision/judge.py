"""From a request to a verdict. Whatever goes wrong here ends in Deny."""

from __future__ import annotations

from dataclasses import replace

from ..base.hostcall import HostCall
from ..model import ExecRequest, Grant, Verdict
from ..policy.source import PolicySource

OWN_SHELL = Verdict(action="run", reason="the session's own shell", decided_by="host")


def refusal(reason: str) -> Verdict:
    return Verdict(action="deny", reason=reason, decided_by="broker")


def _failed(error: BaseException) -> Verdict:
    return refusal(f"the policy failed: {type(error).__name__}: {error}")


def _vetted(request: ExecRequest, verdict: object) -> Verdict:
    """Apply to an application's own verdict the limits that rules keep by themselves."""
    if not isinstance(verdict, Verdict) or verdict.action not in ("run", "escalate", "deny"):
        return refusal(f"the policy returned {type(verdict).__name__}, which is no verdict")
    if not isinstance(verdict.reason, str):
        return refusal(f"the policy gave {type(verdict.reason).__name__} as its reason, not text")
    if not isinstance(verdict.grant, Grant | None):
        return refusal(f"the policy gave {type(verdict.grant).__name__} as its grant")
    escalates = verdict.action == "escalate"
    verdict = replace(verdict, writable=verdict.writable and verdict.grant is not None)
    privileged = escalates or (verdict.action == "run" and not verdict.watch)
    if not privileged or (escalates and (verdict.ask or verdict.writable)) or not request.writable:
        return verdict
    reason = "not escalated, because the sandbox can write this program"
    return Verdict(
        action="run", ask=verdict.ask, reason=reason, rule=verdict.rule, decided_by="broker"
    )


def judge_at_once(policy: PolicySource, request: ExecRequest) -> Verdict | None:
    """The verdict, if it takes no waiting: rules, and the floor, are pure and quick."""
    try:
        return policy.decide_at_once(request)
    except Exception as error:
        return _failed(error)


async def judge(policy: PolicySource, request: ExecRequest, host_call: HostCall) -> Verdict:
    if verdict := judge_at_once(policy, request):
        return verdict
    try:
        return _vetted(request, await host_call.call(policy.call, request))
    except (Exception, SystemExit) as error:
        return _failed(error)
