"""From a change that is about to be made to a record in the log and a step in the journal."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from ..base.paths import within_any
from ..base.text import printable
from ..base.threads import off_loop
from ..decision.recorder import Recorder
from ..decision.routing import Ruling
from ..filestops.change import Action, FileChange
from ..keeper.held import HeldCall
from ..keeper.places import Places
from ..sandbox.entries import Effect
from ..setup import Setup
from ..wire.protocol import CHANGE_NUMBERS
from . import records
from .content import Beneath, identify, is_index
from .naming import Naming, seq_of
from .origin import Origin
from .records import End, Header, Skipped, State, Step, escape
from .results import Results
from .store import JournalWriter

_SAVED, _SKIPPED = 1, 2  # These are from `enum zone` in csrc/keeper/files/files.h.
_EXCHANGE = 2  # This is a flag of renameat2.
_WRITE, _RENAME, _CHMOD = Action.WRITE, Action.RENAME, Action.CHMOD  # An enum is slow to look in.
_MAKERS = frozenset(Action) - {_RENAME, _CHMOD, Action.UNLINK, Action.RMDIR}


def _step(
    when: int, action: int, flags: int, path: str, before: State | None, to: str, old: State | None
) -> Step | None:
    """None if the call will do nothing."""
    # For a protected file, the broker may write a file in place of a link.
    if action == _WRITE and (before is None or stat.S_ISREG(before.mode)):
        return Step(when, "write", "modify" if before else "create", path, before)
    if action in _MAKERS:
        return Step(when, "put", "modify" if before else "create", path, before)
    if before is None or (old is not None and old.inode == before.inode):
        return None
    if action == _RENAME:
        return Step(
            when, "exchange" if flags & _EXCHANGE else "rename", "rename", path, before, to, old
        )
    if action == _CHMOD:
        return Step(when, "mode", "mode", path, before)
    return Step(when, "put", "delete", path, before)


def _lost(step: Step) -> tuple[str, State | None]:
    """What the step destroys, and where that is."""
    if step.operation == "rename":
        return step.to, step.replaced
    return step.path, step.before if step.operation in ("write", "put") else None


class Capture:
    """A failure here never stops a command. The log then says what cannot be undone."""

    def __init__(self, setup: Setup, session: str, places: Places, recorder: Recorder) -> None:
        self._recorder = recorder
        self._notify = setup.notify
        self._beneath = Beneath(setup.workspace.folders)
        self._hidden = tuple(
            path
            for path in places.profile.paths.paths(Effect.HIDE)
            if within_any(path, self._beneath.folders)
        )
        self._skip = [f"/{name.rstrip('/')}/" for name in setup.settings.undo.skip]
        self._boot = records.boot_time()
        self._latest = 0
        self._naming = Naming()
        self._results = Results(self._beneath, self._hidden, self.write, self._now)
        self._journal: JournalWriter | None = None
        header = Header(records.VERSION, session, list(map(escape, self._beneath.folders)))
        try:
            megabytes = setup.settings.undo.keep_megabytes
            self._journal = JournalWriter(setup.workspace.root, header, megabytes)
        except OSError as error:
            self._give_up(error)

    def _now(self) -> int:
        """The time names a line, so no two are the same."""
        now = self._boot + time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        self._latest = max(now, self._latest + 1)
        return self._latest

    def _give_up(self, error: OSError) -> None:
        if self._journal is not None:
            self._journal.close()
        self._journal = None
        self._notify(f"changes from here on cannot be undone: {printable(str(error.strerror))}")

    def write(self, *lines: records.Line) -> None:
        if self._journal is not None:
            try:
                self._journal.write(*lines)
            except OSError as error:
                self._give_up(error)

    def take(self, origin: Origin, call: HeldCall) -> None:
        """Deal with a CHANGE frame."""
        if call.fds:
            self._drop_spool(origin)
            origin.spool = call.fds[0]
        if not call.replied:
            call.defer(partial(self._take_held, origin, call), otherwise=0)
            return
        steps: list[Step] = []
        spooled: list[tuple[Step, int]] = []
        rows = zip(*[iter(call.numbers)] * CHANGE_NUMBERS, strict=True)
        for row, path, to in zip(rows, call.strings[::2], call.strings[1::2], strict=True):
            when, action, flags, again, zone = row[:5]
            if zone == _SKIPPED:
                self._count(origin, path)
                continue
            before = State(*row[5:10]) if row[5] else None
            replaced = State(*row[12:17]) if row[12] else None
            step = _step(self._boot + when, action, flags, path, before, to, replaced)
            if step is None:
                continue
            if self._journal is not None:
                self._results.expect(step, origin, again=bool(again))
            if again:
                continue
            if before or replaced:
                spooled.append((step, row[17 if to else 10]))
            steps.append(step)
        self._save_spooled(origin.spool, spooled)
        self._record(origin, call.ruling, steps)

    def _save_spooled(self, spool: int, steps: Sequence[tuple[Step, int]]) -> None:
        """Each step comes with the place in the spool of what it destroys, or -1."""
        plain: list[Step] = []
        files: list[tuple[State, bytes]] = []
        for step, at in steps:
            path, lost = _lost(step)
            if lost is None:
                continue
            content = os.pread(spool, lost.size, at) if at >= 0 and lost.size else b""
            if 0 < len(content) == lost.size and not (is_index(path) or self._is_hidden(path)):
                plain.append(step)
                files.append((lost, content))
            else:
                self._save(step, [content] if content else [])
        if files and not (self._journal and self._journal.save_all(files)):
            for step, (_, content) in zip(plain, files, strict=True):
                self._save(step, [content])

    def _is_hidden(self, path: str) -> bool:
        return bool(self._hidden) and within_any(path, self._hidden)

    async def _take_held(self, origin: Origin, call: HeldCall) -> None:
        _, action, flags, *_ = call.numbers
        steps = await off_loop(self._look, origin, action, flags, *call.strings)
        self._record_held(origin, call.ruling, steps)

    def hear(self, origin: Origin, change: FileChange) -> None:
        to = change.other if change.action is Action.RENAME else ""
        steps = self._look(origin, change.action, change.flags, change.path, to)
        self._record_held(origin, change.ruling, steps)

    def _record_held(self, origin: Origin, ruling: Ruling | None, steps: list[Step]) -> None:
        for step in steps:
            step.time = self._now()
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
        except OSError:  # The call has no more rights than the broker.
            return []
        if not to or len(saved) == 2:
            step = _step(0, action, flags, path, states.get(path), to, states.get(to))
            steps = [step] if saved and step else []
        else:  # To the saved folders, a rename from or to elsewhere is a creation or a removal.
            steps = []
            for each, state in states.items():
                inside = list(self._beneath.walk(each)) if state and state.is_folder else []
                kept = [pair for pair in inside[::-1] if self._is_saved(origin, pair[0])]
                steps += (Step(0, "put", "delete", *pair) for pair in kept)
                arrives = each == to or flags & _EXCHANGE
                change: records.Change = "modify" if arrives else "delete"
                steps.append(Step(0, "put", change if state else "create", each, state))
        for step in steps:
            where, lost = _lost(step)
            if lost is not None:
                self._save(step, self._beneath.read(where, lost))
        return steps

    def _save(self, step: Step, blocks: Iterable[bytes]) -> None:
        path, lost = _lost(step)
        assert lost is not None
        if self._is_hidden(path):
            step.unsaved = "hidden"
        elif lost.has_content and (journal := self._journal) is not None:
            step.unsaved = journal.save(path, lost, blocks)
            if step.unsaved and isinstance(blocks, list):
                identify(path, lost, blocks)
        elif not (lost.has_content or lost.is_folder or stat.S_ISFIFO(lost.mode)):
            step.unsaved = "special"

    def _count(self, origin: Origin, path: str) -> bool:
        """If `path` is in a skipped folder, count it and return True."""
        with suppress(OSError):
            start = len(self._beneath.root_of(path))
            ends = [at + len(n) for n in self._skip if (at := f"{path}/".find(n, start)) >= 0]
            if ends:
                folder = path[: min(ends) - 1]
                origin.skipped[folder] = origin.skipped.get(folder, 0) + 1
                return True
        return False

    def _record(self, origin: Origin, ruling: Ruling | None, steps: Sequence[Step]) -> None:
        if not steps:
            return
        origin.changes_between(steps[0].time, steps[-1].time)
        program, changes = seq_of(ruling), []
        for step in steps:
            path, to = step.path, step.to
            if self._is_hidden(path) or self._is_hidden(to):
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

    def writers(self, origin: Origin, when: int, inodes: Sequence[int], *, over: bool) -> None:
        """Deal with a WRITERS frame. `over` means that the job had no process left."""
        self._results.take(origin, self._boot + when, inodes, over=over)
        if over:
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
        self.writers(origin, self._now() - self._boot, (), over=True)
        self._drop_spool(origin)

    @staticmethod
    def _drop_spool(origin: Origin) -> None:
        if origin.spool >= 0:
            os.close(origin.spool)
        origin.spool = -1

    def close(self) -> None:
        self.write(End())
        if self._journal is not None:
            self._journal.close()
        self._journal = None
