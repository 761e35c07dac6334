"""The commands on record in a workspace, and which of them an undo can still take back."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress

from ..records import Background, Ended, Seen, Step
from ..store.journal import Event, Journal, merged
from .stack import Stack, key_of
from .summary import Outcome, Work, works

_LAG = 2 * 10**9  # A file's time can be this far behind the clock.
_SETTLING = 10**9  # A keeper reports the results of a job's changes within this time.


class History:
    def __init__(self, every: Sequence[Journal]) -> None:
        self._written: dict[Journal, int] = {}
        for journal in every:
            with suppress(FileNotFoundError):  # It has just made room for another.
                self._written[journal] = journal.path.stat().st_mtime_ns + _LAG
        self.every = every = list(self._written)
        self.stack = Stack(every)
        self._works: dict[Journal, list[Work]] = {}
        self.sessions = [journal for journal in every if not journal.header.undoes]

    def works(self, journal: Journal) -> list[Work]:
        """In the order in which they started."""
        if journal not in self._works:
            self._works[journal] = sorted(works([journal]), key=lambda work: work.started)
        return self._works[journal]

    def since(self, when: int) -> list[Journal]:
        """The journals that can have a line from that time on."""
        return [journal for journal in self.every if self._written[journal] >= when]

    def events(self, when: int) -> list[Event]:
        return [pair for pair in merged(self.since(when)) if pair[1].time >= when]

    def last(self, wanted: Callable[[Work], bool], session: str = "") -> Work | None:
        """Of the wanted commands, the one that started last. Older journals are not read."""
        best: Work | None = None
        for journal in sorted(self.sessions, key=self._written.__getitem__, reverse=True):
            if best is not None and self._written[journal] < best.started:
                break
            if session in ("", journal.session):
                found = next(filter(wanted, reversed(self.works(journal))), None)
                if found and (best is None or found.started > best.started):
                    best = found
        return best

    def in_force(self, work: Work) -> Iterator[Outcome]:
        """Its changes that are not taken back."""
        return (each for each in work.changed() if each.step.time not in self.stack.taken)

    def is_due(self, work: Work) -> bool:
        """Whether an undo that goes back command by command must stop at this one."""
        if not work.ended or key_of(work) in self.stack.passed:
            return False
        only_skipped = bool(work.skipped) and not any(work.changed())
        return bool(work.unrecorded) or only_skipped or any(self.in_force(work))

    def running(self) -> list[Work]:
        live = (journal for journal in self.sessions if journal.is_live)
        return [work for journal in live for work in self.works(journal) if not work.ended]

    def is_settling(self) -> bool:
        """Whether a live session has yet to record the result of a command that has just ended."""
        now = time.time_ns()
        for journal in (each for each in self.sessions if each.is_live):
            busy = {work.command for work in self._busy(journal)}
            if any(x.command not in busy and now - x.time < _SETTLING for x in _awaited(journal)):
                return True
        return False

    def _busy(self, journal: Journal) -> list[Work]:
        """The commands that have not ended, or that have a background job."""
        jobs = Counter[int]()
        for line in journal.lines:
            if isinstance(line, Background):
                jobs[line.command] += 1 if line.alive else -1
        return [work for work in self.works(journal) if not work.ended or jobs[work.command]]

    def being_written(self, since: int, chosen: Container[int]) -> set[str]:
        """The paths that a running command or a background job has open, or has changed since.

        A running command's finished steps do not count if their times are `chosen`.
        """
        found: set[str] = set()
        for journal in (each for each in self.sessions if each.is_live):
            ends = {x.command: x.time for x in journal.lines if isinstance(x, Ended)}
            busy = self._busy(journal)
            numbers = {work.command for work in busy}
            found.update(x.to or x.path for x in _awaited(journal) if x.command in numbers)
            for work in busy:
                start = max(since, ends.get(work.command, 0))
                for each in self.in_force(work):
                    if each.step.time >= start and (work.ended or each.step.time not in chosen):
                        found.add(each.path)
        return found


def _awaited(journal: Journal) -> list[Step]:
    """The steps that leave a file whose state is not on record."""
    last: dict[str, Step] = {}
    for event in sorted(journal.events, key=lambda event: event.time):
        last.pop(event.path, None)
        if not isinstance(event, Seen) and event.change != "delete":
            last[event.to or event.path] = event
    return list(last.values())
