"""Where a verdict puts an exec."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import Struct

from ..base.programs import is_interpreter
from ..model import Approval, ExecRequest, Gate, Grant, Verdict, Where
from ..policy.called_as import is_own_interpreter
from ..policy.execs.download_children import not_part_of_download


class Route(NamedTuple):
    verdict: Verdict
    """As it takes effect: its `grant` is the one in force, and its `watch` is False wherever a
    moved command's children go unseen."""
    where: Where | None
    moved: bool = False
    """The broker starts the command, and the wrapper stands in for it."""


class Ruling(Struct):
    """A verdict that may take effect, since its record is written."""

    request: ExecRequest
    route: Route
    seq: int | None
    began: float
    approval: Approval | None = None
    relaunch: Callable[[ExecRequest], bool] | None = None
    """Set for a whole agent. Only an exec for which this is true keeps the agent's grant."""
    accepted_losses: Sequence[str] = ()
    """The tool's own variables that an approver was told it would run without."""
    on_exit: Callable[[], None] | None = None
    """Is called when the program has ended."""

    @property
    def runs_in_place(self) -> bool:
        return self.route.where is not None and not self.route.moved


def _must_return(request: ExecRequest, under: Ruling) -> str | None:
    """Why a descendant of an escalated command may not stay outside the sandbox."""
    root, escalated = under.request, under.route.verdict
    if under.relaunch is not None:
        return None if under.relaunch(request) and not request.writable else "it is not the agent"
    own_interpreter = is_own_interpreter(request)
    if own_interpreter and request.parent is root and root.writable:
        return None
    if request.writable:
        return "the sandbox can write it"
    if own_interpreter:
        return None
    names = (os.path.basename(request.path), os.path.basename(request.program))
    if escalated.children is None:
        return "it is a shell or interpreter" if any(map(is_interpreter, names)) else None
    for pattern in escalated.children:
        against = (request.path, request.program) if "/" in pattern else names
        if any(fnmatchcase(name, pattern) for name in against):
            return None if pattern == "*" else not_part_of_download(request, root)
    return f"it is not among the children of {escalated.rule or 'the escalated command'}"


def _is_awaited_by_pid(request: ExecRequest, root: ExecRequest) -> bool:
    """pg_ctl waits until the pid of this shell is in the server's lock file. If the shell moves,
    that pid is the wrapper's."""
    return (
        os.path.basename(root.program) == "pg_ctl"
        and request.parent is root
        and any(word.startswith('exec "') for word in request.argv[2:3])
        and {"-W", "--no-wait"}.isdisjoint(root.argv)
    )


def _covers(held: Grant | None, wanted: Grant | None) -> bool:
    return held is None or (wanted is not None and held | wanted == held)


def _move(verdict: Verdict, where: Where, gate: Gate) -> Route:
    if gate == "trace" and verdict.watch:
        return Route(verdict, where, moved=True)
    if (
        verdict.action == "escalate"
        and verdict.children is not None
        and "*" not in verdict.children
    ):
        reason = f"{verdict.rule or 'the verdict'} limits its children, which cannot be traced here"
        return Route(replace(verdict, action="deny", reason=reason, decided_by="broker"), None)
    return Route(replace(verdict, watch=False), where, moved=True)


def route(
    request: ExecRequest,
    verdict: Verdict,
    gate: Gate,
    under: Ruling | None,
) -> Route:
    """`gate` is the session's. `under` is the escalated command that the caller descends from."""
    if verdict.decided_by == "default" and is_own_interpreter(request):
        verdict = replace(verdict, action="run", ask=False, reason="its script's interpreter")
    if verdict.action == "deny":
        return Route(verdict, None)
    escalates = verdict.action == "escalate"

    if under is not None:
        escalated, why_not = under.route.verdict, _must_return(request, under)
        # If an unwatched command stayed outside, its own children could not be sent back.
        if why_not is None and not verdict.watch:
            why_not = "it runs unwatched"
        if why_not is None and (not escalates or _covers(escalated.grant, verdict.grant)):
            return Route(replace(verdict, action="run", grant=escalated.grant), request.where)
        if not escalates and _is_awaited_by_pid(request, under.request):
            rule = f"the rule at {escalated.rule}" if escalated.rule else "its rule"
            reason = (
                "an escalated pg_ctl cannot find its server, which returns to the sandbox:"
                f" to run both there, remove {rule}"
            )
            return Route(replace(verdict, action="deny", reason=reason, decided_by="broker"), None)
        if not escalates:
            reason = f"returned to the sandbox, since {why_not}"
            return _move(replace(verdict, reason=reason, grant=None), "sandbox", gate)

    if escalates:
        return _move(verdict, "host" if verdict.grant is None else "grant", gate)
    return Route(verdict, "sandbox", moved=not verdict.watch and request.gate == "trace")
