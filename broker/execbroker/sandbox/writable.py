"""Whether a sandbox could have had a hand in a file. Any doubt counts as yes."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable

from ..base.paths import lookup, within, within_any
from .home.overlays import is_replaced
from .profile import PRIVATE, Access, Profile, access_at


def _any_within(entries: Iterable[tuple[str, object]], folders: tuple[str, ...]) -> bool:
    # `startswith` alone rules out most, at a fraction of the cost.
    return any(entry.startswith(folders) and within_any(entry, folders) for entry, _ in entries)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    # Inode numbers are reused at once; the time tells a successor from the original.
    return status.st_dev, status.st_ino, status.st_ctime_ns


class Writable:
    """What a sandbox can write. Make it before the sandbox starts."""

    def __init__(self, profile: Profile | None) -> None:
        self._known = profile is not None
        self._writable: tuple[str, ...] = ()
        self._private: tuple[str, ...] = PRIVATE
        self._holes: dict[str, tuple[int, int, int]] = {}
        self._layout: dict[str, Access] = {}
        self._views: tuple[str, ...] = ()
        self._installs = (
            [overlay for overlay in profile.overlays if overlay.installs] if profile else []
        )
        self._isolated = profile is not None and profile.isolated
        self._links = profile.links if profile else {}
        if profile is not None:
            self._layout = layout = profile.layout()
            self._views = (*profile.temporary, *(overlay.real for overlay in profile.overlays))
            self._writable = tuple(path for path in layout if layout[path] is Access.WRITE)
            for path, access in layout.items():
                shut = access in (Access.READ, Access.HIDDEN) and within_any(path, self._writable)
                if shut and (stamp := _stamp(path)):
                    self._holes[path] = stamp

    @classmethod
    def of(cls, writable: Iterable[str | os.PathLike[str]]) -> Writable:
        """For a sandbox of the caller's own, which can write these paths."""
        reach = cls(None)
        reach._known = True
        reach._writable = tuple(os.path.realpath(path) for path in writable)
        return reach

    @classmethod
    def unknown(cls) -> Writable:
        """For a sandbox that nobody has described: only what root alone can change is safe."""
        return cls(None)

    @property
    def folders(self) -> tuple[str, ...]:
        return self._writable

    def can_write(self, path: str | os.PathLike[str]) -> bool:
        """Could the sandbox write, create, replace or re-point this absolute path?"""
        path = os.fspath(path)
        if not path.startswith("/"):
            return True
        try:
            entries = list(lookup(path))
        except (OSError, ValueError):
            return True
        if _any_within(entries, self._private) or any(self._in_view(*each) for each in entries):
            return True
        if self._isolated and self._out_of_view(entries):
            return True
        if not self._known:
            return any(_shared(status) for _, status in [("/", os.stat("/")), *entries] if status)
        if not _any_within(entries, self._writable):
            return False
        *way, (_, status) = entries
        end = os.path.realpath(path)
        if within_any(end, self._writable):
            if not self._in_hole(end):
                return True
            if status and stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                return True  # it has another name, which may be outside the hole
        return not all(self._fixed(entry) for entry, _ in way)

    def _out_of_view(self, entries: list[tuple[str, os.stat_result | None]]) -> bool:
        """What an isolated sandbox cannot see may lie in the workspace of another."""
        links = [entry for entry, status in entries if status and stat.S_ISLNK(status.st_mode)]
        return any(
            entry not in self._links and access_at(self._layout, entry) is Access.HIDDEN
            for entry in (*links, *(entry for entry, _ in entries[-1:]))
        )

    def _in_view(self, entry: str, status: os.stat_result | None) -> bool:
        """Whether a sandbox can put a file of its own there, while the machine's stays the same.

        An overlay for installs counts only where it differs from the machine. That answer can go
        stale, which is safe because a command that escalates never has such an overlay.
        """
        if not entry.startswith(self._views) or entry in self._views:
            return False
        for overlay in self._installs:
            if overlay.takes(entry):
                return status is None or is_replaced(overlay, entry, status)
        return access_at(self._layout, entry) in (Access.PRIVATE, Access.OVERLAID)

    def _in_hole(self, path: str) -> bool:
        """A hole that was replaced from outside, as `git config` does, stays in doubt.

        It is mounted again, but the sandbox may have written to it first.
        """
        nearest = max((root for root in self._writable if within(path, root)), key=len)
        return any(
            within(path, hole) and within(hole, nearest) and _stamp(hole) == stamp
            for hole, stamp in self._holes.items()
        )

    def _fixed(self, entry: str) -> bool:
        """Whether a folder or link on the way stays what it is."""
        if not within_any(os.path.dirname(entry), self._writable) or self._in_hole(entry):
            return True
        # The ancestors of a hole cannot be renamed.
        return any(within(hole, entry) and _stamp(hole) == old for hole, old in self._holes.items())


def _shared(status: os.stat_result) -> bool:
    loose = status.st_mode & 0o022 and not stat.S_ISLNK(status.st_mode)  # a link's mode is unused
    return status.st_uid != 0 or bool(loose)
