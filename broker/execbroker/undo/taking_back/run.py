"""One undo, from the check of what was chosen to the journal that lets it be reversed."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from msgspec import Struct

from ...base.text import printable
from ...errors import BrokerError
from .. import records
from ..content import Beneath
from ..history.commands import History
from ..history.stack import key_of
from ..holders import Holders
from ..obstacle import CHANGED, RUNNING, SKIPPED, Kind, Reason, unkept
from ..records import Command, End, Header, Temporary, escape
from ..store.layout import store_dir
from ..store.writer import JournalWriter, largest_file
from .checks import Checks
from .choice import Choice, folders_of, revived
from .model import Model, differs, steps_of
from .plan import Obstacle, Plan
from .restore import PREFIX, HalfwayError, Restore
from .span import Span
from .together import Together

_TRIES = 3


class Options(Struct):
    megabytes: float
    is_protected: Callable[[str], bool]
    cannot_ask: Reason | None
    """Why no question can be asked, if so."""
    confirm: Callable[[Plan, list[str]], Reason | None]
    """It asks about all the protected paths at once, and returns why they must stay."""
    partial: bool
    dry_run: bool


class Report(Struct):
    actions: list[tuple[str, str]]
    left: dict[str, Reason]
    refused: bool = False
    """Whether nothing was done, because something is in the way."""
    held: bool = False
    """Whether the next undo comes back to what was left."""
    name: str = ""
    """The id of this undo."""
    can_move: bool = False
    """Whether a changed file is in the way that can be moved without harm to git or a database."""
    long_open: list[str] = []
    """The files in which an edit by the user cannot be told from the command's."""


