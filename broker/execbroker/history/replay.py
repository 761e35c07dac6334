"""Judging logged execs, connections and requests by other rules, with the broker's own routing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from msgspec import structs

from ..base.paths import within
from ..decision.judge import judge_at_once, judge_host_at_once, judge_request_at_once
from ..decision.plan import Mode, plan
from ..decision.routing import Route, Ruling
from ..decision.temporary_paths import KEPT, kept
from ..model import Action, Connection, ExecRequest, Gate, Grant, Verdict, Where, stored_form
from ..policy import Policy
from ..policy.hosts.judge import HostVerdict
from ..policy.source import PolicySource
from ..sandbox import environment
from .log import Connect, Exec, Log, Logins, Request


@dataclass(frozen=True, slots=True)
class Effect:
    """All of a verdict that makes a difference to the command."""

    action: Action | Literal["allow", "open"]
    """`open` is for a connection whose requests would now be judged, and were not logged."""
    where: Where | None = None
    ask: bool = False
    grant: Grant | None = None
    watch: bool = True
    env: tuple[str, ...] = ()

    def to_json(self) -> dict[str, object]:
        return stored_form(self, ("action", "where", "ask", "grant", "watch", "env"))


_DENIED = Effect("deny")
_UNSEEN = "each request to this host would now be judged, and the log does not have them"


class Change(NamedTuple):
    seen: Exec | Connect
    before: Effect
    after: Effect
    verdict: Verdict | HostVerdict
    """What the new rules say."""
    reached: bool
    """False if it lies below a command that would now be denied or unwatched."""


class _Step(NamedTuple):
    ruling: Ruling | None = None
    """What an exec's children and connections are judged under."""
    root: Ruling | None = None
    """The escalated command that its children would run under."""
    reached: bool = True
    """Whether the new rules would be asked about its children."""
    change: Change | None = None


def _logged(seen: Exec) -> Effect:
    if seen.action == "deny":
        return replace(_DENIED, ask=seen.refused)
    asked, env = seen.approval is not None, tuple(sorted(seen.env))
    return Effect(seen.action, seen.where, asked, seen.grant, seen.watch, env)


def _effect(routed: Route, asks: bool) -> Effect:
    verdict = routed.verdict
    if routed.where is None:
        return _DENIED
    env = tuple(sorted(verdict.env)) if verdict.action == "escalate" else ()
    return Effect(verdict.action, routed.where, asks, verdict.grant, verdict.watch, env)


def _same(seen: Exec, after: Effect) -> bool:
    if seen.refused:  # it stays denied, or the same question would get the same answer
        same_place = seen.asked_where in (None, after.where) and seen.grant == after.grant
        return after == _DENIED or (after.ask and same_place)
    return after == _logged(seen)


def _as_logged(seen: Exec) -> Route:
    verdict = Verdict(action=seen.action, grant=seen.grant, children=seen.children, rule=seen.rule)
    return Route(verdict, seen.where, moved=seen.action == "escalate")


