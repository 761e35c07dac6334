"""Opening a folder in a running bubblewrap sandbox.

The folder is first put together as a *draft*, which no command can reach: the machine's files, with
all that is hidden or protected in them covered. One system call then attaches the whole of it.

The sandbox may have mounts in the folder already, such as the workspace. The draft holds copies of
them, and the originals are then moved on top, because processes have their working directories in
those. For the same reason, a read-only mount that is to be writable is protected and then unlocked
where it is.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Protocol

from msgspec import Struct

from ...base.paths import ancestors, open_folder, within
from ...base.text import quote
from ...errors import SandboxError
from ..helpers import keep_to_pass
from ..profile import Profile
from ..table import Access, PathTable
from .layout import STEPS, present_layout, with_pins
from .scaffold import SPARES, Scaffold

_OPEN = (Access.READ, Access.WRITE)


class _Reprotect(Protocol):
    def __call__(self, words: list[str], *fds: int) -> None: ...


class Sandbox(Struct, frozen=True):
    """The parts of its `Mounts` that a graft needs."""

    root: str
    scaffold: Scaffold
    points: Callable[[], dict[str, bool]]
    reprotect: _Reprotect
    borrow: Callable[[list[str]], dict[str, int]]


class _Zone(Enum):
    """What a path lies in, once the drafts are attached."""

    PRESENT = auto()  # a mount that the sandbox has now
    COPIED = auto()  # a copy of one of its closed folders
    DRAFT = auto()


class Graft:
    """The sandbox has the table `old`, and gets `new` in `folder`. `links` are to be mounted."""

    def __init__(
        self,
        sandbox: Sandbox,
        old: PathTable,
        profile: Profile,
        new: PathTable,
        folder: str,
        links: Collection[str],
    ) -> None:
        self._sandbox, self._profile, self._folder = sandbox, profile, folder
        self._old, self._new, self._links = old, new, links
        layout = with_pins(new, dict.fromkeys(links, Access.READ)) | present_layout(new)
        self.layout = {path: how for path, how in layout.items() if within(path, folder)}
        self._drafts: dict[str, list[str]] = {}
        self._trees: dict[str, int] = {}
        self._moved: list[str] = []
        self._placed: set[str] = set()
        self._undo = ExitStack()

    def draft(self, held: ExitStack) -> None:
        held.push(self._undo)
        self._plan()
        self._add_anchors()
        for top in self._drafts:
            self._make_way(top)
        for link, text in self._profile.links.items():
            if not within(link, self._folder) and not os.path.lexists(self._sandbox.root + link):
                self._make_way(link, text)
        for path, copy in self._new.texts.items():
            if self.layout.get(path) is Access.HIDDEN:
                self._make_way(f"{SPARES}/texts{path}", copy)
        ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with ours, theirs, ExitStack() as lent:
            line = keep_to_pass(os.dup(theirs.fileno()), lent)
            for top, words in self._drafts.items():
                self._sandbox.reprotect(["draft", str(line), top, *words], line)
                self._trees[top] = keep_to_pass(socket.recv_fds(ours, 1, 1)[1][0], held)

    def attach(self) -> None:
        sandbox, new = self._sandbox, self._new
        self._undo.pop_all()
        steps = {path: ["move", path] for path in self._moved}
        steps |= {top: ["attach", str(tree), top] for top, tree in self._trees.items()}
        if words := [word for path in sorted(steps) for word in steps[path]]:
            sandbox.reprotect(words, *self._trees.values())
        # Until an anchor was a mount point here, another sandbox could move it.
        if moved := {*self._profile.anchors} & {self._folder, *ancestors(self._folder)}:
            moved -= sandbox.points().keys()
        if moved:
            raise SandboxError(f"{quote(min(moved))} has been moved")
        sandbox.scaffold.follow(self._profile, new, {*self._placed, *self.layout})
        if closed := [x for x in sandbox.scaffold.mounts if not sandbox.scaffold.has_view(x)]:
            for mount, view in sandbox.borrow(closed).items():
                sandbox.scaffold.add_view(mount, view, new)

    def unlock(self) -> None:
        """Call this once all that is protected in the folder has its mount."""
        locked = (path for path, is_read_only in self._sandbox.points().items() if is_read_only)
        wanted = (path for path in locked if self._new.lookup(path).access is Access.WRITE)
        paths = [path for path in wanted if within(path, self._folder) and self._is_machines(path)]
        if paths:
            self._sandbox.reprotect([word for path in paths for word in ("unlock", path)])

    def _is_machines(self, path: str) -> bool:
        """The table does not know that the sandbox has its own resolv.conf, for one."""
        with suppress(OSError):
            return os.path.samestat(os.lstat(self._sandbox.root + path), os.lstat(path))
        return False

    def _plan(self) -> None:
        points = {path for path in self._sandbox.points() if within(path, self._folder)}
        zones: dict[str, tuple[_Zone, list[str]]] = {"/": (_Zone.PRESENT, [])}
        for path in sorted({self._folder, *self.layout, *points}):
            zone, words = next(zones[up] for up in ancestors(path) if up in zones)
            old, new = self._old.lookup(path), self._new.lookup(path)
            is_alike = old.source == new.source and (
                old.access is new.access or (old.access, new.access) == _OPEN
            )
            stays = is_alike and path in points and old.access is not Access.HIDDEN
            if stays and os.path.lexists(path):
                if zone is not _Zone.PRESENT:
                    self._moved.append(path)
                words += ["keep", path] if zone is _Zone.DRAFT else []
                zones[path] = _Zone.PRESENT, []
            elif zone is _Zone.DRAFT and path in self.layout:
                if new.access is Access.HIDDEN and path in self._sandbox.scaffold.passages:
                    words += ["keep", path]
                    zones[path] = _Zone.COPIED, []
                else:
                    words += self._step(path)
            elif zone is not _Zone.DRAFT and new.access in _OPEN and not new.source:
                is_due = path == self._folder and old.access is not new.access
                if is_due or (path in self.layout and not is_alike and old.access not in _OPEN):
                    self._drafts[path] = self._from_machine(path)
                    zones[path] = _Zone.DRAFT, self._drafts[path]

    def _from_machine(self, path: str) -> list[str]:
        return ["share" if self._new.lookup(path).access is Access.WRITE else "show", path, path]

    def _step(self, path: str) -> list[str]:
        access, above = self.layout[path], self._new.lookup(os.path.dirname(path)).access
        if self._new.lookup(path).source or access not in STEPS:
            raise SandboxError(f"a sandbox has lost what it had at {quote(path)}")
        if access is Access.WRITE and above is Access.READ:
            return self._from_machine(path)
        return ["link" if path in self._links else STEPS[access], path]

    def _add_anchors(self) -> None:
        """Give a new entry of /tmp or /var/tmp what temporary.py describes."""
        sandbox, above = self._sandbox, set(ancestors(self._folder))
        for top in above.intersection(self._profile.anchors):
            if top not in sandbox.points():
                sandbox.reprotect(["hide", top])
                if self._new.lookup(top).access is Access.PRIVATE:
                    os.chmod(f"/proc/self/fd/{sandbox.borrow([top])[top]}", 0o755)
                    sandbox.reprotect(["unlock", top])

    def _make_way(self, path: str, content: str | bytes | None = None) -> None:
        """Give the sandbox a mount point at `path`, or a link or a file with this `content`."""
        sandbox, above = self._sandbox, self._old.lookup(os.path.dirname(path))
        table = self._old
        if above.access is Access.PRIVATE:  # A new anchor may be closed.
            table, above = self._new, self._new.lookup(above.path)
        if above.access is Access.HIDDEN:
            if not sandbox.scaffold.has_view(above.mount):
                view = sandbox.borrow([above.mount])[above.mount]
                sandbox.scaffold.add_view(above.mount, view, table)
            sandbox.scaffold.make_way(path, self._undo, content)
            self._placed.add(path)
        elif above.access is Access.PRIVATE and not isinstance(content, bytes):
            self._make_in_own(path, content)

    def _make_in_own(self, path: str, link: str | None) -> None:
        """Commands can write there, so no link is followed."""
        *parents, name = path.split("/")[1:]
        with ExitStack() as stack:
            parent = open_folder(f"{self._sandbox.root}/", parents, create=True)
            stack.callback(os.close, parent)
            with suppress(FileExistsError):
                if link is not None:
                    os.symlink(link, name, dir_fd=parent)
                elif os.path.isdir(path):
                    os.mkdir(name, dir_fd=parent)
                else:
                    os.mknod(name, 0o600, dir_fd=parent)
        if link is None and self._has_own_files(path):
            raise SandboxError(f"commands have files of their own at {quote(path)}: move those")

    def _has_own_files(self, path: str) -> bool:
        """Whether there is more than the way to the mounts. It would vanish without a word."""
        inside, points = self._sandbox.root + path, self._sandbox.points()
        if os.path.islink(inside) or os.path.isdir(inside) != os.path.isdir(path):
            return True
        if not os.path.isdir(inside):
            return os.path.getsize(inside) > 0
        entries = {f"{path}/{name}" for name in os.listdir(inside)} - self._profile.links.keys()
        ways = {up for point in points for up in ancestors(point)}
        return any(each not in ways or self._has_own_files(each) for each in entries - {*points})
