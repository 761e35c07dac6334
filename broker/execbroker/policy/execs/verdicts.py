"""Combining the rules that match into one verdict: whether the command runs, and where."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import or_

from ...base.text import printable
from ...model import ExecRequest, Verdict
from ..arguments.argv import Arguments, tool_of
from ..called_as import basename
from .codex_matching import PrefixRule
from .conditions import narrow_miss
from .rules import Named


def combine(
    request: ExecRequest, restricting: list[Named], permitting: list[Named], default: Verdict
) -> Verdict:
    for match in restricting:
        _, rule, name = match
        if rule.action == "deny":
            reason = rule.reason or printable(f"{name} is denied by {rule.source}")
            return replace(_run(match), action="deny", reason=reason)
    if not permitting:
        # This holds even if a rule asks, or a false argv[0] could turn a denial into a question.
        if default.action == "deny":
            reason = printable(f"no rule allows this use of {basename(request.path)}")
            return replace(default, reason=default.reason or reason)
        return _asking(request, _run(restricting[0]), restricting[0]) if restricting else default

    asking = restricting or [match for match in permitting if match[1].ask]
    verdict = _place(request, permitting, asks=bool(asking))
    return _asking(request, verdict, asking[0]) if asking else verdict


def _asking(request: ExecRequest, verdict: Verdict, match: Named) -> Verdict:
    _, rule, name = match
    reason = rule.reason or verdict.reason
    if rule.action == "escalate" != verdict.action:
        # The rule's own reason describes access that a yes would not give.
        why = narrow_miss(rule, Arguments(request.argv[1:], tool_of(name)), request)
        reason = printable(
            "A yes runs it in the sandbox, without the access that the rule gives, because"
            f" {why or 'the rule does not cover this spelling or file for certain'}."
        )
    return replace(verdict, ask=True, rule=rule.source, reason=reason)


def _run(match: Named) -> Verdict:
    _, rule, name = match
    return Verdict(action="run", reason=rule.reason, rule=rule.source, name=name, decided_by="rule")


def _place(request: ExecRequest, permitting: list[Named], *, asks: bool) -> Verdict:
    if escalating := [match for match in permitting if match[1].action == "escalate"]:
        if not request.writable:
            return _escalate(escalating, may_unwatch=True)
        # Only rules with writable=True count. Other grants were not meant for the agent's code.
        if willing := [match for match in escalating if match[1].writable]:
            return _escalate(willing, may_unwatch=False)
        if asks:
            return _escalate(escalating, may_unwatch=False)
        return _kept(request, escalating[0], "not escalated")
    for match in permitting:
        if not match[1].watch:
            if request.writable:
                return _kept(request, match, "still watched")
            return replace(_run(match), watch=False)
    return _run(permitting[0])


def _kept(request: ExecRequest, match: Named, outcome: str) -> Verdict:
    what = printable(request.path) + (" or its interpreter" if request.interpreter else "")
    return replace(_run(match), reason=f"{outcome}, since the sandbox can write or replace {what}")


def _escalate(matches: list[Named], *, may_unwatch: bool) -> Verdict:
    # A grant that was written for ssh in general may lack what git's traffic needs.
    matches = [match for match in matches if match[1].ssh_use == "git"] or matches
    # Rules with a grant win, and only the winners decide `watch` and `children`. Otherwise two
    # rules could add up to more access than either gives.
    deciding = [match for match in matches if match[1].grant is not None] or matches
    unwatched = [match for match in deciding if may_unwatch and not match[1].watch]
    rules = [rule for _, rule, _ in deciding]
    grants = [rule.grant for rule in rules if rule.grant is not None]
    lists = [rule.children for rule in rules if rule.children is not None]
    return replace(
        _run((unwatched or deciding)[0]),
        action="escalate",
        env=tuple(dict.fromkeys(name for _, rule, _ in matches for name in rule.env)),
        grant=reduce(or_, grants) if grants else None,
        children=tuple(dict.fromkeys(name for each in lists for name in each)) if lists else None,
        writable=all(rule.writable for rule in rules),
        watch=not unwatched,
        reads_git=any(rule.ssh_use for _, rule, _ in matches),
        from_codex=all(isinstance(rule, PrefixRule) for rule in rules),
    )
