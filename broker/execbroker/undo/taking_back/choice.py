"""Which steps the user means."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ...base.paths import ancestors, within_any
from ...base.text import printable, quote
from ...errors import BrokerError
from ..history.commands import History
from ..history.stack import Undo
from ..history.summary import NO_TURNS, Work, turns
from ..records import UNRECORDED, Step, unescape
from ..store.journal import Journal, journals


class NothingToChooseError(Exception):
    """The text says why."""


class Request(Struct):
    """`session` is a whole id: that of a session, or with `redo` also that of an undo."""

    paths: Sequence[str] = ()
    to: int = 0
    turn: bool = False
    all: bool = False
    redo: bool = False
    session: str = ""

    def __str__(self) -> str:
        flags = {"--redo": self.redo, "--turn": self.turn, "--all": self.all}
        words = ["undo", *(flag for flag, given in flags.items() if given)]
        words += ["--to", str(self.to)] if self.to else []
        words += ["--session", self.session] if self.session else []
        return printable(shlex.join([*words, *self.paths]))


class Choice(Struct):
    journal: Journal
    """It gives the session and the workspace's folders."""
    title: str
    request: str
    steps: list[Step]
    others: list[Step] = []
    """The steps that were left out because they concern other paths."""
    works: list[Work] = []
    """The commands that are chosen whole."""
    skipped: list[str] = []
    gaps: list[str] = []
    """Each says what is missing from the record."""
    redoes: list[Undo] = []
    finishes: Undo | None = None
    paths: Sequence[str] = ()
    """Those that the user named."""


def folders_of(journal: Journal) -> list[str]:
    return [*map(unescape, journal.header.folders), *journal.opened]


def family_of(journal: Journal, every: Sequence[Journal]) -> list[Journal]:
    return [each for each in every if each.family == journal.family]


def of_session(prefix: str, here: str | None) -> list[Journal]:
    """The journals of the session whose id starts so, in any workspace.

    If that has been renamed, it must be `here`.
    """
    found = [journal for journal in journals(None) if journal.session.startswith(prefix)]
    if len(found) > 1:
        raise BrokerError(f"{len(found)} sessions have an id that starts with {quote(prefix)}")
    if not found or not (folders := folders_of(found[0])):
        raise BrokerError(
            f"the undo store has nothing for the session {quote(prefix)}: it changed no file,"
            " or its record has made room for newer ones"
        )
    for root in filter(None, (here, folders[0])):
        every = journals(root)
        if any(journal.path == found[0].path for journal in every):
            return family_of(found[0], every)
    raise BrokerError(
        f"{quote(folders[0])} is now another folder than the one that this session changed:"
        " name that one with --workspace"
    )


def choose(history: History, request: Request) -> Choice:
    if (undo := _interrupted(history, request)) is not None:
        was = undo.header.request
        if was != str(request) and (
            was.startswith("undo --redo") != request.redo or request.session == undo.name
        ):
            return _reversal(history, [undo], request)
        return _rest(history, undo)
    if request.redo:
        return _reversal(history, _to_redo(history, request), request)
    if request.to:
        return _since(history, request)
    if request.turn or request.all:
        return _turn_or_session(history, request)
    return _last_command(history, request)


def _interrupted(history: History, request: Request) -> Undo | None:
    """The undo that must be finished or reversed before any other."""
    for undo in history.stack.in_force:
        was = undo.header.request
        if undo.is_finished or not (was or undo.journals[-1] is history.every[-1]):
            continue
        bare = request == Request(redo=request.redo)
        if (was == str(request) and not bare) or (request.redo and request.session == undo.name):
            return undo
        later = history.last(history.is_due)
        began = int(undo.journals[-1].path.name.partition("-")[0])
        if later and later.started > began and not request.redo:
            continue
        if bare or not was:
            return undo
        raise NothingToChooseError(
            f"`execbroker {was}` was interrupted. Run it again to finish it, before any other undo"
        )
    return None


def _selected(history: History, undo: Undo) -> list[Step]:
    times = set(undo.header.selected)
    events = history.events(min(times)) if times else []
    return [event for _, event in events if isinstance(event, Step) and event.time in times]


