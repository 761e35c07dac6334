"""From a request to a verdict. Whatever goes wrong here ends in Deny."""

from __future__ import annotations

from dataclasses import replace

from ..base.application_call import ApplicationCall
from ..base.hostnames import as_address
from ..model import Connection, ExecRequest, Grant, Verdict
from ..policy.hosts.judge import HostVerdict
from ..policy.hosts.rules import HostAction, allowing
from ..policy.source import PolicySource
from ..traffic import HostRequest
from .connections import host_refusal

OWN_SHELL = Verdict(action="run", reason="the session's own shell", decided_by="host")


def refusal(reason: str) -> Verdict:
    return Verdict(action="deny", reason=reason, decided_by="broker")


def _failed(error: BaseException) -> Verdict:
    return refusal(f"the policy failed: {type(error).__name__}: {error}")


def _well_formed(verdict: object) -> Verdict:
    """What an application's function returned or, if that makes no sense, a refusal."""
    if not isinstance(verdict, Verdict) or verdict.action not in ("run", "escalate", "deny"):
        return refusal(f"the policy returned {type(verdict).__name__}, which is no verdict")
    if not isinstance(verdict.reason, str):
        return refusal(f"the policy gave {type(verdict.reason).__name__} as its reason, not text")
    if not isinstance(verdict.grant, Grant | None):
        return refusal(f"the policy gave {type(verdict.grant).__name__} as its grant")
    for host in verdict.grant.hosts if verdict.grant else ():
        try:
            allowing(host, None)
        except ValueError as error:
            return refusal(f"the policy gave a grant with a bad host: {error}")
    return verdict


def _vetted(request: ExecRequest, returned: object) -> Verdict:
    """Apply to an application's own verdict the limits that rules keep by themselves."""
    verdict = _well_formed(returned)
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


async def judge(policy: PolicySource, request: ExecRequest, app_call: ApplicationCall) -> Verdict:
    if verdict := judge_at_once(policy, request):
        return verdict
    try:
        verdict = _vetted(request, await app_call.call(policy.call, request))
        return policy.with_others(request, verdict)
    except (Exception, SystemExit) as error:
        return _failed(error)


def judge_host_at_once(
    policy: PolicySource, connection: Connection, grant: Grant | None
) -> HostVerdict | None:
    """The verdict on a connection, unless the application's function must give it."""
    try:
        return policy.judge_host(connection, grant)
    except Exception as error:
        return host_refusal(_failed(error).reason)


async def judge_host(
    policy: PolicySource, connection: Connection, grant: Grant | None, app_call: ApplicationCall
) -> HostVerdict:
    if found := judge_host_at_once(policy, connection, grant):
        return found
    said = await _call_connect_policy(policy, connection, app_call)
    return policy.host_with_others(connection, grant, said)


def judge_request_at_once(
    policy: PolicySource, request: HostRequest, grant: Grant | None
) -> HostVerdict | None:
    """The verdict on a request or a push, unless the application's function must speak."""
    try:
        return policy.judge_request(request, grant)
    except Exception as error:
        return host_refusal(_failed(error).reason)


async def judge_request(
    policy: PolicySource, request: HostRequest, grant: Grant | None, app_call: ApplicationCall
) -> HostVerdict:
    if found := judge_request_at_once(policy, request, grant):
        return found
    said = await _call_connect_policy(policy, request.connection, app_call)
    return policy.request_with_others(request, grant, said)


async def _call_connect_policy(
    policy: PolicySource, connection: Connection, app_call: ApplicationCall
) -> HostVerdict:
    assert policy.connect is not None
    try:
        verdict = _well_formed(await app_call.call(policy.connect, connection))
    except (Exception, SystemExit) as error:
        verdict = _failed(error)
    if verdict.action == "escalate":
        verdict = refusal("a connection cannot be escalated: return Verdict.run() to allow it")
    permits: HostAction = "ask" if verdict.ask else "allow"
    return HostVerdict(
        action=permits if verdict.action == "run" else "deny",
        rule=None if verdict.rule is None else str(verdict.rule),
        reason=verdict.reason,
        decided_by="broker" if verdict.decided_by == "broker" else "host",
        # The function may have matched only the name's end, as a wildcard does.
        exact=connection.host == "localhost" or as_address(connection.host) is not None,
    )
