"""Why each rule for a program did or did not match. This is too slow to run at each exec."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...model import ExecRequest
from ..called_as import basename, views
from .codex_matching import PrefixRule
from .conditions import narrow_miss, wide_miss
from .matching import Narrow, Wide
from .rules import Rule


class Explanation(NamedTuple):
    matches: list[Rule]
    misses: list[tuple[Rule, str]]
    """A rule that asks and escalates is in both lists if only its asking matched."""


def explain(request: ExecRequest, rules: Sequence[Rule], wide: Wide, narrow: Narrow) -> Explanation:
    widely = {place for place, _, _ in wide.find(request)}
    narrowly = {place for place, _, _ in narrow.find(request)}
    names = {name for view in views(request) for name in (*view.called, basename(view.file))}
    wide_programs, narrow_programs = list(wide.programs(request)), list(narrow.programs(request))

    def reasons(rule: Rule) -> Iterator[str | None]:
        if isinstance(rule, PrefixRule) and rule.privileged and names & set(rule.programs):
            yield rule.escalation_miss(request)
        if rule.restricts and not rule.privileged:
            miss, programs = wide_miss, wide_programs
        else:
            miss, programs = narrow_miss, narrow_programs
        for program, args in programs:
            if program in rule.programs:
                yield miss(rule, args, request)
        for program in rule.programs:
            if program in names:
                yield f"{program} is only its interpreter or argv[0], not the file's own name"
            elif basename(program) in names:
                yield f"the file is not {program}"

    def is_near(rule: Rule) -> bool:
        return any(args.could_start(rule.args) for _, args in (*wide_programs, *narrow_programs))

    found = Explanation([], [])
    for place, rule in enumerate(rules):
        if place in widely or place in narrowly:
            found.matches.append(rule)
        missed = place not in narrowly and (place not in widely or rule.privileged)
        if missed and (why := next(filter(None, reasons(rule)), None)):
            found.misses.append((rule, why))
    found.misses.sort(key=lambda miss: not is_near(miss[0]))  # a reader may see only the first few
    return found
