"""One verdict on an exec from those of several layers. No I/O.

Any layer can deny or ask. Only a layer that may give can move a command or leave it unwatched.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...model import ExecRequest, Grant, LayerName, Verdict
from ..called_as import is_own_interpreter
from .administrator import TIGHTEN, Administrator

_issued: dict[Grant, Grant] = {}


class Opinion(NamedTuple):
    """What one layer says by itself."""

    layer: LayerName
    verdict: Verdict
    gives: bool


def is_administrators(grant: Grant | None) -> bool:
    """This goes by identity, since a user's rule can give an equal grant to another program."""
    return grant is not None and _issued.get(grant) is grant


def combine(
    request: ExecRequest, opinions: Sequence[Opinion], administrator: Administrator
) -> Verdict:
    """`opinions` has the highest layer first."""
    if is_own_interpreter(request):
        # No default applies to it. One that stayed here could hide another layer's rule.
        opinions = [each for each in opinions if each.verdict.decided_by != "default"] or opinions

    def first(wanted: Callable[[Opinion], object]) -> Verdict | None:
        found = next(filter(wanted, opinions), None)
        return found and replace(found.verdict, layer=found.layer)

    if denial := first(lambda each: each.verdict.action == "deny"):
        return denial
    if verdict := first(lambda each: each.gives and _gives(each.verdict)):
        if verdict.layer != "administrator":
            if objection := administrator.objection(verdict):
                reason = f"{verdict.rule or 'the policy'} is refused, since {objection}"
                return Verdict(
                    action="deny", reason=reason, decided_by="broker", layer="administrator"
                )
            if verdict.grant and is_administrators(verdict.grant):  # A function can hand one on.
                verdict = replace(verdict, grant=replace(verdict.grant))
        elif (grant := verdict.grant) is not None:
            verdict = replace(verdict, grant=_issued.setdefault(grant, replace(grant)))
    elif verdict := first(lambda each: _gives(each.verdict)):
        verdict = _kept(verdict, administrator)
    else:
        verdict = first(lambda each: each.verdict.decided_by != "default")
        verdict = verdict or first(lambda each: each.verdict.rule) or opinions[0].verdict
    if not (asking := first(lambda each: each.verdict.ask)):
        return verdict
    return replace(
        verdict,
        ask=True,
        rule=asking.rule,
        reason=asking.reason or verdict.reason,
        layer=asking.layer,
        decided_by=asking.decided_by if verdict.decided_by == "default" else verdict.decided_by,
    )


def _gives(verdict: Verdict) -> bool:
    return verdict.action == "escalate" or not verdict.watch


def _kept(verdict: Verdict, administrator: Administrator) -> Verdict:
    """The verdict of a layer that may give nothing."""
    outcome = "not escalated" if verdict.action == "escalate" else "still watched"
    why = TIGHTEN if administrator.tightens else "the project's rules are not trusted to give"
    return Verdict(
        action="run",
        reason=f"{outcome}, since {why}",
        rule=verdict.rule,
        decided_by=verdict.decided_by,
        layer="administrator" if administrator.tightens else verdict.layer,
    )
