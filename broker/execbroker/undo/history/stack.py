"""The stack of undos: what is taken back at present, and what a redo would bring back."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from ..records import Header, Step
from ..store.journal import Journal
from .summary import Work


def key_of(work: Work) -> str:
    return f"{work.journal.session}:{work.command}"


class Undo(Struct, eq=False):
    """One undo or redo. It has a further journal for each time that it was interrupted."""

    journals: list[Journal]

    @property
    def name(self) -> str:
        return self.journals[0].session

    @property
    def header(self) -> Header:
        return self.journals[-1].header

    @property
    def steps(self) -> list[Step]:
        """Its own operations."""
        return [x for journal in self.journals for x in journal.events if isinstance(x, Step)]

    @property
    def is_finished(self) -> bool:
        end = self.journals[-1].end
        return end is not None and not end.cut


def _undos(every: Sequence[Journal]) -> list[Undo]:
    found: dict[str, Undo] = {}
    for journal in every:
        # An undo writes its command once all is ready. Until then it has changed nothing.
        if journal.header.undoes and journal.commands:
            name = journal.header.finishes or journal.session
            found[name] = undo = found.pop(name, Undo([]))
            undo.journals.append(journal)
    return list(found.values())


class Stack:
    """`every` has the journals of a workspace, oldest first.

    An undo is in force unless a later one that is in force has reversed it. A journal with no
    `request` is from a release in which an undo reversed another by selecting its steps.
    """

    def __init__(self, every: Sequence[Journal]) -> None:
        self.taken: set[int] = set()
        """The times of the steps that are taken back."""
        self.passed: set[str] = set()
        self.in_force: list[Undo] = []
        """The newest is first."""
        self._old_steps: set[int] = set()
        cancelled, revived, old_selected = set[str](), set[int](), set[int]()
        for undo in reversed(_undos(every)):
            header = undo.header
            if not header.request:
                times = {step.time for step in undo.steps}
                self._old_steps |= times
                if times & old_selected:
                    continue
            if undo.name in cancelled:
                continue
            self.in_force.append(undo)
            self.taken |= set(header.selected) - revived
            if not header.request:
                old_selected.update(header.selected)
            if revived.isdisjoint(header.selected):
                self.passed.update(header.passed)
            if header.revived is None:
                cancelled.update(header.redoes)
            else:
                revived.update(header.revived)

    def redoable(self) -> list[Undo]:
        """The undos in force that took back commands, and not other undos. The newest is first."""
        return [
            undo
            for undo in self.in_force
            if not undo.header.redoes
            and (undo.header.request or not self._old_steps.issuperset(undo.header.selected))
        ]

    def is_taken_back(self, work: Work) -> bool:
        """Whether the work changed something, and all of that is taken back at present."""
        times = [outcome.step.time for outcome in work.changed()]
        return bool(times) and self.taken.issuperset(times)
