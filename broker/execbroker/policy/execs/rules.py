"""What a rule is, and how to find the few that concern an exec. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, field

from ...model import Action, Grant, Verdict
from ...traffic import Credential
from ..arguments.argv import Arguments
from ..hosts.judge import HostVerdict
from ..hosts.rules import HostRule

Prefix = tuple[frozenset[str], ...]
"""The words allowed at each position."""
SshUse = Literal["git", "other"]
"""git's own call of ssh, or any other."""


class Rule(Struct, frozen=True, kw_only=True, eq=False):
    """One call of `rule()`, checked."""

    programs: tuple[str, ...]
    """Names and absolute paths."""
    source: str
    """`file:line`."""
    args: Prefix = ()
    action: Action = "run"
    reason: str = ""
    env: tuple[str, ...] = ()
    watch: bool = True
    ask: bool = False
    unless: tuple[Prefix, ...] = ()
    exact: bool = False
    has: frozenset[str] = frozenset()
    cwd: tuple[str, ...] = ()
    parent: frozenset[str] = frozenset()
    sandboxed: bool = False
    skip_stubs: bool = False
    writable: bool = False
    children: tuple[str, ...] | None = None
    grant: Grant | None = None
    ssh_use: SshUse | None = None
    match: tuple[tuple[str, ...], ...] = ()
    """Commands that the rule must match, checked at load."""
    not_match: tuple[tuple[str, ...], ...] = ()

    @property
    def restricts(self) -> bool:
        return self.action == "deny" or self.ask

    @property
    def privileged(self) -> bool:
        """Whether it gives a program more than the watched sandbox."""
        return self.action == "escalate" or not self.watch


class Draft(Struct):
    """What the files read so far have said. Builtins add to it."""

    rules: list[Rule] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    default: Verdict | None = None
    hosts: list[HostRule] = field(default_factory=list)
    default_host: HostVerdict | None = None
    credentials: list[Credential] = field(default_factory=list)
    logins: dict[str, str] = field(default_factory=dict)
    """The `file:line` that called `login()`, by tool."""
    host_executables: dict[str, tuple[str, ...]] = field(default_factory=dict)
    starter: str | None = None
    """The `file:line` that called `starter()`."""


Match = tuple[int, Rule]
"""A rule with its place in the order of loading."""
Named = tuple[int, Rule, str]
"""A match, with the name that matched."""


class _Node:
    """The rules that share a prefix, and the longer prefixes that start with it."""

    __slots__ = ("by_choices", "by_word", "having", "rules")

    def __init__(self) -> None:
        self.rules: list[Match] = []
        self.having: dict[str, list[Match]] = {}
        # An edge stands for all the choices at a position, so lists of lists do not multiply.
        self.by_choices: dict[frozenset[str], _Node] = {}
        self.by_word: dict[str, list[_Node]] = {}

    def child(self, choices: frozenset[str]) -> _Node:
        if choices not in self.by_choices:
            self.by_choices[choices] = node = _Node()
            for word in choices:
                self.by_word.setdefault(word, []).append(node)
        return self.by_choices[choices]


class Index:
    """Rules by program, prefix and `has`, so that an exec pays only for those about it."""

    def __init__(self) -> None:
        self._programs: dict[str, _Node] = {}

    def __contains__(self, program: str) -> bool:
        return program in self._programs

    def add(self, program: str, place: int, rule: Rule) -> None:
        node = self._programs.setdefault(program, _Node())
        for choices in rule.args:
            node = node.child(choices)
        for word in rule.has:
            node.having.setdefault(word, []).append((place, rule))
        if not rule.has:
            node.rules.append((place, rule))

    def candidates(self, program: str, args: Arguments) -> Iterator[Match]:
        """Every rule under `program` that the widest reading of `args` could match."""
        pending: list[tuple[_Node, set[int]]] = []
        for phrase, ends in args.subcommands.items():
            nodes = [self._programs[program]]
            for word in phrase:
                nodes = [child for node in nodes for child in node.by_word.get(word, ())]
            pending += ((node, ends) for node in nodes)
        while pending:
            node, positions = pending.pop()
            yield from node.rules
            if node.having:
                for word in args.spellings:
                    yield from node.having.get(word, ())
            if node.by_word:
                reached: dict[_Node, set[int]] = {}
                for position in args.past_options(positions):
                    for child in node.by_word.get(args.words[position], ()):
                        reached.setdefault(child, set()).add(position + 1)
                pending += reached.items()
