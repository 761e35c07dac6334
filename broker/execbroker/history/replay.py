"""Judging logged execs by other rules, with the broker's own routing."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..base.paths import within
from ..decision.judge import judge_at_once
from ..decision.plan import Mode, plan
from ..decision.routing import Route, Ruling
from ..model import Action, Gate, Grant, Verdict, Where, stored_form
from ..policy import Policy
from ..policy.source import PolicySource
from .log import Exec, Log


@dataclass(frozen=True, slots=True)
class Effect:
    """All of a verdict that makes a difference to the command."""

    action: Action
    where: Where | None = None
    ask: bool = False
    grant: Grant | None = None
    watch: bool = True
    env: tuple[str, ...] = ()

    def to_json(self) -> dict[str, object]:
        return stored_form(self, ("action", "where", "ask", "grant", "watch", "env"))


_DENIED = Effect("deny")


class Change(NamedTuple):
    seen: Exec
    before: Effect
    after: Effect
    verdict: Verdict


class _Step(NamedTuple):
    ruling: Ruling | None
    """None if the new rules would never be asked about this exec."""
    root: Ruling | None = None
    """The escalated command that its children would run under."""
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


class Replay:
    def __init__(self, policy: Policy) -> None:
        self._policy = PolicySource(policy)
        self._granted = {path for grant in policy.grants for path in grant.write}
        self.execs = 0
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

        for step in log.walk(visit):
            self.execs += 1
            self.unreached += step.ruling is None
            if step.change:
                yield step.change

    def _judge(self, log: Log, seen: Exec, above: _Step | None, writable: bool) -> _Step:
        parent, root = (above.ruling, above.root) if above else (None, None)
        where: Where = "sandbox"
        if above is not None:
            if parent is None or parent.route.where is None:
                return _Step(None)
            if parent.route.moved and not parent.route.verdict.watch:
                return _Step(None)
            where = parent.route.where
        request = seen.request(parent.request if parent else None, where, writable)
        if seen.beyond_rules:
            fixed = Route(Verdict(action=seen.action), seen.where)
            return _Step(Ruling(request, fixed, seen.seq, 0), root)

        # An application that spawns its own shell logs no gate,
        # but an escalation shows which it had.
        gate: Gate = log.gate or ("trace" if seen.watch else seen.gate)
        verdict = judge_at_once(self._policy, request)
        assert verdict is not None  # Rules always answer at once.
        routed, asks = plan(request, verdict, root, parent, Mode(gate, log.approvals_off))
        ruling = Ruling(request, routed, seen.seq, 0, "approved" if asks else None)
        if routed.moved:
            root = None if routed.where == "sandbox" else ruling
        after = _effect(routed, asks)
        if _same(seen, after):
            return _Step(ruling, root)
        return _Step(ruling, root, Change(seen, _logged(seen), after, routed.verdict))
