"""Which saved contents give way first: those of the files that git ignores."""

from __future__ import annotations

import time
from contextlib import suppress

from ..content import Beneath
from ..git_rules import IgnoreRules
from ..gitfiles import tracked_names

_FRESH = 30  # The rules and the index are read again after this many seconds.
_LARGEST_RULES, _LARGEST_INDEX = 1 << 20, 64 << 20


class Expendable:
    def __init__(self, beneath: Beneath) -> None:
        self._beneath, self._root = beneath, beneath.folders[0]
        self._git = beneath.git_elsewhere or f"{self._root}/.git"
        self._read_afresh()

    def _read_afresh(self) -> None:
        self._rules = IgnoreRules(self._root, f"{self._git}/info/exclude", self._read)
        self._folders: dict[str, bool] = {}
        self._tracked: set[str] | None = None
        self._until = time.monotonic() + _FRESH

    def _read(self, path: str, most: int = _LARGEST_RULES) -> bytes:
        with suppress(OSError):
            state = self._beneath.state(path)
            if state is not None and state.has_content and state.size <= most:
                return b"".join(self._beneath.read(path, state))
        return b""

    def has(self, path: str) -> bool:
        return self._is_ignored(path, is_folder=False) and not self._is_tracked(path)

    def has_folder_of(self, path: str) -> bool:
        """A small file counts only with its whole folder, so that one like `.env` is kept."""
        folder = path.rpartition("/")[0]
        if (ignored := self._folders.get(folder)) is None:
            ignored = self._folders[folder] = self._is_ignored(folder, is_folder=True)
        return ignored and not self._is_tracked(path)

    def _is_ignored(self, path: str, *, is_folder: bool) -> bool:
        if time.monotonic() > self._until:
            self._read_afresh()
        is_gits = "/.git/" in f"{path}/"
        return not is_gits and self._rules.ignored_at(path, is_folder=is_folder) is not None

    def _is_tracked(self, path: str) -> bool:
        if (tracked := self._tracked) is None:
            index = f"{self._git}/index"
            if self._beneath.git_elsewhere:  # A linked worktree has an index of its own.
                pointer = self._read(f"{self._root}/.git").decode(errors="replace").strip()
                index = f"{self._git}/worktrees/{pointer.rpartition('/')[2]}/index"
            tracked = self._tracked = set(tracked_names(self._read(index, _LARGEST_INDEX)))
        return path[len(self._root) + 1 :] in tracked