class Replay:
    def __init__(
        self, policy: Policy, *, allow_hosts: Iterable[str] = (), codex_rules: bool = False
    ) -> None:
        self._rules = PolicySource(policy, allow_hosts=allow_hosts, codex_rules=codex_rules)
        self._policy = self._rules
        self._granted = {path for grant in policy.grants for path in grant.write}
        # For each logged grant, the route that its latest command would take now.
        self._regranted: dict[Grant | None, Route] = {}
        self.judged = 0
        self.unreached = 0
        """Those below a command that would now be denied or unwatched."""

    def changes(self, log: Log) -> Iterator[Change]:
        folders = [
            os.path.normpath(os.path.join(log.workspace, os.path.expanduser(path)))
            for path in self._granted
        ]

        def visit(seen: Exec, parent: _Step | None) -> _Step:
            granted = any(within(f, each) for each in folders for f in (seen.path, seen.program))
            return self._judge(log, seen, parent, granted or log.writable(seen))

        self._regranted.clear()
        self._policy = policy = self._rules.pinned()  # What a session gained is only its own.
        for step in log.walk(visit, self._judge_connection, self._take_logins, policy.add_host):
            self.judged += 1
            if step.change:
                yield step.change

    def _take_logins(self, logins: Logins) -> None:
        self._policy.add_found(logins.credentials, logins.remotes)

    def _judge(self, log: Log, seen: Exec, above: _Step | None, writable: bool) -> _Step:
        parent, root, reached, _ = above or _Step()
        self.unreached += not reached
        where = (parent.route.where if parent else None) or "sandbox"
        request = seen.request(parent.request if parent else None, where, writable)
        if seen.beyond_rules:
            fixed = Route(Verdict(action=seen.action), seen.where)
            return _Step(Ruling(request, fixed, seen.seq, 0), root, reached)

        # An application that spawns its own shell logs no gate,
        # but an escalation shows which it had.
        gate: Gate = log.gate or ("trace" if seen.watch else seen.gate)
        verdict = judge_at_once(self._policy, request)
        assert verdict is not None  # Rules always answer at once.
        if (
            verdict.from_codex
            and verdict.action == "escalate"
            and seen.reason in (KEPT, environment.KEPT)
        ):
            verdict = kept(verdict)
        routed, asks = plan(request, verdict, root, parent, Mode(gate, log.approvals_off))
        after, new = _effect(routed, asks), routed.verdict
        change = None if _same(seen, after) else Change(seen, _logged(seen), after, new, reached)
        if seen.action == "escalate" and seen.grant is not None:
            self._regranted[seen.grant] = routed
        if routed.where is None:
            # What it started is still judged, as if it had run the way that it did.
            routed, reached = _as_logged(seen), False
        elif routed.moved and not new.watch:
            reached = False
        ruling = Ruling(request, routed, seen.seq, 0, "approved" if asks else None)
        if routed.moved:
            root = None if routed.where == "sandbox" else ruling
        return _Step(ruling, root, reached, change)

    def _judge_connection(self, seen: Connect, above: _Step | None) -> _Step:
        ruling = above.ruling if above else None
        route = ruling.route if ruling else self._regranted.get(seen.grant)
        grant = route.verdict.grant if route else seen.grant
        # An unwatched command's connections are still judged, but their program is not known.
        unwatched = route is not None and not route.verdict.watch
        reached = above is None or above.reached or unwatched
        self.unreached += not reached
        if seen.beyond_rules or seen.opened:  # An opened connection's requests have the verdicts.
            return _Step()
        before = Effect(seen.action, ask=seen.approval is not None)
        verdict: Verdict | HostVerdict | None
        over_ssh = isinstance(seen, Request) and seen.scheme == "ssh"
        if route and not over_ssh and (route.where == "host" or (grant and grant.network)):
            after = Effect("allow")
            verdict = replace(route.verdict, reason="its command has the whole network")
        else:
            request = ruling.request if ruling and not unwatched else None
            verdict = self._host_verdict(seen, request, grant)
            denied = verdict.action == "deny"
            after = _DENIED if denied else Effect("allow", ask=verdict.action == "ask")
            if verdict.opened and self._policy.limits(seen.host, seen.port):
                after, verdict = Effect("open"), structs.replace(verdict, reason=_UNSEEN)
        still_refused = before == Effect("deny", ask=True) and (after == _DENIED or after.ask)
        if after == before or still_refused:
            return _Step()
        return _Step(change=Change(seen, before, after, verdict, reached))

    def _host_verdict(
        self, seen: Connect, by: ExecRequest | None, grant: Grant | None
    ) -> HostVerdict:
        if isinstance(seen, Request):
            sent = seen.sent(by)
            if sent.scheme != "ssh":  # A credential that the new rules lack would not be spent.
                known = {each.name for each in self._policy.credentials_for(seen.host, seen.port)}
                spent = tuple(name for name in sent.credentials if name in known)
                sent = structs.replace(sent, credentials=spent)
            verdict = judge_request_at_once(self._policy, sent, grant)
        else:
            verdict = judge_host_at_once(self._policy, Connection(seen.host, seen.port, by), grant)
        assert verdict is not None  # Rules always answer at once.
        return verdict
