"""Whether a sandbox could have had a hand in a file. Any doubt counts as yes."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable

from ..base.paths import visited, within, within_any
from .dot_folders import DotFolders
from .entries import Effect
from .home.overlays import is_replaced
from .profile import Profile
from .table import PRIVATE, Access, PathTable

_Visit = tuple[str, os.stat_result | None]


def _any_within(visits: Iterable[_Visit], folders: tuple[str, ...]) -> bool:
    # `startswith` alone rules out most, at a fraction of the cost.
    return any(path.startswith(folders) and within_any(path, folders) for path, _ in visits)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    # Inode numbers are reused at once; the time tells a successor from the original.
    return status.st_dev, status.st_ino, status.st_ctime_ns


class Writable:
    """What a sandbox can write. Make it before the sandbox starts.

    The table answers for one real path. This follows every link and folder on the way to a file,
    and goes on doubting a protected path that was replaced, since it lost its mount for a moment.
    """

    def __init__(self, profile: Profile, *, known: bool = True) -> None:
        self._known = known
        self._table = table = profile.paths
        self._links = profile.links
        self._dots = profile.dot_folders
        self._installs = {overlay.real: overlay for overlay in profile.installs}
        self.folders = tuple(path for path in table.writable if self._is(path, Access.WRITE))
        self._own = tuple(p for p in table.layout if self._is(p, Access.PRIVATE, Access.OVERLAID))
        # A guarded path, such as a folder on PATH, may have been open to an earlier session.
        doubted = {*table.loose, *table.paths(Effect.GUARD)}
        self._holes = {
            path: stamp
            for path, access in table.layout.items()
            if access in (Access.READ, Access.HIDDEN) and path not in doubted
            if table.lookup(path).opened_by and (stamp := _stamp(path))
        }

    @classmethod
    def of(cls, writable: Iterable[str | os.PathLike[str]]) -> Writable:
        """For a sandbox that can write these paths, and protects nothing inside them."""
        return cls(Profile(PathTable.of_writable(map(os.path.realpath, writable))))

    @classmethod
    def unknown(cls) -> Writable:
        """For a sandbox that nobody has described: only what root alone can change is safe."""
        return cls(Profile(PathTable.of_writable(())), known=False)

    def can_write(self, path: str | os.PathLike[str]) -> bool:
        """Could the sandbox write, create, replace or re-point this absolute path?"""
        path = os.fspath(path)
        if not path.startswith("/"):
            return True
        try:
            visits = list(visited(path))
        except (OSError, ValueError):
            return True
        if _any_within(visits, PRIVATE) or any(self._may_differ(*each) for each in visits):
            return True
        if self._table.isolated and self._is_out_of_view(visits):
            return True
        if self._dots and any(self._may_be_own(self._dots, each) for each, _ in visits[-1:]):
            return True
        if not self._known:
            return any(_shared(status) for _, status in [("/", os.stat("/")), *visits] if status)
        if not _any_within(visits, self.folders):
            return False
        *way, (_, status) = visits
        end = os.path.realpath(path)
        if within_any(end, self.folders):
            if not self._is_in_hole(end):
                return True
            if status and stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                return True  # It has another name, which may be outside the hole.
        return not all(self._stays(each) for each, _ in way)

    def _is(self, path: str, *accesses: Access) -> bool:
        return self._table.lookup(path).access in accesses

    def _is_out_of_view(self, visits: list[_Visit]) -> bool:
        """What an isolated sandbox cannot see may lie in the workspace of another."""
        links = [path for path, status in visits if status and stat.S_ISLNK(status.st_mode)]
        return any(
            path not in self._links and self._is(path, Access.HIDDEN)
            for path in (*links, *(path for path, _ in visits[-1:]))
        )

    def _may_be_own(self, dots: DotFolders, path: str) -> bool:
        return dots.covers(path) and self._table.lookup(path).is_unopened and dots.may_hold(path)

    def _may_differ(self, path: str, status: os.stat_result | None) -> bool:
        """Whether a sandbox can put a file of its own there, while the machine's stays the same.

        An overlay for installs counts only where it differs from the machine. That answer can go
        stale, which is safe because a command that escalates never has such an overlay.
        """
        if not path.startswith(self._own) or (found := self._table.lookup(path)).mount == path:
            return False
        if overlay := self._installs.get(found.mount):
            return status is None or is_replaced(overlay, path, status)
        return found.access in (Access.PRIVATE, Access.OVERLAID)

    def _is_in_hole(self, path: str) -> bool:
        mount = self._table.lookup(path).mount
        return mount in self._holes and _stamp(mount) == self._holes[mount]

    def _stays(self, path: str) -> bool:
        """Whether a folder or link on the way stays what it is."""
        if not within_any(os.path.dirname(path), self.folders) or self._is_in_hole(path):
            return True
        # The ancestors of a hole cannot be renamed.
        return any(within(hole, path) and _stamp(hole) == old for hole, old in self._holes.items())


def _shared(status: os.stat_result) -> bool:
    loose = status.st_mode & 0o022 and not stat.S_ISLNK(status.st_mode)  # A link's mode is unused.
    return status.st_uid != 0 or bool(loose)
