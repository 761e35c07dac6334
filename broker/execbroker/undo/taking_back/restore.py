"""Carrying out a plan.

All that will be overwritten is saved and flushed first. Each operation is then one system call,
and is in the journal before it is made. So wherever this is killed, the journal leads back to the
state before it, and another undo can finish the work.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from msgspec.structs import replace

from ...base.linux import rename_without_replacing
from ..holders import is_open
from ..records import PERMISSIONS, UNSAVED, Change, Seen, State, Step, Temporary, escape
from ..sharing import SIDE_FILES
from ..store.recreate import make_folder, recreate
from ..store.writer import SMALL, JournalWriter
from .model import Entry, Node, is_dirty, is_rewritten, mode_differs
from .plan import Plan

PREFIX = ".execbroker-undo-"
_OBJECT = re.compile(r"/objects/(?:[0-9a-f]{2}(?:/[0-9a-f]+)?|pack/pack-[^/]+)$")
_OWNERS = stat.S_IRWXU


class HalfwayError(Exception):
    """The arguments are the path at which the undo stopped, and the reason."""


class Restore:
    def __init__(self, plan: Plan, journal: JournalWriter) -> None:
        self._plan, self._journal = plan, journal
        self._model, self._beneath = plan.model, plan.model.beneath
        self._kept: dict[Entry, State] = {}
        self._at: dict[Node, str] = {}
        """Where each node is that has been set aside or put in place."""
        self._aside: set[Node] = set()
        self._opened: set[Node] = set()
        self._latest = 0
        self._ctimes: dict[str, int] = {}
        """Of each file with one name that is to be lost, as it was once it had been kept."""

    def keep(self) -> dict[str, str]:
        """Save what is to be overwritten. Returns each path that could not be, with the reason."""
        failed, losses = {}, self._plan.losses()
        for path, _, node in losses:
            if self._ctime(path) != node.changed:
                failed[path] = "it has just changed"
        for path, entry, node in losses if not failed else ():
            assert node.disk is not None
            state = self._kept[entry] = replace(node.disk)
            if state.has_content and (why := self._journal.keep(self._beneath, path, state)):
                failed[path] = UNSAVED[why]
            elif node.disk.links == 1:
                self._ctimes[path] = self._ctime(path)
            # A link changes the ctime, which a later undo must not take for an edit.
            if state.size > SMALL:
                self._latest = time.time_ns()
                self._journal.write(Seen(self._latest, escape(path), replace(state, extents=None)))
        self._journal.sync()
        return failed

    def give_up(self) -> list[os.stat_result]:
        """Close the journal, which drops its links. Returns the files that only it has touched."""
        steady = [path for path, ctime in self._ctimes.items() if ctime == self._ctime(path)]
        self._journal.close()
        return [status for path in steady if (status := self._beneath.status(path))]

    def _ctime(self, path: str) -> int:
        return status.st_ctime_ns if (status := self._beneath.status(path)) else 0

    def run(self) -> None:
        """Take out what is in the wrong place, deepest first, and then put the rest in.

        It stops at the first failure, since what comes after may depend on what failed.
        """
        on_disk, wanted = list(self._model.walk(on_disk=True)), list(self._model.walk())
        moved = self._plan.moved()
        for path, entry in on_disk:
            with _at(path):
                self._open_up(path, entry, moved)
        # Git's objects come first and go last, so that no ref ever leads to a missing one.
        first = _objects(wanted, lambda x: not x.disk and bool(x.now and not x.now.disk))
        last = _objects(on_disk, lambda x: not x.now and x.disk not in moved)
        self._put_all_in(pair for pair in wanted if pair[1] in first)
        self._take_all_out((pair for pair in reversed(on_disk) if pair[1] not in last), moved)
        self._put_all_in(pair for pair in wanted if pair[1] not in first)
        self._take_all_out((pair for pair in reversed(on_disk) if pair[1] in last), moved)
        for path, entry in reversed(wanted):
            if (node := entry.now) and (node in self._opened or mode_differs(node)):
                with _at(path):
                    self._set_mode(path, node.state.mode)

    def _take_all_out(self, entries: Iterable[tuple[str, Entry]], moved: set[Node]) -> None:
        for path, entry in entries:
            with _at(path):
                self._take_out(path, entry, moved)

    def _put_all_in(self, entries: Iterable[tuple[str, Entry]]) -> None:
        for path, entry in entries:
            if entry.now is not None and is_dirty(entry):
                with _at(path):
                    self._put_in(path, entry, entry.now)

    def _require_untouched(self, path: str, entry: Entry) -> None:
        """This is the last look at a file, just before it loses its name."""
        assert entry.disk is not None
        if self._ctimes.get(entry.disk.origin) not in (None, self._ctime(path)):
            raise OSError(errno.ESTALE, "it changed during the undo")
        self._require_closed(path)

    def _require_closed(self, path: str) -> None:
        if is_open(self._beneath, path):
            raise OSError(errno.EBUSY, "a process has just opened it for writing")

    def _note(self, step: Step, *after: State | None) -> None:
        """Record an operation that is about to be made, with the state of each path after it."""
        step.time = max(time.time_ns(), self._latest + 1)
        step.path, step.to = escape(step.path), escape(step.to)
        results = [
            Seen(step.time + 1 + n, path, state and replace(state, extents=None))
            for n, (path, state) in enumerate(zip((step.path, step.to), after, strict=False))
        ]
        self._latest = results[-1].time
        self._journal.write(step, *results)

    def _note_put(self, path: str, before: State | None, after: State | None) -> None:
        change: Change = "create" if before is None else "modify" if after else "delete"
        self._note(Step(0, "put", change, path, before), after)

    def _current(self, path: str, like: State | None = None) -> State:
        """What is at `path` now. It has the digests of `like`, which must be the same file."""
        if (state := self._beneath.state(path)) is None:
            raise OSError(errno.ENOENT, "it is no longer there")
        if like is None or like.is_folder:
            return state
        if state.stamp[1:] != like.stamp[1:]:
            raise OSError(errno.ESTALE, "it changed during the undo")
        return replace(like, links=state.links, mode=state.mode)

    def _set_mode(self, path: str, mode: int) -> None:
        before = self._current(path)
        bits = mode & (PERMISSIONS | (stat.S_ISGID if before.is_folder else 0))
        if stat.S_IMODE(before.mode) == bits or stat.S_IFMT(before.mode) != stat.S_IFMT(mode):
            return
        with self._beneath.parent(path) as (folder, name):
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        try:
            if State.of(os.fstat(fd)).stamp != before.stamp:
                raise OSError(errno.ESTALE, "it changed during the undo")
            after = replace(before, mode=stat.S_IFMT(mode) | bits)
            self._note(Step(0, "mode", "mode", path, before), after)
            os.chmod(f"/proc/self/fd/{fd}", bits)
        finally:
            os.close(fd)

    def _open_up(self, path: str, entry: Entry, moved: set[Node]) -> None:
        """Let the owner write to a read-only folder, until the end."""
        node = entry.disk
        if not node or not node.disk or not node.disk.is_folder or not ~node.disk.mode & _OWNERS:
            return
        is_root = path in self._model.roots  # What moves is set aside there.
        if node in moved or (is_root and moved) or any(map(is_dirty, node.entries.values())):
            self._set_mode(path, node.disk.mode | _OWNERS)
            self._opened.add(node)

    def _take_out(self, path: str, entry: Entry, moved: set[Node]) -> None:
        if (node := entry.disk) is None:
            return
        aside = f"{self._beneath.root_of(path)}/{PREFIX}{os.urandom(6).hex()}"
        if node in moved and node not in self._at and entry not in self._kept:
            if is_dirty(entry):
                self._rename(path, aside, self._current(path, node.disk), None)
            elif node not in self._leaving:  # It keeps all its old names, and gains another.
                self._link(path, aside, self._current(path, node.disk), None)
            else:
                return
            self._at[node] = aside
            self._aside.add(node)
        elif is_dirty(entry) and not _is_replaced(path, entry):
            state = self._current(path, None if node.state.is_folder else self._kept[entry])
            if not state.is_folder:
                self._require_untouched(path, entry)
            with self._beneath.parent(path) as (folder, name):
                self._note_put(path, state, None)
                (os.rmdir if state.is_folder else os.unlink)(name, dir_fd=folder)

    @cached_property
    def _leaving(self) -> set[Node | None]:
        return {entry.disk for _, entry in self._model.walk(on_disk=True) if is_dirty(entry)}

    def _put_in(self, path: str, entry: Entry, node: Node) -> None:
        old = self._kept.get(entry) if _is_replaced(path, entry) else None
        if old is not None:
            old = self._current(path, old)
            self._require_untouched(path, entry)
        if node in self._aside:
            self._rename(self._at[node], path, self._current(self._at[node], node.disk), old)
            self._aside.remove(node)
        elif node in self._at:
            state = self._current(self._at[node])
            digests = {"digest": node.state.digest, "entries": node.state.entries}
            self._link(self._at[node], path, replace(state, **digests), old)
        elif node.disk and not is_rewritten(node):
            raise OSError(errno.EIO, f"{node.origin} could not be moved here")
        elif node.state.is_folder:
            with self._beneath.parent(path) as (folder, name):
                self._note_put(path, None, State(stat.S_IFDIR | _OWNERS))
                make_folder(folder, name, node.state)
            self._opened.add(node)
        else:
            with self._temporary(path) as (folder, name):
                assert node.source is not None
                keep_time = old is None or not node.state.digest  # It is then known by its time.
                recreate(folder, name, node.source, node.state, keep_time=keep_time)
                state = State.of(os.lstat(name, dir_fd=folder))
                state.digest, state.entries = node.state.digest, node.state.entries
                self._replace(folder, name, path, state, old)
        self._at[node] = path

    def _rename(self, source: str, target: str, state: State, old: State | None) -> None:
        with self._beneath.parent(source) as (folder, name):
            self._note(Step(0, "rename", "rename", source, state, target, old), None, state)
            self._move(folder, name, target, old)

    def _link(self, source: str, target: str, state: State, old: State | None) -> None:
        with self._beneath.parent(source) as (at, first), self._temporary(target) as (folder, name):
            os.link(first, name, src_dir_fd=at, dst_dir_fd=folder, follow_symlinks=False)
            self._replace(folder, name, target, state, old)

    def _replace(self, folder: int, name: str, path: str, new: State, old: State | None) -> None:
        self._note_put(path, old, new)
        self._move(folder, name, path, old)

    def _move(self, folder: int, name: str, target: str, old: State | None) -> None:
        with self._beneath.parent(target) as (to, new_name):
            if old is None:
                rename_without_replacing(folder, name, to, new_name)
            else:
                self._current(target, old)
                self._require_closed(target)
                os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=to)

    @contextmanager
    def _temporary(self, beside: str) -> Iterator[tuple[int, str]]:
        path = f"{beside.rpartition('/')[0]}/{PREFIX}{os.urandom(6).hex()}"
        with self._beneath.parent(path) as (folder, name):
            self._journal.write(Temporary(escape(path)))
            try:
                yield folder, name
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)


@contextmanager
def _at(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HalfwayError(path, str(error.strerror)) from None


def _is_replaced(path: str, entry: Entry) -> bool:
    """Whether one file takes the place of another in one call.

    A side file goes before its database is touched, so that it is never applied to the wrong one.
    """
    are_files = all(node and not node.state.is_folder for node in (entry.disk, entry.now))
    return are_files and not path.endswith(SIDE_FILES)


def _objects(entries: list[tuple[str, Entry]], wanted: Callable[[Entry], bool]) -> set[Entry]:
    """Git's wanted objects and their folders, where no other folder above them changes."""
    unsteady, found = set[str](), dict[str, Entry]()
    for path, entry in entries:
        folder = path.rpartition("/")[0]
        if folder not in unsteady and _OBJECT.search(path) and is_dirty(entry) and wanted(entry):
            found[path] = entry
        elif folder in unsteady or is_dirty(entry):
            unsteady.add(path)
    return set(found.values())
