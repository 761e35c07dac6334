"""Where a verdict puts an exec. No I/O."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..model import ExecRequest, Gate, Verdict, Where


class Route(NamedTuple):
    verdict: Verdict
    """As it takes effect. Its `watch` is False wherever a moved command's children go unseen."""
    where: Where | None
    moved: bool = False
    """The broker starts the command, and the wrapper stands in for it."""


def route(request: ExecRequest, verdict: Verdict, gate: Gate) -> Route:
    """`gate` is the session's: the one that a moved command's children would meet."""
    if verdict.action == "deny":
        return Route(verdict, None)
    where = "host" if verdict.action == "escalate" else request.where
    if where == request.where and (verdict.watch or request.gate == "shell"):
        return Route(verdict, where)
    return Route(verdict if gate == "trace" else replace(verdict, watch=False), where, moved=True)
