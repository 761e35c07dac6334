"""What each command changed in the end, leaving out the files that it made and removed again."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from ..records import Change, Ended, Seen, Skipped, State, Step, Turn, same, same_content
from ..store.journal import Journal, merged

NO_TURNS = (
    "this session has no turns on record: they come from an agent's hook under `execbroker agent`,"
    " unless its hooks or plugins are off, or from `begin_turn`. --all covers the whole session"
)


class Outcome(Struct, eq=False):
    """What became of one path."""

    path: str
    step: Step
    """The last one that touched it."""
    before: State | None
    unsaved: str
    first: Step
    after: State | None = None
    known: bool = False
    """Whether `after` was recorded."""
    moved_from: str = ""
    original: State | None = None
    """What was at `moved_from`."""

    @property
    def change(self) -> Change | None:
        if self.moved_from:
            return "rename"
        if not self.known:
            gone = self.step.change == "delete" or (self.path == self.step.path and self.step.to)
            if gone:
                return "delete" if self.before else None
            return "mode" if self.step.change == "mode" else "modify" if self.before else "create"
        if same(self.before, self.after):
            return None
        if self.before is None or self.after is None:
            return "delete" if self.before else "create"
        return "mode" if same_content(self.before, self.after) else "modify"


class _Outcomes(dict[str, Outcome]):
    """Outcomes by path. Moving a folder costs only as much as the folder holds."""

    def __init__(self) -> None:
        self._children: dict[str, set[str]] = {}

    def put(self, path: str, outcome: Outcome) -> None:
        self[path] = outcome
        while (folder := path.rpartition("/")[0]) and path not in self._children.get(folder, ()):
            self._children.setdefault(folder, set()).add(path)
            path = folder

    def move(self, old: str, new: str) -> list[tuple[str, Outcome]]:
        """Move what is below a folder, and return it with its new paths."""
        moved, pending = [], list(self._children.pop(old, ()))
        while pending:
            path = pending.pop()
            pending += self._children.pop(path, ())
            if outcome := self.pop(path, None):
                moved.append((new + path[len(old) :], outcome))
        for path, outcome in moved:
            self.put(path, outcome)
        return moved


class Work(Struct, eq=False):
    """One command, or one undo."""

    journal: Journal
    seq: int
    text: str
    steps: list[Step] = []
    outcomes: _Outcomes = field(default_factory=_Outcomes)
    skipped: list[Skipped] = []
    command: int = 0
    """Its number in its journal."""
    started: int = 0
    """In a journal that does not say, this is the time of its first change."""
    ended: bool = True
    """Whether the command itself has ended, or its session has."""
    turn: int = 0
    unrecorded: str = ""
    """A key of `UNRECORDED`. Such a work may still have steps."""

    def changed(self) -> Iterator[Outcome]:
        """A rename is listed once, under its new name."""
        sources = {each.moved_from for each in self.outcomes.values()}
        for each in sorted(self.outcomes.values(), key=lambda each: each.step.time):
            if each.change and not (each.change == "delete" and each.path in sources):
                yield each

    @property
    def time(self) -> int:
        last = [step.time for step in self.steps[-1:]]
        return max([self.started, *last, *(each.time for each in self.skipped)])


def turns(journal: Journal) -> dict[int, Turn]:
    return {line.turn: line for line in journal.lines if isinstance(line, Turn)}


def _begun(journal: Journal) -> Iterator[Work]:
    live = journal.is_live
    ended = {line.command for line in journal.lines if isinstance(line, Ended)}
    for line in journal.commands:
        yield Work(
            journal,
            line.exec,
            line.text,
            command=line.command,
            started=line.time,
            ended=not live or line.command in ended,
            turn=line.turn,
            unrecorded=line.unrecorded,
        )


def works(family: Sequence[Journal]) -> list[Work]:
    """In the order of their last changes."""
    found = {(journal, work.command): work for journal in family for work in _begun(journal)}
    for journal in family:
        for line in journal.skipped:
            found[journal, line.command].skipped.append(line)
    awaited = _Outcomes()
    for journal, event in merged(family):
        if isinstance(event, Seen):
            _learn(awaited, event.path, event.state)
        elif work := found.get((journal, event.command)):
            _apply(work, event, awaited)
    for work in found.values():
        first = [step.time for step in work.steps[:1]] + [each.time for each in work.skipped]
        work.started = work.started or min(first, default=0)
    return sorted(found.values(), key=lambda work: work.time)


def net_result(journal: Journal, times: Container[int] | None = None) -> Work:
    """The steps with these times, or all steps, as if one command had made them."""
    work, awaited = Work(journal, 0, ""), _Outcomes()
    for _, event in merged([journal]):
        if isinstance(event, Seen):
            _learn(awaited, event.path, event.state)
        elif times is None or event.time in times:
            _apply(work, event, awaited)
        else:
            _learn(awaited, event.path, event.before)
            _learn(awaited, event.to, event.replaced)
    return work


def _learn(awaited: _Outcomes, path: str, state: State | None) -> None:
    if outcome := awaited.pop(path, None):
        outcome.after, outcome.known = state, True


def _touch(work: Work, step: Step, path: str, before: State | None, awaited: _Outcomes) -> Outcome:
    _learn(awaited, path, before)
    if (outcome := work.outcomes.get(path)) is None:
        work.outcomes.put(path, outcome := Outcome(path, step, before, step.unsaved, step))
    unread = outcome.before and not outcome.before.digest and not outcome.moved_from
    if unread and outcome.before and before and before.stamp[1:] == outcome.before.stamp[1:]:
        # A change of mode reads no content, so the step after it is the first to have that.
        outcome.before = replace(before, mode=outcome.before.mode)
        outcome.unsaved = step.unsaved
    if outcome.original and before and before.stamp == outcome.original.stamp and before.digest:
        outcome.original = before  # Nor does a rename.
    if step.change != "mode" or outcome.before is not None:
        outcome.step = step
    outcome.known = False
    awaited.put(path, outcome)
    return outcome


def _apply(work: Work, step: Step, awaited: _Outcomes) -> None:
    work.steps.append(step)
    first = _touch(work, step, step.path, step.before, awaited)
    if step.to:
        second = _touch(work, step, step.to, step.replaced, awaited)
        came_from = first.moved_from or (step.path if first.before else "")
        second.original = first.original if first.moved_from else first.before
        second.moved_from, first.moved_from = came_from if came_from != step.to else "", ""
        if step.before is not None and step.before.is_folder:
            awaited.move(step.path, step.to)
            for path, outcome in work.outcomes.move(step.path, step.to):
                outcome.path = path
    elif step.operation == "put":
        first.moved_from = ""
