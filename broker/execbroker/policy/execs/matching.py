"""The two ways to match a program. Links are followed only while rules are added."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

from ...model import ExecRequest
from ..arguments.argv import Arguments, tool_of
from ..called_as import basename, views
from .codex_matching import Caseless, PrefixRule, unseen_by_codex
from .conditions import narrow_miss, wide_miss
from .links import Link, Links, spellings
from .rules import Index, Named, Rule


class Wide:
    """Matches rules that deny or ask against every program that the exec could be."""

    def __init__(self) -> None:
        self._index = Index()
        self._caseless = Caseless()
        self._followed: set[str] = set()
        self._behind: dict[str, list[tuple[str, Link]]] = {}

    @cached_property
    def _links(self) -> Links:
        return Links()

    def add(self, place: int, rule: Rule) -> None:
        self._caseless.add(place, rule)
        for program in rule.programs:
            self._index.add(program, place, rule)
            if program not in self._followed:
                self._followed.add(program)
                for link in self._links.follow(program):
                    self._behind.setdefault(link.file, []).append((program, link))

    @property
    def linked_files(self) -> Iterable[str]:
        """The files that the rules' programs lead to."""
        return self._behind.keys()

    def programs(self, request: ExecRequest) -> Iterator[tuple[str, Arguments]]:
        """What the exec could be that some rule names, with the arguments that it sees."""
        if not self._followed:
            return
        for path, file, called, args in views(request):
            programs = dict.fromkeys((*called, basename(file), path, file))
            for program, link in self._behind.get(file, ()):
                if link.covers(called):
                    programs[program] = None
            for program in programs:
                if program in self._index:
                    yield program, Arguments(args, tool_of(basename(program)))

    def find(self, request: ExecRequest) -> list[Named]:
        """In the order of loading."""
        found: dict[int, Named] = {}
        for program, args in self.programs(request):
            for place, rule in self._index.candidates(program, args):
                if place not in found and wide_miss(rule, args, request) is None:
                    found[place] = (place, rule, basename(program))
        if self._caseless:
            for match in self._caseless.find_widely(request, self.programs(request)):
                found.setdefault(match[0], match)
        return [found[at] for at in sorted(found) if not unseen_by_codex(request, *found[at][1:])]


class Narrow:
    """Matches rules that permit against the file's own name or path, and never argv[0]."""

    def __init__(self) -> None:
        self._index = Index()
        self._caseless = Caseless()

    def add(self, place: int, rule: Rule) -> None:
        self._caseless.add(place, rule)
        for program in rule.programs:
            for spelling in spellings(program):
                self._index.add(spelling, place, rule)

    def programs(self, request: ExecRequest) -> Iterator[tuple[str, Arguments]]:
        """The file's names and paths that some rule names, as called first."""
        for path in dict.fromkeys((request.path, request.program)):
            for program in (basename(path), path):
                if program in self._index:
                    # The file first: git under another name still has git's options.
                    tool = tool_of(basename(request.program), basename(path))
                    yield program, Arguments(request.argv[1:], tool)

    def find(self, request: ExecRequest) -> list[Named]:
        """Matches of the name as called come first; then in the order of loading."""
        found: dict[int, Named] = {}
        for program, args in self.programs(request):
            for place, rule in self._index.candidates(program, args):
                if place not in found and narrow_miss(rule, args, request) is None:
                    found[place] = (place, rule, basename(program))
        # A prefix rule must also match as it would in Codex.
        codex = {place: rule for place, rule, _ in found.values() if isinstance(rule, PrefixRule)}
        if self._caseless:
            codex |= self._caseless.of(request.path) | self._caseless.of(request.program)
        for place, rule in codex.items():
            found.pop(place, None)
            name = rule.file_name(request)
            if name and (permitting := rule.permitting(request, name)):
                found[place] = (place, permitting, name)
        called = basename(request.path)
        return sorted(found.values(), key=lambda match: (match[2] != called, match[0]))
