"""Things that are taken back together or not at all.

These are a git folder with the files that it tracks, and a database with its side files.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ...base.paths import ancestors
from ...base.text import quote
from ..holders import Holders
from ..obstacle import CHANGED, RUNNING, SHARED, Kind, Reason
from ..records import Step
from ..sharing import SIDE_FILES, SQLITE
from .plan import Obstacle, Plan
from .repositories import Repositories
from .span import Span

_ONLY_READ = Reason("the database itself has not changed", Kind.NAMED, follows=True)
_ORDER = (Kind.UNASKED, Kind.LASTING, Kind.PASSING, Kind.NAMED)


def _paths(steps: Iterable[Step]) -> set[str]:
    return {path for step in steps for path in (step.path, step.to) if path}


class Together:
    def __init__(self, span: Span, holders: Holders) -> None:
        self._span, self._holders = span, holders
        self._repositories = Repositories(span)
        self._groups: dict[str, list[Step]] = {}
        """The steps of each, by the path of the git folder or of the database."""
        self._units: set[str] = set()

    def _database(self, path: str) -> str:
        """The database that the file is or belongs to, or ""."""
        span = self._span
        if path.endswith(SIDE_FILES) and span.exists(base := path.rpartition("-")[0]):
            return base
        has_sides = any(span.exists(path + side) for side in SIDE_FILES)
        return path if has_sides or span.start_of(path).startswith(SQLITE) else ""

    def is_loose(self, path: str) -> bool:
        """Whether it is neither in a git folder nor a part of a database."""
        return not (self._repositories.unit_of(path) or self._database(path))

    def widen(self, steps: list[Step], others: Sequence[Step]) -> list[Step]:
        """`steps`, and those of `others` that their git folders and databases cannot go without."""
        if not others:
            return steps
        databases = set(map(self._database, _paths(steps))) - {""}
        units = set(map(self._repositories.unit_of, _paths(steps))) - {""}
        return steps + [
            step
            for step in others
            if (databases and not databases.isdisjoint(map(self._database, _paths([step]))))
            or (units and self._repositories.units(step, units))
        ]

    def gather(self, plan: Plan, steps: Sequence[Step]) -> Iterator[Obstacle]:
        """Form the groups, from a plan that leaves nothing out yet.

        A git folder or a database in which nothing is to change binds nothing.
        """
        changing = {path for path, _ in plan.changes()} | plan.stuck.keys()
        self._units = set(map(self._repositories.unit_of, changing)) - {""}
        database_of = {path: self._database(path) for path in changing}
        databases = {base for path, base in database_of.items() if base and path != f"{base}-shm"}
        members = {base + side: base for base in databases for side in ("", *SIDE_FILES)}
        yield from self._in_moved_folders(plan)
        self._groups = {name: [] for name in self._units | databases}
        for step in steps:
            names = {members[path] for path in (step.path, step.to) if path in members}
            for name in names | (
                self._repositories.units(step, self._units) if self._units else set()
            ):
                self._groups[name].append(step)
            if not names and step.path.endswith("-shm") and database_of.get(step.path):
                yield "", [step], _ONLY_READ

    def _in_moved_folders(self, plan: Plan) -> Iterator[Obstacle]:
        """SQLite finds the side files by name, so an open database cannot bear a new path."""
        moved = {node for node in plan.moved() if node.state.is_folder}
        for path in filter(self._database, self._holders.paths if moved else ()):
            who = self._holders.of(path, readers=True)
            for folder in ancestors(path) if who else ():
                with suppress(OSError):
                    entry = plan.model.find(folder, on_disk=True)
                    if entry and entry.disk in moved:
                        yield self._database(path), entry.steps, _held_by(who)

    def obstacles(self, plan: Plan) -> Iterator[Obstacle]:
        taken, left = {step.time for step in plan.taken}, plan.left
        for name, steps in self._groups.items():
            paths, found = _paths(steps), list[Obstacle]()
            if name not in self._units:
                found += self._in_database(plan, name)
            if not any(step.time in taken for step in steps):
                yield from found
                continue
            reasons = [left[path] for path in paths if path in left]
            reasons += (why for _, _, why in found)
            if name in self._units and not any(map(_binds, reasons)):
                found += self._repositories.obstacles(plan, name)
                reasons += (why for _, _, why in found)
            yield from found
            if kinds := [why.kind for why in reasons if _binds(why)]:
                kind = min(kinds, key=_ORDER.index)
                root = self._span.beneath.folders[0]
                text = f"it goes together with the rest of {quote(os.path.relpath(name, root))}"
                moving = [step for step in steps if step.time in taken]
                # To leave a part is no obstacle, but to be unable to take back the rest is.
                yield "", moving, Reason(text, Kind.PASSING if kind is Kind.NAMED else kind, True)

    def _in_database(self, plan: Plan, base: str) -> Iterator[Obstacle]:
        members = [base + side for side in ("", *SIDE_FILES)]
        for path in members:
            if who := self._holders.of(path, readers=True):
                why = _held_by(who)
                if base in self._span.shared:  # To stop the process would not help.
                    why = Reason(f"{why.text}, and may have written to it while the command ran")
                yield base, (), why
                return
        written = _paths(self._groups[base])
        for path in members:
            if path in self._span.shared:
                yield base, (), SHARED
            elif path not in (*written, f"{base}-shm") and self._span.is_foreign(plan, path):
                yield path, (), CHANGED


def _held_by(who: str) -> Reason:
    return Reason(f"{who} has this database open", Kind.PASSING)


def _binds(reason: Reason) -> bool:
    return reason.kind is not Kind.NAMED or reason == RUNNING