def _rest(history: History, undo: Undo) -> Choice:
    """Its own steps are rewound in the model too, so only the remainder differs from the disk."""
    title, steps = "the rest of an undo that was interrupted", _selected(history, undo)
    request = undo.header.request or "undo"
    return Choice(undo.journals[0], title, request, steps + undo.steps, finishes=undo)


def _to_redo(history: History, request: Request) -> list[Undo]:
    stack, named = history.stack, request.session
    undos = [x for x in stack.in_force if any(each.session == named for each in x.journals)]
    undos = undos or [undo for undo in stack.redoable() if named in ("", undo.header.undoes)]
    if request.paths:
        undos = [x for x in undos if _narrow(_not_taken(history, x.steps), request.paths)]
    if undos and (request.to or request.turn or request.all):
        session = undos[0].header.undoes
        undos = [undo for undo in undos if undo.header.undoes == session]
        own = [w for j in history.sessions if j.session == session for w in history.works(j)]
        if request.to:
            steps = (step for work in own for step in work.steps if step.seq >= request.to)
            times = {step.time for step in steps}
            undos = [undo for undo in undos if times.intersection(undo.header.selected)]
        elif request.turn:
            turn_of = {step.time: work.turn for work in own for step in work.steps}
            turn = min((turn_of.get(t, 0) for t in undos[0].header.selected), default=0)
            if not turn:
                raise NothingToChooseError("what was taken back last belongs to no turn")
            undos = [undo for undo in undos if turn in map(turn_of.get, undo.header.selected)]
    else:
        del undos[1:]
    if not undos:
        raise NothingToChooseError("there is no such undo to reverse")
    return undos


def _reversal(history: History, undos: list[Undo], request: Request) -> Choice:
    steps = _not_taken(history, [step for undo in reversed(undos) for step in undo.steps])
    text = undos[-1].journals[0].commands[0].text
    title = text.partition(" (")[2].removesuffix(")")
    if more := len(undos) - 1:
        title += f", and {more} more"
    choice = Choice(undos[0].journals[0], title, str(request), steps, redoes=undos)
    return _narrowed(choice, request.paths)


def revived(history: History, undos: Iterable[Undo], redone: Sequence[Step]) -> list[int]:
    """The times of the steps that are in force again, once a part of these undos is reversed."""
    paths = [path for step in redone for path in (step.path, step.to) if path]
    found = (_narrow(_selected(history, undo), paths) for undo in undos if paths)
    return [step.time for steps in found for step in steps]


def _last_command(history: History, request: Request) -> Choice:
    def touches(work: Work) -> bool:
        paths = [path for x in history.in_force(work) for path in (x.path, x.moved_from) if path]
        paths += (each.path for each in work.skipped if not any(work.changed()))
        return work.ended and any(within_any(path, request.paths) for path in paths)

    work = history.last(touches if request.paths else history.is_due, request.session)
    if work is None:
        raise _nothing_left(history, request)
    if any(history.in_force(work)):
        return _of_works(history, [work], work.text, request)
    if request.paths:
        raise NothingToChooseError("undo.skip names that folder, so its changes were only counted")
    # All the commands since the last one that can be taken back are passed together.
    good = history.last(lambda w: history.is_due(w) and any(history.in_force(w)), request.session)
    start = good.started if good else 0
    sessions = set(history.since(start)).intersection(history.sessions)
    found = [
        each
        for journal in sessions
        for each in history.works(journal)
        if request.session in ("", journal.session) and each.started > start
        if history.is_due(each)
    ]
    why = UNRECORDED.get(work.unrecorded, "it wrote only in folders that undo.skip names")
    gap = f"the last command was not recorded, because {why}: {printable(work.text)}"
    title = work.text + (f", and {len(found) - 1} more" if found[1:] else "")
    skipped = [each.path for each in work.skipped]
    return Choice(work.journal, title, str(request), [], works=found, skipped=skipped, gaps=[gap])


def _nothing_left(history: History, request: Request) -> Exception:
    what = "those paths" if request.paths else "this workspace"
    if running := history.running():
        text = printable(running[-1].text)
        return NothingToChooseError(
            f"nothing is left to take back but a command that still runs: {text}."
            " Wait for its end, or take back a part of it with --to"
        )
    if history.stack.in_force and history.last(lambda work: bool(work.steps or work.unrecorded)):
        return NothingToChooseError(f"no change to {what} is left to take back")
    return BrokerError(f"no change to {what} is on record")


