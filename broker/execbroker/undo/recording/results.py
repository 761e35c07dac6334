"""Recording the state in which a job leaves each file, so that a later edit is recognised."""

from __future__ import annotations

import os
import stat
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from msgspec import Struct

from ...base.paths import within_any
from ..content import ABSENT, Beneath, identify, is_index, read_at
from ..records import UNKNOWN_SIZE, Seen, State, Step, Void, escape
from ..sharing import Sharing
from .origin import Origin

_LARGEST_HASHED = 1 << 20  # A larger file is known by its size and time.
_TICK = 10_000_000  # The kernel's longest tick, in nanoseconds.
_LAG = 2 * _TICK  # A file's times trail the clock by a tick, and by more on a busy machine.
_PATIENCE = 2_000_000_000  # After this long, a call that shows no effect is taken to have had none.
_MANY = 100  # The results of more files than this can wait while the broker is busy,
_OVERDUE = 1_000_000_000  # but only for this long.
_MEMORY = 30_000_000_000  # No frame is expected to take this long to arrive.


class _Awaited(Struct):
    origin: Origin | None
    """None once that job has ended, while another still writes to the file."""
    time: int
    before: State | None
    written: bool = False
    """Whether it was opened for writing."""
    seen: int = 0
    inode: int = 0


class _Report(Struct):
    """What a WRITERS frame says."""

    origin: Origin
    when: int
    time_of_day: int
    over: bool
    busy: set[int]
    """The inodes that any job has open for writing."""
    latest: dict[int, _Awaited]
    """For each file with several names, the last call that is awaited under any of them."""

    def is_early(self, entry: _Awaited, state: State | None, file: os.stat_result | None) -> bool:
        """Whether it may have been opened since the keeper looked, or the call may yet be made."""
        if file and self.time_of_day - _LAG < file.st_ctime_ns < time.time_ns() + _TICK:
            return True
        alike = (state and state.stamp) == (entry.before and entry.before.stamp)
        # An open that empties or creates a file shows that before its descriptor exists.
        opening = entry.written and file is not None and not file.st_size
        if self.when < entry.time + (_PATIENCE if alike or opening else 0):
            return True
        latest = self.latest.get(file.st_ino, entry) if file else entry
        return latest.time > entry.time and self.is_early(latest, state, file)

    def is_overtaken(self, entry: _Awaited, file: os.stat_result) -> bool:
        """Whether someone else has written to the file since its job ended.

        A file server's clock can be ahead, so a time in the future shows nothing.
        """
        times = file.st_mtime_ns, file.st_ctime_ns
        is_later = self.time_of_day < min(times) and max(times) <= time.time_ns()
        return self.over and entry.origin is self.origin and is_later