@contextmanager
def only_undo() -> Iterator[None]:
    """Wait until no other undo is under way."""
    store_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(store_dir() / "lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Undoing:
    def __init__(self, history: History, choice: Choice, options: Options) -> None:
        self._history, self._choice, self._options = history, choice, options
        self._folders = folders_of(choice.journal)
        for folder in self._folders:
            if os.path.realpath(folder) != folder:
                raise BrokerError(f"{printable(folder)} now leads elsewhere, through a link")
        self._beneath = Beneath(self._folders)
        times = [step.time for step in (*choice.steps, *choice.others)]
        self._since = min(times, default=2**63)
        self._events = history.events(self._since)
        holders = Holders(self._beneath)
        self._checks = Checks(self._events, holders, largest_file(options.megabytes))
        self._span = Span(self._beneath, self._events)
        self._together = Together(self._span, holders)
        self._steps = self._together.widen(choice.steps, choice.others)

    def run(self) -> Report:
        """Raises `HalfwayError` if it fails after the first change."""
        options = self._options
        plan = self._plan()
        protected = [
            (path, steps_of(entry))
            for path, entry in plan.model.walk()
            if entry.now and differs(entry) and options.is_protected(path)
        ]
        why = options.cannot_ask
        if protected and not (why or options.dry_run or self._is_refused(plan)):
            why = options.confirm(plan, [path for path, _ in protected])
        if why:
            self._block(plan, [(path, steps, why) for path, steps in protected])
        for _ in range(_TRIES):
            if self._is_refused(plan):
                changed = (path for path, why in plan.left.items() if why == CHANGED)
                can_move = any(map(self._together.is_loose, changed))
                return Report([], plan.left, refused=True, can_move=can_move)
            header, actions = self._header(plan), plan.actions()
            is_idle = not (actions or header.selected or header.passed or header.finishes)
            report = Report(actions, plan.left, held=bool(self._held(plan)))
            long_open = self._span.long_open(plan.taken) & {path for _, path in actions}
            report.long_open = sorted(filter(self._together.is_loose, long_open))
            if options.dry_run or (is_idle and not (header.redoes and header.revived is None)):
                return report
            if not (failed := self._apply(plan, header)):
                report.name = header.finishes or header.session
                return report
            self._block(plan, failed)
        raise BrokerError("nothing was changed, as what would be overwritten cannot be kept")

    def _plan(self) -> Plan:
        choice, history = self._choice, self._history
        times = {step.time for step in self._steps}
        named = dict.fromkeys(history.being_written(self._since, times), RUNNING)
        named |= dict.fromkeys(choice.skipped, SKIPPED)
        model = Model(self._beneath)
        for undo in (choice.finishes, *choice.redoes):
            if undo is not None and not undo.is_finished:
                model.unseen.update(
                    line.path
                    for journal in undo.journals
                    for line in journal.lines
                    if isinstance(line, Temporary) and f"/{PREFIX}" in line.path
                )
        redo = bool(choice.redoes or (choice.finishes and choice.finishes.header.redoes))
        plan = Plan(
            model, self._events, self._steps, named, may_fill=lambda x: redo or x in choice.paths
        )
        self._block(plan, list(self._together.gather(plan, self._steps)))
        return plan

    def _block(self, plan: Plan, obstacles: list[Obstacle]) -> None:
        plan.block(obstacles)
        foreseen = [self._checks.store] if self._options.dry_run else []
        plan.settle(self._together.obstacles, self._checks.files, self._checks.room, *foreseen)

    def _is_refused(self, plan: Plan) -> bool:
        obstacles = any(why.kind is not Kind.NAMED for why in plan.left.values())
        return not self._options.partial and (obstacles or bool(self._choice.gaps))

    def _held(self, plan: Plan) -> set[int]:
        """The times of the steps that the next undo is to try again.

        A partial undo that can do nothing more lets go of them, unless they wait for a question.
        """
        kinds = {Kind.UNASKED, Kind.PASSING} if plan.actions() else {Kind.UNASKED}
        stuck = (pair for pairs in plan.stuck.values() for pair in pairs)
        return {step.time for step, why in stuck if why.kind in kinds}

    def _header(self, plan: Plan) -> Header:
        choice, held = self._choice, self._held(plan)
        done = plan.taken if plan.stuck else self._steps
        header = Header(
            records.VERSION,
            os.urandom(8).hex(),
            [*map(escape, self._folders)],
            undoes=choice.journal.family,
            selected=[step.time for step in done],
            request=choice.request,
            passed=[key_of(w) for w in choice.works if held.isdisjoint(x.time for x in w.steps)],
            redoes=[undo.name for undo in choice.redoes],
        )
        in_the_way = any(why.kind is not Kind.NAMED for why in plan.left.values())
        if choice.redoes and (in_the_way or len(self._steps) < len(choice.steps + choice.others)):
            header.revived = revived(self._history, choice.redoes, done)
        if (undo := choice.finishes) is not None:
            old, own = undo.header, {step.time for step in undo.steps}
            header.selected = [time for time in header.selected if time not in own]
            header.finishes, header.passed = undo.name, [] if held else old.passed
            header.redoes, header.revived = old.redoes, old.revived
        return header

    def _apply(self, plan: Plan, header: Header) -> list[Obstacle]:
        """Returns the files that could not be kept. If there are any, nothing has changed."""
        spared = [journal.path.stem for journal in self._history.since(self._since)]
        title = self._choice.title[:400]
        try:
            journal = JournalWriter(self._folders[0], header, self._options.megabytes, spared)
        except OSError as error:
            raise _unrecordable(error) from None
        with closing(journal):
            restore = Restore(plan, journal)
            try:
                if failed := restore.keep():
                    self._checks.account_for(restore.give_up())
                    return [
                        (path, steps_of(entry), unkept(failed[path]))
                        for path, entry, _ in plan.losses()
                        if path in failed
                    ]
                verb = "undo --redo" if header.request.startswith("undo --redo") else "undo"
                journal.write(Command(0, 0, f"execbroker {verb} ({title})"))
            except OSError as error:
                raise _unrecordable(error) from None
            for path in plan.model.unseen:
                with suppress(OSError), self._beneath.parent(path) as (folder, name):
                    os.unlink(name, dir_fd=folder)
            restore.run()
            try:
                journal.sync()
                journal.write(End())
            except OSError as error:
                raise HalfwayError(str(store_dir()), str(error.strerror)) from None
        return []


def _unrecordable(error: OSError) -> BrokerError:
    return BrokerError(
        f"nothing was changed, as the undo store cannot be written: {error.strerror}"
    )
