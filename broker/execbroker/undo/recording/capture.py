"""From a change that is about to be made to a record in the log and a step in the journal."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial

from ...base.paths import within_any
from ...base.text import printable
from ...base.threads import off_loop
from ...decision.recorder import Recorder
from ...decision.routing import Ruling
from ...filestops.change import Action, FileChange
from ...filestops.putback import Former
from ...keeper.held import HeldCall
from ...keeper.places import Places
from ...setup import Setup
from ...wire.protocol import CHANGE_NUMBERS, Kind
from .. import records
from ..content import Beneath, identify, is_index
from ..records import End, Header, Skipped, State, Step, Unchanged, escape
from ..store.room import FLOOR, disk_space
from ..store.spool import (
    EXCHANGE,
    LARGEST,
    SKIPPED,
    Row,
    Spool,
    is_special,
    lost_by,
    offset_of,
    step_for,
    step_of,
)
from ..store.trials import Trial
from ..store.writer import SMALL, JournalWriter
from .expendable import Expendable
from .former import FormerStates
from .hidden import Hidden
from .launchers import Launchers
from .naming import Naming, seq_of
from .origin import Origin
from .results import Results

_USED_UP = 10  # A held change has the count of spools here, and no place in one.
_KEEPING = os.O_TRUNC | os.O_APPEND  # Without these flags, an open often changes nothing.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Capture:
    """A failure here never stops a command. The log then says what cannot be undone."""

    def __init__(self, setup: Setup, session: str, places: Places, recorder: Recorder) -> None:
        self._recorder = recorder
        self._notify = setup.notify
        self._beneath = Beneath(places.workspace.folders)
        self._places = places
        self._skip = [f"/{name.rstrip('/')}/" for name in setup.settings.undo.skip]
        self._expendable = Expendable(self._beneath)
        self._spools: dict[Origin, Spool] = {}
        self._keepers: dict[Origin, HeldCall] = {}
        """A call of each job that has a spool, through which its keeper can be reached."""
        self._boot = records.boot_time()
        self._latest = 0
        self._naming = Naming()
        self.formers = FormerStates(self._boot)
        self.launchers = Launchers(setup.workspace.root)
        self._journal: JournalWriter | None = None
        header = Header(records.VERSION, session, list(map(escape, self._beneath.folders)))
        try:
            megabytes = setup.settings.undo.keep_megabytes
            self._journal = JournalWriter(setup.workspace.root, header, megabytes)
        except OSError as error:
            self._give_up(error)

    @cached_property
    def _hidden(self) -> Hidden:
        """Working out the profile is slow, and a session that records no change needs none."""
        return Hidden(self._places.profile.paths, self._beneath.folders)

    @cached_property
    def _results(self) -> Results:
        return Results(self._beneath, self._hidden.paths, self.write, self._now)

    def add_folder(self, folder: str) -> None:
        """The session's profile has it by now."""
        if folder not in self._beneath.folders:
            self._beneath.folders += (folder,)
            self.write(records.Opened(escape(folder)))
        news = self._hidden.add(self._places.profile.paths, folder)
        for keeper in self._keepers.values() if news else ():
            keeper.send(Kind.WATCH, (), news, ())

    def _now(self) -> int:
        """The time names a line, so no two are the same."""
        now = self._boot + time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        self._latest = max(now, self._latest + 1)
        return self._latest

    def _give_up(self, error: OSError) -> None:
        self._close_journal()
        self._notify(f"changes from here on cannot be undone: {printable(str(error.strerror))}")

    def write(self, *lines: records.Line) -> None:
        if self._journal is not None:
            try:
                self._journal.write(*lines)
            except OSError as error:
                self._give_up(error)

    def former(self, execs: Container[int], since: int) -> dict[str, Former] | None:
        return self.formers.read(self._journal.path, execs, since) if self._journal else None

    def take(self, origin: Origin, call: HeldCall) -> None:
        """Deal with a CHANGE frame."""
        if not call.replied:
            self._follow_hidden(call)
            self._renew_spool(origin, call)
            call.defer(partial(self._take_held, origin, call), otherwise=0)
            return
        rows = zip(*[iter(call.numbers)] * CHANGE_NUMBERS, strict=True)
        changes = zip(rows, call.strings[::2], call.strings[1::2], strict=True)
        self._take_spooled(origin, call.ruling, changes)
        if spool := self._spools.get(origin):
            spool.taken = call.numbers[-CHANGE_NUMBERS]

    def _follow_hidden(self, call: HeldCall) -> None:
        hidden = self._hidden  # The thread that looks must not be the one to work this out.
        (_, action, flags, *_), (path, to) = call.numbers, call.strings[:2]
        if action == Action.RENAME:
            news = hidden.follow(path, to) + (hidden.follow(to, path) if flags & EXCHANGE else [])
            for keeper in self._keepers.values() if news else ():
                keeper.send(Kind.WATCH, (), news, ())

    def _renew_spool(self, origin: Origin, call: HeldCall) -> None:
        """A keeper without a spool holds each call, and says how many spools it has used up.

        Frames come in order, so all that is in the spool has been dealt with by now.
        """
        spool = self._spools.get(origin)
        if self._journal is None or call.numbers[_USED_UP] != (spool.given if spool else 0):
            return
        with suppress(OSError):
            if disk_space()[0] < FLOOR + LARGEST:
                return
            if spool is None:
                path = self._journal.parts.new("spool").path
                spool = self._spools[origin] = Spool(path, self._boot)
            hidden = [] if spool.given else self._hidden.watched()
            origin.changes_between(now := self._now(), now)
            numbers, fd = spool.renew(origin.command)
            # What is recovered from the spool needs a command to belong to.
            self.write(*self._naming.introduce(origin, call.ruling))
            if origin in self._spools:
                call.send(Kind.SPOOL, numbers, hidden, [fd])
                self._keepers[origin] = call

    def _take_spooled(self, origin: Origin, ruling: Ruling | None, changes: Iterable[Row]) -> None:
        steps: list[Step] = []
        spooled: list[tuple[Step, Sequence[int]]] = []
        for row, path, to in changes:
            again, zone = row[3:5]
            self._note_launcher(origin, ruling, row[1], path, to)
            if zone == SKIPPED:
                self.formers.note(ruling, self._count(origin, path))
                continue
            if (step := step_of(self._boot, row, path, to)) is None:
                continue
            if self._journal is not None:
                self._results.expect(step, origin, again=bool(again))
            if again:
                continue
            self._note_arrival(step)
            if step.before or step.replaced:
                spooled.append((step, row))
            steps.append(step)
        self._save_spooled(origin, spooled)
        self._record(origin, ruling, steps)

    def _note_launcher(
        self, origin: Origin, ruling: Ruling | None, action: int, path: str, to: str
    ) -> None:
        if found := self.launchers.note(ruling, action, path, to):
            names = self._naming.introduce(origin, ruling)
            self.write(*names, records.Launcher(escape(found), seq_of(ruling), origin.command))

    def _save_spooled(self, origin: Origin, steps: Sequence[tuple[Step, Sequence[int]]]) -> None:
        journal, spool = self._journal, self._spools.get(origin)
        plain: dict[bool, list[tuple[Step, State, bytes]]] = {False: [], True: []}
        for step, row in steps:
            path, lost = lost_by(step)
            if lost is None or not self._is_to_be_saved(step, path, lost) or journal is None:
                continue
            content = spool.content(offset_of(row, step.to), lost.size) if spool else b""
            ignored = self._expendable.has_folder_of(path)
            may_stay = step.operation == "write" and not row[2] & _KEEPING
            if 0 < len(content) == lost.size and not (may_stay or is_index(path)):
                plain[ignored].append((step, lost, content))
                continue
            trial = Trial(origin, self._beneath, path, lost) if may_stay and content else None
            self._save(journal, step, content, ignored, trial)
        for ignored, group in plain.items():
            files = [(lost, content) for _, lost, content in group]
            if journal and files and not journal.save_all(files, ignored=ignored):
                for step, _, content in group:
                    self._save(journal, step, content, ignored, None)

    @staticmethod
    def _save(
        journal: JournalWriter, step: Step, content: bytes, ignored: bool, trial: Trial | None
    ) -> None:
        path, lost = lost_by(step)
        assert lost is not None
        blocks = [content] if content else []
        step.unsaved = journal.save(path, lost, blocks, ignored=ignored, trial=trial)
        if step.unsaved:
            identify(path, lost, blocks)

    def _is_to_be_saved(self, step: Step, path: str, lost: State) -> bool:
        """Whether there is content to save. If something cannot be saved, the step says why."""
        if path in self._hidden or self._has_hidden_name(lost):
            step.unsaved = "hidden"
        elif lost.has_content:
            return True
        elif is_special(lost):
            step.unsaved = "special"
        return False

    def _note_arrival(self, step: Step) -> None:
        """A name that a hidden file has left is an ordinary one again, once a new file has it."""
        if step.operation == "write" and step.before is None:
            self._hidden.release(step.path)
        elif step.operation == "rename" and step.replaced is None and step.path not in self._hidden:
            self._hidden.release(step.to)

    def _has_hidden_name(self, state: State) -> bool:
        """Whether it is a hard link to a hidden file. The keeper holds each call that may be."""
        if state.links < 2 or not stat.S_ISREG(state.mode):
            return False
        for path in self._hidden.paths:
            with suppress(OSError):
                if (top := self._beneath.state(path)) is not None:
                    found = self._beneath.walk(path) if top.is_folder else [(path, top)]
                    if any(each.inode == state.inode for _, each in found):
                        return True
        return False

    async def _take_held(self, origin: Origin, call: HeldCall) -> None:
        _, action, flags, *_ = call.numbers
        self._note_launcher(origin, call.ruling, action, *call.strings)
        self._note_skipped(call.ruling, call.strings)
        try:
            steps = await off_loop(self._look, origin, action, flags, *call.strings)
        except OSError as error:
            self._miss(origin, call.ruling, call.strings[0], error)
        else:
            self._record_held(origin, call.ruling, steps)

    def hear(self, origin: Origin, change: FileChange) -> None:
        to = change.other if change.action is Action.RENAME else ""
        self._note_launcher(origin, change.ruling, change.action, change.path, to)
        self._note_skipped(change.ruling, (change.path, to))
        try:
            steps = self._look(origin, change.action, change.flags, change.path, to)
        except OSError as error:
            self._miss(origin, change.ruling, change.path, error)
        else:
            self._record_held(origin, change.ruling, steps)

    def _miss(self, origin: Origin, ruling: Ruling | None, path: str, error: OSError) -> None:
        """A change goes on unseen. The journal ends here, so that no undo takes it for whole."""
        fields = {"exec": seq_of(ruling) or None, "path": path, "change": "modify"}
        self._recorder.files([{**fields, "unsaved": "unreadable"}])
        self.write(*self._naming.introduce(origin, ruling), End(cut=True))
        if self._journal is not None:
            self._give_up(error)

    def _record_held(self, origin: Origin, ruling: Ruling | None, steps: list[Step]) -> None:
        for step in steps:
            step.time = self._now()
            self._note_arrival(step)
            if self._journal is not None:
                self._results.expect(step, origin)
        self._record(origin, ruling, steps)

    def _is_saved(self, origin: Origin, path: str) -> bool:
        return within_any(path, self._beneath.folders) and not self._count(origin, path)

    def _look(self, origin: Origin, action: int, flags: int, path: str, to: str) -> list[Step]:
        """The steps of a call that has yet to run, with their content saved from the workspace."""
        saved = [each for each in (path, to) if each and self._is_saved(origin, each)]
        try:
            states = {each: self._beneath.state(each) for each in saved}
        except OSError as error:  # The call has no more rights than the broker.
            if error.errno not in _SHORTAGES:
                return []
            raise
        if is_simple := not to or len(saved) == 2:
            step = step_for(0, action, flags, path, states.get(path), to, states.get(to))
            steps = [step] if saved and step else []
        else:  # To the saved folders, a rename from or to elsewhere is a creation or a removal.
            steps = []
            for each, state in states.items():
                inside = list(self._beneath.walk(each)) if state and state.is_folder else []
                kept = [pair for pair in inside[::-1] if self._is_saved(origin, pair[0])]
                steps += (Step(0, "put", "delete", *pair) for pair in kept)
                arrives = each == to or flags & EXCHANGE
                change: records.Change = "modify" if arrives else "delete"
                steps.append(Step(0, "put", change if state else "create", each, state))
        for step in steps:
            self._keep(origin, step, flags, is_simple)
        return steps

    def _keep(self, origin: Origin, step: Step, flags: int, is_simple: bool) -> None:
        """Unless the step `is_simple`, what it loses may live on outside the workspace."""
        (path, lost), journal = lost_by(step), self._journal
        if lost is None:
            return
        has_content = self._is_to_be_saved(step, path, lost)
        if journal is None or step.unsaved or not (has_content or lost.is_folder):
            return
        is_large, is_write = lost.size > SMALL, step.operation == "write"
        ignored = self._expendable.has(path) if is_large else self._expendable.has_folder_of(path)
        leaves = is_simple and not is_write
        job = origin if leaves or (is_write and (is_large or not flags & _KEEPING)) else None
        why = journal.keep(self._beneath, path, lost, leaves=leaves, ignored=ignored, job=job)
        step.unsaved = why if has_content else ""

    def _note_skipped(self, ruling: Ruling | None, paths: Iterable[str]) -> None:
        for folder in filter(None, map(self._skipped_folder, filter(None, paths))):
            self.formers.note(ruling, folder)

    def _count(self, origin: Origin, path: str) -> str:
        """If `path` is in a skipped folder, count it and return that folder."""
        if folder := self._skipped_folder(path):
            origin.skipped[folder] = origin.skipped.get(folder, 0) + 1
        return folder

    def _skipped_folder(self, path: str) -> str:
        with suppress(OSError):
            start = len(self._beneath.root_of(path))
            ends = [at + len(n) for n in self._skip if (at := f"{path}/".find(n, start)) >= 0]
            if ends:
                return path[: min(ends) - 1]
        return ""

    def _record(self, origin: Origin, ruling: Ruling | None, steps: Sequence[Step]) -> None:
        if not steps:
            return
        origin.changes_between(steps[0].time, steps[-1].time)
        self.formers.note(ruling)
        program, changes = seq_of(ruling), []
        for step in steps:
            path, to = step.path, step.to
            if path in self._hidden or to in self._hidden:
                step.unsaved = "hidden"
            fields = {"exec": program or None, "path": path, "change": step.change}
            if to:
                fields["to"], step.to = to, escape(to)
            if unsaved := step.unsaved if self._journal else "full":
                fields["unsaved"] = unsaved
            step.path, step.exec, step.command = escape(path), program, origin.command
            changes.append(fields)
        for step, seq in zip(steps, self._recorder.files(changes), strict=True):
            step.seq = seq
        self.write(*self._naming.introduce(origin, ruling), *steps)
        if spool := self._spools.get(origin):
            spool.belongs_to(origin.command)

    def writers(self, origin: Origin, when: int, inodes: Sequence[int], *, over: bool) -> None:
        """Deal with a WRITERS frame. `over` means that the job had no process left."""
        if "_results" in vars(self):  # Until the first change, there is nothing to look at.
            self._results.take(origin, self._boot + when, inodes, over=over)
        if self._journal and (dropped := self._journal.trials.review(origin, over=over)):
            self.write(*map(Unchanged, dropped))
        if over:
            if spool := self._spools.get(origin):
                spool.is_drained = True
            self._record_skipped(origin)

    def _record_skipped(self, origin: Origin) -> None:
        skipped, origin.skipped = origin.skipped, {}
        for folder, count in skipped.items():
            ruling = origin.tree.root or origin.tree.leader
            self.write(*self._naming.introduce(origin, ruling))
            seq = seq_of(ruling) or None
            fields = {"exec": seq, "path": folder, "change": "modify", "unsaved": "skipped"}
            (seq,) = self._recorder.files([{**fields, "count": count}])
            self.write(Skipped(self._now(), escape(folder), count, seq, origin.command))

    def job_ended(self, origin: Origin) -> None:
        self._keepers.pop(origin, None)
        if spool := self._spools.get(origin):
            self._take_spooled(origin, None, spool.untaken(self._beneath.folders))
            spool.remove()
            self._spools.pop(origin, None)
        self.writers(origin, self._now() - self._boot, (), over=True)

    def close(self) -> None:
        for origin in list(self._spools):
            self.job_ended(origin)
        self.write(End())
        self._close_journal()

    def _close_journal(self) -> None:
        while self._spools:
            self._spools.popitem()[1].remove()
        if self._journal is not None:
            self._journal.close()
        self._journal = None
