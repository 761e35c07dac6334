"""What logs show of each program: how it was used, and what was approved."""

from __future__ import annotations

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from ..base.paths import within
from ..model import ExecRequest, Grant
from ..policy.arguments.argv import Arguments, tool_of
from ..policy.called_as import basename, is_own_interpreter
from ..secrets.masking import MASK
from .log import Connect, Exec, Log, Request
from .traffic_usage import TrafficUsage

Words = tuple[str, ...]

_MORE_TOOLS = re.compile(r"go|apt|apt-get|yarn|pnpm|podman|conda|poetry|systemctl|helm|rustup")
_SUBCOMMAND = re.compile(r"[a-z][a-z0-9-]*")
_TEMPORARY = re.compile(r"(?<![\w./-])/tmp/|\btmp[._-]?\w{6,}")
_APPROVED = (None, "approved", "remembered")


def nameable(word: str) -> bool:
    """Whether a rule can contain the word. It cannot if the word is masked or is not UTF-8."""
    return MASK not in word and not re.search("[\ud800-\udfff]", word)


def lasting(words: Sequence[str]) -> Words:
    """The leading words, up to the first that a rule cannot contain or that is a temporary path."""
    return tuple(takewhile(lambda word: nameable(word) and not _TEMPORARY.search(word), words))


class Shape(NamedTuple):
    """The arguments that a rule matches."""

    args: Words = ()
    exact: bool = False


def narrowest(args: Words) -> Shape:
    return Shape(kept := lasting(args), kept == args)


def _general(seen: Exec) -> Shape:
    """The broadest shape to propose: the subcommand if the tool has them, or else any arguments."""
    name, args = basename(seen.path), seen.argv[1:]
    tool = tool_of(basename(seen.program), name)
    if tool is None and not _MORE_TOOLS.fullmatch(name):
        return Shape()
    places = [place for place, word in enumerate(args[:64]) if _SUBCOMMAND.fullmatch(word)]
    # Search from the end, since in `-C app` the value could pass for the subcommand.
    for place in reversed(places):
        if Arguments(args, tool).surely_starts([frozenset([args[place]])]):
            return Shape(lasting(args[place : place + 1]))
    return Shape(lasting(args[: places[0] + 1] if places else args[:1]), exact=not args)


class Terms(NamedTuple):
    """What a rule says besides what it matches."""

    escalate: bool = False
    ask: bool = False
    grant: Grant | None = None
    env: Words = ()
    writable: bool = False
    watch: bool = True


@dataclass(slots=True)
class Use:
    """One command that was escalated, denied, asked about or run unwatched."""

    seen: Exec
    program: str
    general: Shape
    terms: Terms | None
    """None if it was denied, or left the sandbox with nobody's approval."""
    children: set[str] | None = None


@dataclass(slots=True)
class HostUsage:
    connections: int = 0
    _asks: dict[tuple[str, int], bool] = field(default_factory=dict)
    _left_out: dict[tuple[str, int], str] = field(default_factory=dict)
    _opened: set[tuple[str, int]] = field(default_factory=set)

    def add(self, seen: Connect) -> None:
        self.connections += 1
        key = seen.host, seen.port
        if seen.opened:
            self._opened.add(key)
        elif seen.action == "deny":
            self._left_out[key] = seen.approval or "refused"
        elif seen.failed:
            # The address may have been refused, and an exact name could lift that refusal.
            self._left_out[key] = "never reached"
        elif seen.grant is None:  # A grant's hosts stay with the rule that gives the grant.
            self._asks[key] = self._asks.get(key, False) or seen.approval is not None

    def groups(self) -> list[tuple[list[str], tuple[int, ...], bool]]:
        """Hosts that share their ports and whether they ask, with those two."""
        ports: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for (host, port), ask in sorted(self._asks.items()):
            if (host, port) not in self._opened:
                ports[host, ask].append(port)
        hosts: dict[tuple[bool, tuple[int, ...]], list[str]] = defaultdict(list)
        for (host, ask), numbers in ports.items():
            hosts[ask, tuple(numbers)].append(host)
        return [(names, numbers, ask) for (ask, numbers), names in sorted(hosts.items())]

    def left_out(self) -> list[tuple[str, int, str]]:
        """Each host and port that was tried and gets no rule, with the reason."""
        found = {key: why for key, why in self._left_out.items() if key not in self._asks}
        # A plain rule would lift every limit that the requests to that host get.
        found |= dict.fromkeys(self._opened & self._asks.keys(), "opened at other times")
        return [(*key, why) for key, why in sorted(found.items())]