class Results:
    def __init__(
        self,
        beneath: Beneath,
        hidden: Sequence[str],
        write: Callable[..., None],
        now: Callable[[], int],
    ) -> None:
        self._beneath, self._hidden, self._write, self._now = beneath, hidden, write, now
        self._awaited: dict[str, _Awaited] = {}
        self._below: dict[str, set[str]] | None = None
        """The paths in each folder that are awaited or lead to one, once a folder is renamed."""
        self._recent: OrderedDict[str, _Awaited] = OrderedDict()
        self._names: dict[int, set[str]] = {}
        """The paths in `_recent` of each file that has several names."""
        self._last_look = 0
        self._sharing = Sharing(beneath, now)
        self._open: dict[Origin, Sequence[int]] = {}
        self._written: set[int] = set()
        """The inodes behind `_Awaited.written`, as far as they are known."""
        self._shared: set[int] = set()
        """Those of them that had other names already."""
        self._nameless: dict[int, Origin] = {}
        """Those of the shared that have since lost the name by which they were opened."""

    def expect(self, step: Step, origin: Origin, *, again: bool = False) -> None:
        """Note that the step's paths are about to change. This also sets `step.open`."""
        if step.operation == "write":
            self._sharing.note(step)
        if step.time < self._last_look or again:
            self._withdraw(step, again)
        awaited, before = self._awaited, step.before
        if before is None and step.path not in awaited:  # This is the usual new file.
            self._await(step.path, _Awaited(origin, step.time, None, step.operation == "write"))
            return
        first, second = awaited.get(step.path), awaited.get(step.to)
        for entry, state in ((first, before), (second, step.replaced)):
            if entry is not None and state is not None and entry.written:
                self._written.add(state.inode)
        operation = step.operation
        lost = before if operation == "put" else step.replaced if operation == "rename" else None
        if lost is not None and lost.links > 1 and lost.inode in self._written:
            step.open = not lost.is_folder
            if lost.inode in self._shared:
                self._nameless[lost.inode] = origin
        written = step.operation == "write"
        if written and before is not None:
            self._written.add(before.inode)
            if before.links > 1:
                self._shared.add(before.inode)
        if step.to:
            self._move(step.path, step.to, before)
            if step.operation == "exchange":
                self._move(step.to, step.path, step.replaced)
            was_written = bool(first and first.written)
            self._await(step.to, _Awaited(origin, step.time, step.replaced, was_written))
            written = bool(second and second.written)
        elif step.operation == "mode":
            written = bool(first and first.written)
        self._await(step.path, _Awaited(origin, step.time, before, written))

    def _await(self, path: str, entry: _Awaited) -> None:
        self._awaited[path] = entry
        while self._below is not None and path:
            folder = path.rpartition("/")[0]
            if path in (known := self._below.setdefault(folder, set())):
                break
            known.add(path)
            path = folder

    def _move(self, source: str, target: str, state: State | None) -> None:
        """The old names stay too, since the rename may fail."""
        if state is None or not state.is_folder:
            return
        if self._below is None:
            self._below = {}
            for path, entry in self._awaited.items():
                self._await(path, entry)
        pending, inside = [source], list[str]()
        while pending:
            found = self._below.get(pending.pop(), ())
            pending += found
            inside += found
        for path, old in [(path, self._awaited.get(path)) for path in inside]:
            if old is not None:
                moved = _Awaited(old.origin, old.time, old.before, old.written)
                self._await(target + path[len(source) :], moved)

    def _withdraw(self, step: Step, again: bool) -> None:
        """A frame takes time to arrive, so a state that was taken meanwhile may show its change."""
        paths = [step.path, step.to]
        if step.before is not None and step.operation in ("write", "mode"):
            paths += self._names.get(step.before.inode, ())
        if step.to and step.before is not None and step.before.is_folder:
            for path, entry in reversed(self._recent.items()):
                if entry.seen < step.time:
                    break
                if within_any(path, (step.path, step.to)):
                    paths.append(path)
        for path in paths:
            found = self._recent.get(path)
            if (
                found
                and ((again and path == step.path) or found.seen > step.time)
                and path not in self._awaited
            ):
                self._await(path, self._forget(path))
                self._write(Void(found.seen))

    def _forget(self, path: str) -> _Awaited:
        entry = self._recent.pop(path)
        if names := self._names.get(entry.inode):
            names.discard(path)
            if not names:
                del self._names[entry.inode]
        return entry

    def take(self, origin: Origin, when: int, inodes: Sequence[int], *, over: bool) -> None:
        """At the time `when`, the job had these open, or was over."""
        self._open[origin] = inodes
        if over:
            del self._open[origin]
        elif self._is_behind(when):
            return  # The keeper reports again, and much may have been removed by then.
        self._below = None
        busy = {inode for each in self._open.values() for inode in each}
        self._find_other_names(origin, busy)
        by_folder: dict[str, list[str]] = {}
        latest: dict[int, _Awaited] = {}
        for path, entry in self._awaited.items():
            if (before := entry.before) and before.links > 1:
                other = latest.get(before.inode, entry)
                latest[before.inode] = entry if entry.time >= other.time else other
            if entry.origin is None or entry.origin is origin:
                folder = path if path in self._beneath.folders else path.rpartition("/")[0]
                by_folder.setdefault(folder, []).append(path)
        # Files carry the time of day, which can have been set since the session began.
        report = _Report(origin, when, when - self._now() + time.time_ns(), over, busy, latest)
        for folder, paths in by_folder.items():
            with suppress(OSError):  # With no result on record, undo leaves a file alone.
                self._take_in(folder, paths, report)
            for path in paths if over else ():
                if path in self._awaited:
                    self._awaited[path].origin = None
        while self._recent and next(iter(self._recent.values())).seen < self._last_look - _MEMORY:
            self._forget(next(iter(self._recent)))
        if not self._awaited and not self._nameless:
            self._written.clear()
            self._shared.clear()

    def _is_behind(self, when: int) -> bool:
        """Whether the job was quiet only because it waited for the broker to catch up."""
        now, oldest = self._now(), next(iter(self._awaited.values()), None)
        is_overdue = oldest is None or now - oldest.time > _OVERDUE
        return len(self._awaited) > _MANY and now - when > _TICK and not is_overdue

    def _find_other_names(self, origin: Origin, busy: set[int]) -> None:
        inodes = [n for n, owner in self._nameless.items() if owner is origin and n not in busy]
        for folder in self._beneath.folders if inodes else ():
            for path, state in self._beneath.walk(folder):
                if state.inode in inodes and path not in self._awaited:
                    self._await(path, _Awaited(origin, 0, None))
        for inode in inodes:
            del self._nameless[inode]

    def _take_in(self, folder: str, paths: list[str], report: _Report) -> None:
        with ExitStack() as stack:
            seen: list[Seen] = []
            stack.callback(lambda: self._write(*seen))
            try:
                fd = self._beneath.open_folder(folder)
                stack.callback(os.close, fd)
            except OSError as error:
                if error.errno not in ABSENT:
                    raise
                fd = -1
            for path in paths:
                entry, name = self._awaited[path], path[len(folder) + 1 :] or "."
                try:
                    status = os.lstat(name, dir_fd=fd) if fd >= 0 else None
                except FileNotFoundError:
                    status = None
                state = status and State.of(status)
                if state is not None and state.inode in report.busy:
                    continue
                file = status if status and stat.S_ISREG(status.st_mode) else None
                if not report.over and report.is_early(entry, state, file):
                    continue
                shared = self._sharing.was_shared(path)
                if file and (shared or report.is_overtaken(entry, file)):
                    state = State(file.st_mode, size=UNKNOWN_SIZE)
                elif state is not None and self._is_hashed(path, state):
                    with suppress(OSError):
                        identify(path, state, read_at(fd, name, state))
                seen.append(self._settle(path, entry, state))

    def _is_hashed(self, path: str, state: State) -> bool:
        small = state.size <= _LARGEST_HASHED or is_index(path)
        return state.has_content and small and not within_any(path, self._hidden)

    def _settle(self, path: str, entry: _Awaited, state: State | None) -> Seen:
        del self._awaited[path]
        entry.seen = self._last_look = self._now()
        entry.inode = state.inode if state else 0
        self._written.discard(entry.inode)
        if path in self._recent:
            self._forget(path)
        if state is not None and state.links > 1 and not state.is_folder:
            self._names.setdefault(state.inode, set()).add(path)
        self._recent[path] = entry
        return Seen(entry.seen, escape(path), state)
