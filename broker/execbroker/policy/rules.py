"""What a rule is, and how to find the few that concern an exec. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..model import Action


@dataclass(frozen=True, slots=True, kw_only=True)
class Rule:
    """One call of `rule()`, checked."""

    programs: tuple[str, ...]
    """Names and absolute paths."""
    args: tuple[frozenset[str], ...]
    """The words allowed at each position."""
    action: Action
    reason: str
    env: tuple[str, ...]
    watch: bool
    source: str
    """`file:line`."""

    def accepts(self, args: Sequence[str]) -> bool:
        """Whether the arguments, without `argv[0]`, start as the rule says."""
        return len(args) >= len(self.args) and all(map(frozenset.__contains__, self.args, args))


Match = tuple[int, Rule]
"""A rule with its place in the order of loading."""


class Index:
    """Rules by program and first argument, so that an exec pays only for those about it."""

    def __init__(self) -> None:
        self._programs: dict[str, dict[str | None, list[Match]]] = {}

    def add(self, program: str, place: int, rule: Rule) -> None:
        by_first = self._programs.setdefault(program, {})
        for first in rule.args[0] if rule.args else (None,):
            by_first.setdefault(first, []).append((place, rule))

    def find(self, program: str, args: Sequence[str]) -> list[Match]:
        """The rules filed under `program` that accept `args`, in no particular order."""
        by_first = self._programs.get(program)
        if by_first is None:
            return []
        found = list(by_first.get(None, ()))
        if args:
            found += [match for match in by_first.get(args[0], ()) if match[1].accepts(args)]
        return found
