"""Which workspace each cache belongs to, and whether a session is using it.

The caches are named by a hash. The record is in the state folder, which no sandbox can reach.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ..base import atomic, locations
from ..base.paths import within


class CacheOwner(NamedTuple):
    path: str
    file_system: str = ""
    """It is empty if only the path is known."""


def key_of(root: str) -> str:
    return locations.path_key(root, 24)


def record_path(key: str) -> Path:
    return locations.state_dir() / "workspaces" / key


def file_system_of(path: str) -> str:
    return f"{os.statvfs(path).f_fsid or os.stat(path).st_dev:x}"


def owner_of(key: str) -> CacheOwner | None:
    with suppress(OSError):
        file_system, _, path = os.fsdecode(record_path(key).read_bytes()).partition(" ")
        if key_of(path) == key:
            return CacheOwner(path, file_system)
    return None


def record(root: str) -> None:
    with suppress(OSError):
        key, owner = key_of(root), CacheOwner(root, file_system_of(root))
        if owner_of(key) != owner:
            os.makedirs(locations.state_dir(), 0o700, exist_ok=True)
            record_path(key).parent.mkdir(0o700, exist_ok=True)
            atomic.write(record_path(key), os.fsencode(f"{owner.file_system} {root}"))


class EarlierWorkspaces:
    """The folders that have been workspaces, and so may hold whatever a sandbox has left."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        with suppress(OSError):
            self._keys.update(os.listdir(record_path("")))
        self._around: dict[str, str | None] = {"": None, "/": None}

    def paths(self) -> list[str]:
        return [owner.path for owner in map(owner_of, self._keys) if owner]

    def _nearest(self, folder: str) -> str | None:
        """The nearest one that is the real `folder`, or holds it."""
        if folder not in self._around:
            is_one = key_of(folder) in self._keys
            self._around[folder] = folder if is_one else self._nearest(folder.rpartition("/")[0])
        return self._around[folder]

    def may_lead(self, folder: str, real: str | None) -> bool:
        """What a sandbox could have left in `folder` must open nothing beyond its workspace."""
        workspace = self._nearest(folder)
        return workspace is None or (real is not None and within(real, workspace))


def hold(cache: str, stack: ExitStack) -> None:
    """Mark the cache as in use until `stack` closes."""
    with suppress(OSError):
        first = os.open(cache, os.O_RDONLY | os.O_DIRECTORY)
        try:  # The numbers of stdio may be free, and must stay so.
            stack.callback(os.close, fd := fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3))
        finally:
            os.close(first)
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
