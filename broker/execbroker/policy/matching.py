"""The two ways to match a program. Both look at the file system only while rules are added."""

from __future__ import annotations

import os
from functools import cached_property

from ..model import ExecRequest
from .links import SYSTEM_FOLDERS, Link, Links
from .names import basename, views
from .rules import Index, Match, Rule

Named = tuple[int, Rule, str]
"""A match, with the name that matched."""


class Wide:
    """For rules that restrict: anything that the exec could be."""

    def __init__(self) -> None:
        self._index = Index()
        self._followed: set[str] = set()
        self._behind: dict[str, list[tuple[str, Link]]] = {}

    @cached_property
    def _links(self) -> Links:
        return Links()

    def add(self, place: int, rule: Rule) -> None:
        for program in rule.programs:
            self._index.add(program, place, rule)
            if program not in self._followed:
                self._followed.add(program)
                for link in self._links.follow(program):
                    self._behind.setdefault(link.file, []).append((program, link))

    def find(self, request: ExecRequest) -> list[Named]:
        found: list[Named] = []
        if not self._followed:
            return found
        for path, file, called, args in views(request):
            programs = dict.fromkeys((*called, basename(file), path, file))
            for program, link in self._behind.get(file, ()):
                if link.covers(called):
                    programs[program] = None
            for program in programs:
                for place, rule in self._index.find(program, args):
                    found.append((place, rule, basename(program)))
        return found


class Narrow:
    """For rules that permit: the file's own name or path, which the caller cannot just claim."""

    def __init__(self) -> None:
        self._index = Index()

    def add(self, place: int, rule: Rule) -> None:
        for program in rule.programs:
            self._index.add(program, place, rule)
            folder, name = os.path.split(program)
            # /bin is often a link to /usr/bin. Any other link might be the sandbox's work.
            if folder in SYSTEM_FOLDERS and (real := os.path.realpath(folder)) != folder:
                self._index.add(f"{real}/{name}", place, rule)

    def find(self, request: ExecRequest) -> list[Named]:
        """Matches of the name as called come first; then in the order of loading."""
        args = request.argv[1:]
        found: list[Named] = []
        for path in dict.fromkeys((request.path, request.program)):
            name = basename(path)
            matches: list[Match] = self._index.find(name, args) + self._index.find(path, args)
            if matches:
                found += [(place, rule, name) for place, rule in sorted(dict(matches).items())]
        return found
