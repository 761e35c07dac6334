"""Keeping a running sandbox's mounts in place.

Linux drops a mount when its file is replaced from outside, as `git config` does to `.git/config`.
A repository can also gain submodules, worktrees and hooks, which need mounts of their own.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import subprocess
from collections.abc import Set
from contextlib import ExitStack, suppress

from ...base import locations
from ...base.paths import ancestors
from ...base.text import printable, quote
from ...errors import SandboxError
from ..home.overlays import Refresher
from ..profile import Access, Profile
from ..protect.stubs import Stubs
from ..protection import Protection
from .layout import pins, protective

_HOW = {Access.READ: "read", Access.HIDDEN: "hide", Access.WRITE: "pin"}

_TRIES = 20  # a try fails if the file is replaced again within a millisecond or so
_BATCH = 400  # paths for one command line, which may hold 2 MB
_PATIENCE = 10  # seconds


class Mounts:
    """The mounts that take access away in one sandbox. `stack` owns what this opens.

    `attach` makes those in `layout` that the sandbox was started without.
    """

    def __init__(
        self, profile: Profile, layout: dict[str, Access], held: Stubs, stack: ExitStack
    ) -> None:
        self._profile = profile
        self._held = held
        self._overlays = Refresher(profile)
        self._stack = stack
        self._wanted = protective(layout)
        self._git: Protection | None = None
        self._followed = set(profile.read_only)
        self._gained: tuple[str, ...] = ()
        # bubblewrap names the sandbox's first process on this pipe. Stdio may be closed.
        ends = os.pipe()
        try:
            self._info, self.info_fd = (
                self._own(fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3)) for end in ends
            )
        finally:
            for end in ends:
                os.close(end)
        os.set_blocking(self._info, False)
        self._process = self._table = -1
        self.root = ""
        self._last_table = b""
        self._unmounted: list[str] = []  # what that table lacks

    def attach(self) -> int:
        try:
            pid = int(json.loads(os.read(self._info, 4096))["child-pid"])
            # Unlike the number, this descriptor can never come to mean another process.
            self._process = self._own(os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY))
            self._table = self._own(os.open("mountinfo", os.O_RDONLY, dir_fd=self._process))
        except (OSError, ValueError, KeyError) as error:
            raise SandboxError(f"cannot watch the sandbox's mounts: {error}") from None
        self.root = f"/proc/{pid}/root"
        self._cover(settled=True, running=False)
        return self._table

    def reprotect(self, settled: bool) -> None:
        self._held.sweep()
        self._overlays.refresh()
        if hidden := self._profile.newly_hidden():
            self._follow(set(hidden), Access.HIDDEN)
        if self._profile.git is not None and (git := self._profile.git()) is not self._git:
            self._git = git
            self._follow(git.read_only.keys())
        if (gained := self._profile.gained()) != self._gained:
            self._gained = gained
            self._follow(set(gained))
        self._cover(settled, running=True)

    def _follow(self, paths: Set[str], how: Access = Access.READ) -> None:
        """Add the paths that the repository, the rules or `paths.hide` have gained."""
        if how is Access.READ and paths <= self._followed:
            self._held.add(self._profile.current())  # a link may be new all the same
            return
        self._followed.update(paths)
        self._profile = self._profile.current()
        self._held.add(self._profile)
        layout = self._profile.layout()
        added: dict[str, Access] = {
            path: access
            for path, access in protective(layout).items()
            if access is Access.HIDDEN or (path in paths and access is Access.READ)
        }
        above = {folder for path in added for folder in ancestors(path)}
        added |= dict.fromkeys(protective(pins(layout) | layout).keys() & above, Access.WRITE)
        hidden = {path: access for path, access in added.items() if access is Access.HIDDEN}
        self._wanted = dict(sorted((added | self._wanted | hidden).items()))
        self._last_table = b""

    def _cover(self, settled: bool, running: bool) -> None:
        before: dict[str, tuple[int, int]] = {}
        try:
            for _ in range(_TRIES):
                if not (lapsed := self._lapsed(settled)):
                    return
                stuck = [path for path in lapsed if lapsed[path] == before.get(path)]
                before = lapsed
                # A process whose working directory is in a folder does not see what is mounted
                # after that folder's pin. Once commands run, the pins therefore come last.
                paths = sorted(lapsed, reverse=running)
                for start in range(0, len(paths), _BATCH):
                    self._mount(paths[start : start + _BATCH])
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SandboxError(printable(str(error))) from None
        # Any other path is being replaced over and over, and each time brings another call.
        if stuck and (
            left := [path for path in stuck if self._lapsed(False).get(path) == before[path]]
        ):
            raise SandboxError(f"{quote(left[0])} cannot be mounted")

    def _own(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    def _lapsed(self, settled: bool) -> dict[str, tuple[int, int]]:
        """The wanted paths that exist and have no mount, each with its inode and change time."""
        # No event marks the renaming of a mount point, so the table must be read each time.
        os.lseek(self._table, 0, os.SEEK_SET)
        table = b"".join(iter(lambda: os.read(self._table, 65536), b""))
        if not table:  # the sandbox has ended
            return {}
        if table != self._last_table:
            points = {_unescape(line.split(b" ")[4]) for line in table.split(b"\n") if line}
            self._unmounted = [path for path in self._wanted if path not in points]
            self._last_table = table
        lapsed = {}
        for path in self._unmounted:
            if settled and path in self._profile.stubs and not os.path.lexists(path):
                self._held.hold(path, self._profile.stubs[path])
            with suppress(OSError):
                status = os.lstat(path)
                lapsed[path] = status.st_ino, status.st_ctime_ns
        return lapsed

    def _mount(self, paths: list[str]) -> None:
        argv = [locations.native("execbroker-reprotect")]
        argv += [word for path in paths for word in (_HOW[self._wanted[path]], path)]
        with open(os.open("ns/mnt", os.O_RDONLY, dir_fd=self._process), "rb") as namespace:
            done = subprocess.run(
                argv,
                stdin=namespace,
                capture_output=True,
                env={},
                timeout=_PATIENCE,
                start_new_session=True,  # out of the way of Ctrl-C
            )
        if done.returncode:
            said = printable(os.fsdecode(done.stderr).strip())
            raise SandboxError(said or f"{argv[0]} ended with status {done.returncode}")


def _unescape(field: bytes) -> str:
    if b"\\" in field:
        field = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)
    return os.fsdecode(field)
