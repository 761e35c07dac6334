"""Keeping a running sandbox's mounts in place.

Linux drops a mount when its file is replaced from outside, as `git config` does to `.git/config`.
A repository can also gain submodules, worktrees and hooks, which need mounts of their own.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress

from ...base import locations
from ...base.paths import open_folder, within, within_any
from ...base.pipes import pipe
from ...base.text import printable, quote
from ...errors import SandboxError
from ..entries import Effect
from ..helpers import keep_to_pass, run_helper
from ..profile import Profile
from ..protect.stubs import Stubs
from ..table import Access, PathTable
from .first_pid import first_pids
from .layout import STEPS, Layout, protective, with_pins
from .mountinfo import mount_points, unescape
from .scaffold import Scaffold

_TRIES = 20  # a try fails if the file is replaced again within a millisecond or so
_BATCH = 400  # paths for one command line, which may hold 2 MB
_PATIENCE = 10  # seconds


class Mounts:
    """The mounts that take access away in one sandbox. Leave the context when that has ended.

    The sandbox has the machine's files in the folders `shared`. It was started with `followed`,
    a result of `table.current`, and `attach` makes the mounts of `layout` that it still lacks.
    """

    def __init__(
        self,
        table: PathTable,
        followed: PathTable,
        layout: Layout,
        stubs: Stubs,
        shared: Sequence[str] = ("/",),
        scaffold: Scaffold | None = None,
    ) -> None:
        self._table, self._followed = table, followed
        self._stubs = stubs
        self._shared = shared
        self._scaffold = scaffold
        self._wanted = protective(followed, layout)
        self._links: set[str] = set()
        self._add_links(followed)
        self._lock = threading.Lock()
        self._ended = False
        # bubblewrap names the sandbox's first process on this pipe.
        read, write = pipe()
        with read, write, ExitStack() as owned:
            self._info = keep_to_pass(os.dup(read.fileno()), owned)
            self.info_fd = keep_to_pass(os.dup(write.fileno()), owned)
            self._owned = owned.pop_all()
        os.set_blocking(self._info, False)
        self._process = self._mountinfo = -1
        self.root = ""
        self._last_read = b""
        self._unmounted: list[str] = []  # what that reading lacks

    def __enter__(self) -> Mounts:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, self._owned:  # Another thread may be in `renew`.
            self._ended = True

    def attach(self) -> int:
        if not self.root:
            try:
                pid = int(json.loads(os.read(self._info, 4096))["child-pid"])
                # Unlike the number, this descriptor can never come to mean another process.
                self._process = self._own(os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY))
                self._mountinfo = self._own(os.open("mountinfo", os.O_RDONLY, dir_fd=self._process))
            except (OSError, ValueError, KeyError) as error:
                raise SandboxError(f"cannot watch the sandbox's mounts: {error}") from None
            self.root = f"/proc/{pid}/root"
            if self._scaffold:
                self._freeze()
            if self._scaffold and (mounts := self._scaffold.mounts):
                self._scaffold.attach(self._borrow(mounts, first_pids()))
        self._renew_scaffold()
        self._cover(settled=True, running=False)
        return self._mountinfo

    def is_due(self, settled: bool) -> bool:
        if not self._table.is_current() or self._table.latest is not self._followed:
            return True
        if self._scaffold and self._scaffold.is_due():
            return True
        with suppress(OSError):
            return self._stubs.needs_sweep or bool(
                self._lapsed() or (settled and self._deleted_stubs())
            )
        return True

    def renew(self, settled: bool) -> None:
        with self._lock:
            if self._ended:
                return
            self._stubs.sweep()
            if (table := self._table.current()) is not self._followed:
                self._follow(table)
            self._cover(settled, running=True)
            self._renew_scaffold()

    def dot_folder_for(self, path: str) -> str | None:
        return self._scaffold.dot_folder_for(path) if self._scaffold else None

    def draft(self, profile: Profile, folder: str, held: ExitStack) -> Callable[[], None]:
        from .graft import Graft, Sandbox

        if self._scaffold is None:
            raise SandboxError("that takes Linux 5.12, and a bubblewrap that is not setuid")
        table, restores = profile.paths.current(), self._stubs.restores_links
        links = {each.path for each in table.select(Effect.RESTORE) if each.source and not restores}
        with self._lock:
            if self._ended:
                return lambda: None
            self._stubs.add(table)
            sandbox = Sandbox(
                self.root, self._scaffold, self._points, self._reprotect, self._borrow
            )
            graft = Graft(sandbox, self._followed, profile, table, folder, links)
            graft.draft(held)

        def attach() -> None:
            with self._lock:
                if self._ended:
                    return
                graft.attach()
                self._go_over(profile, table, folder, graft.layout)
                self._cover(settled=True, running=True)
                graft.unlock()
                self._renew_scaffold()

        return attach

    def forget(self, profile: Profile, folder: str) -> None:
        with self._lock:
            if self._ended or self._scaffold is None:
                return
            self._go_over(profile, table := profile.paths.current(), folder, {})
            self._scaffold.forget(table, folder)
            if table.lookup(folder).access is Access.PRIVATE:
                *parents, name = folder.split("/")[1:]
                with suppress(OSError), ExitStack() as stack:
                    stack.callback(os.close, parent := open_folder(f"{self.root}/", parents))
                    os.rmdir(name, dir_fd=parent)  # From outside, this ends the mount.
            self._renew_scaffold()

    def _go_over(self, profile: Profile, table: PathTable, folder: str, layout: Layout) -> None:
        """`table` is the current one of `profile`, and has `layout` in `folder`."""
        self._follow(table)
        wanted = {path: how for path, how in self._wanted.items() if not within(path, folder)}
        self._table, self._wanted = profile.paths, wanted | protective(table, layout)
        self._add_links(table)

    def _points(self) -> dict[str, bool]:
        return mount_points(self._read())

    def _renew_scaffold(self) -> None:
        if self._scaffold and (words := self._scaffold.renew(self._followed)):
            self._reprotect(words)

    def _freeze(self) -> None:
        """What the machine mounts later below a read-only folder would arrive writable."""
        mounts = [line.partition(b" - ")[0].split(b" ") for line in self._read().splitlines()]
        following = (each for each in mounts if b"master:" in b"".join(each[6:]))
        points = [unescape(each[4]) for each in following if each[5].startswith(b"ro")]
        if points:
            self._reprotect([word for path in points for word in ("freeze", path)])

    def _read(self) -> bytes:
        os.lseek(self._mountinfo, 0, os.SEEK_SET)
        return b"".join(iter(lambda: os.read(self._mountinfo, 65536), b""))

    def _borrow(self, mounts: list[str], first: Iterable[int] = ()) -> dict[str, int]:
        """A writable view of each of these read-only mounts.

        The same run of the helper sets the sandbox's `first` pid, which saves starting another.
        """
        ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with ours, theirs, ExitStack() as held:
            line = keep_to_pass(os.dup(theirs.fileno()), held)
            pids = keep_to_pass(os.open("ns/pid", os.O_RDONLY, dir_fd=self._process), held)
            words = [word for path in mounts for word in ("lend", str(line), path)]
            words += [word for pid in first for word in ("count", str(pids), str(pid))]
            self._reprotect(words, line, pids)
            return {path: self._own(socket.recv_fds(ours, 1, 1)[1][0]) for path in mounts}

    def _follow(self, table: PathTable) -> None:
        """Add the paths that the repository, the rules or `paths.hide` have gained."""
        self._stubs.add(table)
        layout = {
            path: how
            for path, how in table.layout.items()
            if how is not self._followed.layout.get(path) or self._is_awaited(path, how)
            if within_any(path, self._shared)
        }
        added = protective(table, with_pins(table, layout))
        self._wanted = dict(sorted((self._wanted | added).items()))
        self._add_links(table)
        self._followed, self._last_read = table, b""

    def _add_links(self, table: PathTable) -> None:
        """The links on the way to protected paths, unless they are put back at the end."""
        if not self._stubs.restores_links:
            self._links.update(each.path for each in table.select(Effect.RESTORE) if each.source)
            added = protective(table, with_pins(table, dict.fromkeys(self._links, Access.READ)))
            self._wanted = dict(sorted((added | self._wanted).items()))

    def _is_awaited(self, path: str, how: Access) -> bool:
        """Whether a protected path had no mount at the start, because it was missing."""
        return how is Access.READ and path not in self._wanted

    def _cover(self, settled: bool, running: bool) -> None:
        before: dict[str, tuple[int, int]] = {}
        try:
            for _ in range(_TRIES):
                lapsed = self._lapsed()
                if deleted := settled and self._deleted_stubs():
                    for path in deleted:
                        self._stubs.hold(path, self._followed.stubs[path])
                    lapsed = self._lapsed()
                if not lapsed:
                    return
                stuck = [path for path in lapsed if lapsed[path] == before.get(path)]
                before = lapsed
                # A process whose working directory is in a folder does not see what is mounted
                # after that folder's pin. Once commands run, the pins therefore come last.
                paths = sorted(lapsed, reverse=running)
                for start in range(0, len(paths), _BATCH):
                    self._mount(paths[start : start + _BATCH])
        except OSError as error:
            raise SandboxError(printable(str(error))) from None
        # Any other path is being replaced over and over, and each time brings another call.
        if stuck and (left := [path for path in stuck if self._lapsed().get(path) == before[path]]):
            raise SandboxError(f"{quote(left[0])} cannot be mounted")

    def _own(self, fd: int) -> int:
        return keep_to_pass(fd, self._owned)

    def _lapsed(self) -> dict[str, tuple[int, int]]:
        """The wanted paths that exist and have no mount, each with its inode and change time."""
        # No event marks the renaming of a mount point, so the table must be read each time.
        if not (table := self._read()):  # The sandbox has ended.
            self._unmounted = []
            return {}
        if table != self._last_read:
            points = mount_points(table)
            self._unmounted = [path for path in self._wanted if path not in points]
            self._last_read = table
        lapsed = {}
        for path in self._unmounted:
            with suppress(OSError):
                status = os.lstat(path)
                lapsed[path] = status.st_ino, status.st_ctime_ns
        return lapsed

    def _deleted_stubs(self) -> list[str]:
        """Call `_lapsed` first."""
        stubs = (path for path in self._unmounted if path in self._followed.stubs)
        return [
            path for path in stubs if not self._stubs.is_absent(path) and not os.path.lexists(path)
        ]

    def _mount(self, paths: list[str]) -> None:
        steps = ("link" if path in self._links else STEPS[self._wanted[path]] for path in paths)
        self._reprotect([word for step in zip(steps, paths, strict=True) for word in step])

    def _reprotect(self, words: list[str], *fds: int) -> None:
        argv = [locations.native("execbroker-reprotect"), *words]
        try:
            with open(os.open("ns/mnt", os.O_RDONLY, dir_fd=self._process), "rb") as namespace:
                done = run_helper(argv, _PATIENCE, stdin=namespace.fileno(), pass_fds=fds)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SandboxError(printable(str(error))) from None
        if done.returncode:
            said = printable(done.stderr.strip())
            raise SandboxError(said or f"{argv[0]} ended with status {done.returncode}")
