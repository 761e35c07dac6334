"""Which processes have a file open.

/proc gives their names, in any namespace. A lease also tells of those that /proc does not show.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property

from ..base.leases import is_held
from ..base.paths import within_any
from ..base.text import printable
from .content import Beneath
from .reading import reading

_REMOTE = (b"nfs", b"cifs", b"smb")  # These refuse a lease that the server has not granted.


@cache
def _remote_devices() -> frozenset[int]:
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [(line.split()[2], line.partition(b" - ")[2]) for line in file]
    found = (device.split(b":") for device, kind in rows if kind.startswith(_REMOTE))
    return frozenset(os.makedev(int(major), int(minor)) for major, minor in found)


def is_open(beneath: Beneath, path: str, *, readers: bool = False) -> bool:
    """Whether the kernel says that the file is open for writing, or with `readers` at all.

    It says nothing about another user's file.
    """
    try:
        with beneath.parent(path) as (folder, name):
            status = os.lstat(name, dir_fd=folder)
            if not stat.S_ISREG(status.st_mode) or status.st_dev in _remote_devices():
                return False
            with reading(folder, name) as fd:
                return bool(is_held(fd, readers=readers))
    except OSError as error:
        return error.errno == errno.EAGAIN


def descriptors() -> Iterator[tuple[int, tuple[int, int], bool]]:
    """For each open file: the process, the device and inode, and whether it may be written."""
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    link = f"/proc/{pid}/fd/{fd}"
                    writes, status = os.lstat(link).st_mode & stat.S_IWUSR, os.stat(link)
                    if stat.S_ISREG(status.st_mode):
                        yield int(pid), (status.st_dev, status.st_ino), bool(writes)


def _mappings() -> Iterator[tuple[int, tuple[int, int], bool]]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
            for line in file:
                _, access, _, device, inode, *_ = line.split(None, 5)
                if access.endswith(b"s"):
                    major, minor = (int(part, 16) for part in device.split(b":"))
                    yield int(pid), (os.makedev(major, minor), int(inode)), b"w" in access


class Holders:
    """It reads /proc once, when it is first asked."""

    def __init__(self, beneath: Beneath) -> None:
        self._beneath = beneath

    @cached_property
    def _files(self) -> dict[tuple[int, int], list[tuple[int, bool]]]:
        found: dict[tuple[int, int], list[tuple[int, bool]]] = {}
        for pid, file, writes in (*descriptors(), *_mappings()):
            found.setdefault(file, []).append((pid, writes))
        return found

    @cached_property
    def paths(self) -> list[str]:
        """The files in the workspace that /proc shows to be open."""
        found = set()
        for pid in {pid for holders in self._files.values() for pid, _ in holders}:
            with suppress(OSError):
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(OSError):
                        found.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
        return [path for path in found if within_any(path, self._beneath.folders)]

    def of(self, path: str, *, readers: bool = False) -> str:
        """Names a process that has the file open for writing, or with `readers` at all."""
        if (status := self._beneath.status(path)) is None:
            return ""
        for pid, writes in self._files.get((status.st_dev, status.st_ino), ()):
            with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
                if writes or readers:
                    return f"{printable(file.read().strip())} (process {pid})"
        hidden = is_open(self._beneath, path, readers=readers)
        return "a process that /proc does not show" if hidden else ""
