"""Which session, and which of its steps, the user means."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from ..base.paths import within, within_any
from ..base.text import quote
from ..errors import BrokerError
from .journal import Event, Journal, journals, merged
from .records import Skipped, Step, unescape
from .summary import Work, works


class Choice(Struct):
    family: list[Journal]
    """The session's journal, and those of its undos."""
    steps: list[Step]
    skipped: list[Skipped]
    title: str

    def events(self) -> list[Event]:
        """All that happened from the first of the steps on."""
        since = min(step.time for step in self.steps)
        return [pair for pair in merged(self.family) if pair[1].time >= since]


def folders_of(journal: Journal) -> list[str]:
    return list(map(unescape, journal.header.folders))


def family_of(journal: Journal, every: Sequence[Journal]) -> list[Journal]:
    return [each for each in every if each.family == journal.family]


def of_session(prefix: str) -> list[Journal]:
    """The journals of the session whose id starts so, in any workspace."""
    found = [journal for journal in journals(None) if journal.session.startswith(prefix)]
    if len(found) > 1:
        raise BrokerError(f"{len(found)} sessions have an id that starts with {quote(prefix)}")
    if not found or not (folders := folders_of(found[0])):
        raise BrokerError(
            f"the undo store has nothing for the session {quote(prefix)}: it changed no file,"
            " or its record has made room for newer ones"
        )
    every = journals(folders[0])
    return family_of(found[0], every)


def _matters(work: Work, paths: Sequence[str]) -> bool:
    touched = [path for each in work.changed() for path in (each.path, each.moved_from) if path]
    touched += (each.path for each in work.skipped)
    return any(not paths or within_any(path, paths) for path in touched)


def last_work(every: Sequence[Journal], paths: Sequence[str] = ()) -> Work | None:
    """The last command or undo that left a change, to `paths` if there are any."""
    best: Work | None = None
    for journal in sorted(every, key=lambda each: each.path.stat().st_mtime_ns, reverse=True):
        if best is not None and journal.path.stat().st_mtime_ns + 10**9 < best.time:
            break
        for work in works([journal]):
            if (best is None or work.time > best.time) and _matters(work, paths):
                best = work
    return best


def interrupted(every: Sequence[Journal], latest: Work | None) -> Choice | None:
    """The rest of the last undo, if that was killed and `latest` is no newer."""
    after = every[every.index(latest.journal) :] if latest else every
    last = next((journal for journal in reversed(after) if journal.header.undoes), None)
    if last is None or last.end is not None:
        return None
    if latest and latest.journal is not last and latest.time > last.path.stat().st_mtime_ns:
        return None
    family, times = family_of(last, every), set(last.header.selected)
    steps = [
        event
        for journal, event in merged(family)
        if isinstance(event, Step) and (journal is last or event.time in times)
    ]
    return Choice(family, steps, [], "the rest of an undo that was interrupted") if steps else None


def of_work(work: Work, every: Sequence[Journal], paths: Sequence[str]) -> Choice:
    skipped = [each for each in work.skipped if not paths or within_any(each.path, paths)]
    return Choice(family_of(work.journal, every), _narrow(work.steps, paths), skipped, work.text)


def since(family: list[Journal], seq: int, paths: Sequence[str]) -> Choice:
    """The record `seq` and all after it, which includes the undos that were made since."""
    events = [(journal, event) for journal, event in merged(family) if isinstance(event, Step)]
    own = [step for journal, step in events if not journal.header.undoes and step.seq >= seq]
    skipped = [each for journal in family for each in journal.skipped if each.seq >= seq]
    start = min((step.time for step in own), default=None)
    chosen = set(map(id, own))
    steps = [
        step
        for journal, step in events
        if id(step) in chosen or (journal.header.undoes and start and step.time > start)
    ]
    skipped = [each for each in skipped if not paths or within_any(each.path, paths)]
    title = f"record {seq} of session {family[0].family}, and all after it"
    return Choice(family, _narrow(steps, paths), skipped, title)


def _narrow(steps: list[Step], paths: Sequence[str]) -> list[Step]:
    """The steps that concern `paths`, the names that those came from, and their lost folders."""
    if not paths:
        return steps
    wanted, found = list(paths), []
    for step in reversed(steps):
        names = [step.path, step.to] if step.to else [step.path]
        lost_folder = step.change == "delete" and step.before and step.before.is_folder
        if any(within_any(name, wanted) for name in names):
            found.append(step)
            wanted += (name for name in names if not within_any(name, wanted))
        elif lost_folder and any(within(path, step.path) for path in wanted):
            found.append(step)
    return found[::-1]
