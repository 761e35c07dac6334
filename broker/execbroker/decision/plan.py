"""From a verdict to what will be done about it. `run`, `check` and `replay` all plan here.

Nothing here waits, records or starts anything.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from msgspec import Struct

from ..approval.outcome import Outcome
from ..model import ExecRequest, Gate, Verdict
from ..policy.called_as import is_own_interpreter
from .judge import refusal
from .routing import Route, Ruling, route


class Mode(Struct, frozen=True):
    """The settings of a session that bear on a plan."""

    gate: Gate
    approvals_off: bool


class Plan(NamedTuple):
    route: Route
    asks: bool = False
    """Whether the route needs an approval first."""

    def answered(self, outcome: Outcome | None) -> Route:
        """The route to take, given the outcome of the question if there was one."""
        if outcome is None:
            return self.route
        verdict = replace(self.route.verdict, decided_by=outcome.decided_by)
        if outcome.allowed:
            return self.route._replace(verdict=verdict)
        reason = outcome.refusal(verdict.reason)
        return Route(replace(verdict, action="deny", reason=reason), None)


def plan(
    request: ExecRequest, verdict: Verdict, under: Ruling | None, parent: Ruling | None, mode: Mode
) -> Plan:
    """`parent` is the caller's own exec, and `under` the escalated command above it, if any."""
    routed = route(request, verdict, mode.gate, under)
    if not routed.verdict.ask or routed.where is None or _was_asked(request, routed, parent):
        return Plan(routed)
    if mode.approvals_off and needs_a_person(request, routed):
        reason = "not escalated, since the sandbox can write this program and no person approved it"
        kept = Verdict(action="run", reason=reason, rule=verdict.rule)
        routed = route(request, kept, mode.gate, under)
    return Plan(routed, asks=True)


def refused(reason: str) -> Plan:
    """The plan for a request that the broker could not judge."""
    return Plan(Route(refusal(reason), None))


def needs_a_person(request: ExecRequest, routed: Route) -> bool:
    """Whether this takes the sandbox's own code outside, and no rule accepts that in advance."""
    return routed.verdict.action == "escalate" and not routed.verdict.writable and request.writable


def _was_asked(request: ExecRequest, routed: Route, parent: Ruling | None) -> bool:
    """Whether this is the interpreter of a `#!/usr/bin/env` script that was just approved."""
    return (
        parent is not None
        and parent.approval is not None
        and parent.route.verdict.rule == routed.verdict.rule
        and routed.verdict.action == "run"  # To go further out than the script is a new question.
        and routed.verdict.watch
        and is_own_interpreter(request)
    )
