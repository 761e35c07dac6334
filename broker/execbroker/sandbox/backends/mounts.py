"""Keeping a running sandbox's mounts in place.

Linux drops a mount when its file is replaced from outside, as `git config` does to `.git/config`.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import subprocess
from contextlib import ExitStack

from ...base import locations
from ...base.text import printable, quote
from ...errors import SandboxError
from .. import placeholders
from ..profile import Access, Profile, access_at

_HOW = {Access.READ: "read", Access.HIDDEN: "hide", Access.WRITE: "pin"}
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_TRIES = 100  # each is lost only if the host replaces the file again within a millisecond or so
_PATIENCE = 10  # seconds


class Mounts:
    """The mounts that take access away in one bubblewrap sandbox. `stack` owns what it opens."""

    def __init__(self, profile: Profile, mounted: dict[str, Access], stack: ExitStack) -> None:
        self._profile = profile
        self._stack = stack
        self._wanted = {
            path: access
            for path, access in sorted(mounted.items())
            if access is Access.HIDDEN
            or (path != "/" and access_at(mounted, os.path.dirname(path)) is Access.WRITE)
            if access in _HOW
        }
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
        self._whole = b""  # the table when it last lacked nothing

    def attach(self) -> int:
        try:
            pid = int(json.loads(os.read(self._info, 4096))["child-pid"])
            # Unlike the number, this descriptor can never come to mean another process.
            self._process = self._own(os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY))
            self._table = self._own(os.open("mountinfo", os.O_RDONLY, dir_fd=self._process))
        except (OSError, ValueError, KeyError) as error:
            raise SandboxError(f"cannot watch the sandbox's mounts: {error}") from None
        return self._table

    def reprotect(self, settled: bool) -> None:
        try:
            for _ in range(_TRIES):
                if not (lapsed := self._lapsed(settled)):
                    return
                self._mount(lapsed)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SandboxError(printable(str(error))) from None
        raise SandboxError(f"{quote(lapsed[0])} keeps being replaced")

    def _own(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    def _lapsed(self, settled: bool) -> list[str]:
        os.lseek(self._table, 0, os.SEEK_SET)
        table = b"".join(iter(lambda: os.read(self._table, 65536), b""))
        if not table or table == self._whole:  # it is empty once the sandbox has ended
            return []
        points = {_unescape(line.split(b" ")[4]) for line in table.split(b"\n") if line}
        lapsed = [path for path in self._wanted if path not in points]
        if not lapsed:
            self._whole = table
        for path in lapsed:
            if settled and path in self._profile.placeholders and not os.path.lexists(path):
                placeholders.hold(path, self._profile.placeholders[path], self._stack)
        return list(filter(os.path.lexists, lapsed))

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
    return os.fsdecode(_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field))