def _turn_or_session(history: History, request: Request) -> Choice:
    last = history.last(history.is_due, request.session)
    if last is None and request.all:  # A partial undo may have gone past something.
        last = history.last(lambda w: w.ended and any(history.in_force(w)), request.session)
    if last is None:
        raise _nothing_left(history, request)
    journal = last.journal
    found = [work for work in history.works(journal) if work.ended]
    if request.all:
        return _of_works(history, found, f"all of session {journal.session}", request)
    turn = max(work.turn for work in found if history.is_due(work))
    if not turns(journal):
        raise NothingToChooseError(NO_TURNS)
    if not turn:
        raise NothingToChooseError(
            f"session {journal.session} has no turn left to take back. `execbroker undo` takes"
            " back its last command, and `execbroker undo --all` all of it"
        )
    label = line.label if (line := turns(journal).get(turn)) else ""
    title = f"turn {turn}" + (f" ({label})" if label else "")
    return _of_works(history, [work for work in found if work.turn == turn], title, request)


def _since(history: History, request: Request) -> Choice:
    """With no session named, the number is one that `changes` shows."""
    latest = history.last(lambda w: bool(w.unrecorded or w.skipped or any(w.changed())))
    session = request.session or (latest.journal.session if latest else "")
    journal = next((each for each in history.sessions if each.session == session), None)
    if journal is None:
        raise BrokerError("no change to this workspace is on record")
    seq, every = request.to, history.works(journal)
    title = f"record {seq} of session {session}, and all after it"
    found = [w for w in every if _last_seq(w) >= seq]
    if not found:
        raise BrokerError(f"no such change is on record from {title}")
    choice = _of_works(history, found, title, request, seq)
    if not choice.steps and not any(map(history.is_due, choice.works)):
        raise NothingToChooseError(f"nothing is left to take back from {title}")
    return choice


def _last_seq(work: Work) -> int:
    return max([work.seq, *(x.seq for x in work.steps), *(x.seq for x in work.skipped)])


def _of_works(
    history: History, found: list[Work], title: str, request: Request, seq: int = 0
) -> Choice:
    journal = found[0].journal
    steps = _not_taken(history, (x for work in found for x in work.steps if x.seq >= seq))
    steps.sort(key=lambda step: step.time)
    choice = Choice(journal, title, str(request), steps)
    choice.works = [w for w in found if w.ended and all(x.seq >= seq for x in w.steps)]
    choice.skipped = [x.path for work in found for x in work.skipped if x.seq >= seq]
    for work in filter(history.is_due, found):
        if work.unrecorded:
            why = UNRECORDED.get(work.unrecorded, "of an unknown reason")
            choice.gaps.append(f"{printable(work.text)} was not recorded, because {why}")
        if journal.end and journal.end.cut and work is history.works(journal)[-1]:
            choice.gaps.append("recording stopped for lack of room or descriptors")
    return _narrowed(choice, request.paths)


def _not_taken(history: History, steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if step.time not in history.stack.taken]


def _narrowed(choice: Choice, paths: Sequence[str]) -> Choice:
    if paths:
        every, choice.steps = choice.steps, _narrow(choice.steps, paths)
        times = {step.time for step in choice.steps}
        choice.others = [step for step in every if step.time not in times]
        choice.skipped = [path for path in choice.skipped if within_any(path, paths)]
        choice.works, choice.gaps, choice.paths = [], [], paths
    return choice


def _narrow(steps: list[Step], paths: Sequence[str]) -> list[Step]:
    """The steps that concern `paths`, the names that those came from, and their lost folders."""
    wanted, found = set(paths), []
    above = {folder for path in paths for folder in ancestors(path)}
    for step in reversed(steps):
        names = [step.path, step.to] if step.to else [step.path]
        lost_folder = step.change == "delete" and step.before and step.before.is_folder
        if any(name in wanted or not wanted.isdisjoint(ancestors(name)) for name in names):
            found.append(step)
            wanted.update(names)
            above.update(folder for name in names for folder in ancestors(name))
        elif lost_folder and step.path in above:
            found.append(step)
    return found[::-1]