class _Step(NamedTuple):
    request: ExecRequest
    root: Use | None
    """The escalation that its children run under."""


@dataclass(slots=True)
class Usage:
    """A summary of logs.

    Its size depends on the number of distinct programs, subcommands and special commands, and not
    on the number of execs.
    """

    plain: dict[str, dict[Shape, Words]] = field(default_factory=dict)
    """By program and shape, the shortest arguments seen."""
    built: set[str] = field(default_factory=set)
    """The programs that the sandbox could write."""
    special: dict[tuple[str, Words, Terms | None, str], Use] = field(default_factory=dict)
    hosts: HostUsage = field(default_factory=HostUsage)
    traffic: TrafficUsage = field(default_factory=TrafficUsage)
    execs: int = 0

    def add(self, log: Log) -> None:
        for _ in log.walk(partial(self._visit, log), self._visit_connection):
            pass

    def _visit_connection(self, seen: Connect, _: _Step | None) -> None:
        if seen.beyond_rules:
            return
        if isinstance(seen, Request):
            self.traffic.add(seen)
        else:
            self.hosts.add(seen)

    def _visit(self, log: Log, seen: Exec, parent: _Step | None) -> _Step:
        self.execs += 1
        writable = log.writable(seen)
        request = seen.request(parent.request if parent else None, "sandbox", writable)
        root = parent.root if parent else None
        if seen.beyond_rules or (root is not None and root.terms is None):
            return _Step(request, root)
        interpreter = is_own_interpreter(request)
        if seen.where == "sandbox":
            root = None
        elif seen.action == "run" and root and root.children is not None and not interpreter:
            root.children.add(_child(seen, root.seen.children))

        program, args, terms = _name(seen, log, writable), seen.argv[1:], _terms(seen, writable)
        if terms == Terms():
            if not interpreter:  # a script's own interpreter needs no rule
                examples, shape = self.plain.setdefault(program, {}), _general(seen)
                if shape not in examples or sum(map(len, args)) < sum(map(len, examples[shape])):
                    examples[shape] = args
                if writable:
                    self.built.add(program)
            return _Step(request, root)
        use = Use(seen, program, _general(seen), terms)
        if seen.watch:
            use.children = set()
        elif seen.children is not None:
            use.children = set(seen.children)
        use = self.special.setdefault((_file(seen), args, terms, seen.action), use)
        return _Step(request, use if seen.action == "escalate" else root)


def _terms(seen: Exec, writable: bool) -> Terms | None:
    ask = seen.approval is not None
    watch = seen.watch or (seen.gate == "shell" and seen.action == "escalate")
    if seen.action == "run":
        return Terms(ask=ask, watch=watch)
    if seen.action == "deny" or seen.approval not in _APPROVED:
        return None
    accepts = writable and not ask and seen.grant is not None
    return Terms(True, ask, seen.grant, tuple(sorted(seen.env)), accepts, watch)


def _file(seen: Exec) -> str:
    return seen.path if os.path.normpath(seen.path) == seen.path else seen.program


def _name(seen: Exec, log: Log, writable: bool) -> str:
    """How a rule should name the program: by path if the bare name would allow too much.

    For example, the agent's own `./curl` must not allow curl.
    """
    file, name = _file(seen), basename(seen.path)
    if seen.action == "escalate" or not seen.watch or name.split() != [name]:
        return file
    if not writable:
        return name
    inside = within(file, log.workspace) and not _TEMPORARY.search(file[len(log.workspace) :])
    return file if inside or shutil.which(name) else name


def _child(seen: Exec, patterns: Words | None) -> str:
    """A pattern for just this child, in a form that the rule in force at the time allowed."""
    forms = (basename(seen.path), basename(seen.program), seen.path, seen.program)
    allowed = (
        form
        for form in forms
        for pattern in (("*",) if patterns is None else patterns)
        if ("/" in form) == ("/" in pattern) and fnmatchcase(form, pattern)
    )
    return re.sub(r"[*?[]", r"[\g<0>]", next(allowed, seen.program))
