"""Working out which paths must stay as they are inside the writable folders."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from ..base.paths import ancestors, lookup, within_any


class Protection:
    """Collects the `read_only`, `stubs` and `restored` fields of a profile."""

    def __init__(self, writable: tuple[str, ...]) -> None:
        self.writable = writable
        self.read_only: dict[str, None] = {}
        self.stubs: dict[str, str | None] = {}
        self.restored: dict[str, str | None] = {}
        # These are read-only too, but the folders above them can still be renamed.
        self.loose: dict[str, None] = {}
        # These were protected before git's and the project's, and no answer lets them change.
        self.fixed: tuple[str, ...] = ()
        self._real_folders: set[str] = set()

    def copy(self) -> Protection:
        """A copy to add to, which looks at the file system afresh."""
        other = Protection(self.writable)
        other.read_only |= self.read_only
        other.stubs |= self.stubs
        other.restored |= self.restored
        other.loose |= self.loose
        other.fixed = self.fixed
        return other

    def exposed(self, path: str) -> bool:
        """Whether the sandbox could change `path`, given what is protected so far."""
        return within_any(path, self.writable) and self.read_only.keys().isdisjoint(
            (path, *ancestors(path))
        )

    def keep(self, path: str) -> str:
        """Protect what `path` leads to, and the links on the way. Returns the real path."""
        real = self.keep_links(path)
        self.read_only[real] = None
        return real

    def keep_links(self, path: str) -> str:
        """Have the links on the way to `path` restored at the end. Returns the real path."""
        if self._is_real(path):
            return path
        with suppress(OSError):  # a loop or a closed folder leads to nothing that needs keeping
            for entry, status in lookup(path):
                if status and stat.S_ISLNK(status.st_mode) and self.exposed(entry):
                    self.restored.setdefault(entry, os.readlink(entry))
        return os.path.realpath(path)

    def _is_real(self, path: str) -> bool:
        """A shortcut for the thousands of paths in submodules, which share their folders."""
        folder, _, name = path.rpartition("/")
        if folder not in self._real_folders:
            if os.path.realpath(folder) != folder:
                return False
            self._real_folders.add(folder)
        return name not in ("", ".", "..") and not os.path.islink(path)

    def reserve(self, path: str, text: str | None = None) -> None:
        """Protect a file (or with no `text`, a folder) that is dangerous to create as well."""
        real = self.keep_links(path)
        exposed = self.exposed(real)
        self.read_only[real] = None
        if not exposed:
            return
        while not os.path.lexists(parent := os.path.dirname(real)):
            real, text = parent, None
        self.read_only[real] = None
        self.stubs[real] = text

    def reserve_folder(self, path: str) -> None:
        """Protect a folder, and what the links in it lead to."""
        self.reserve(path)
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink() and not entry.is_dir():
                    self.keep(entry.path)

    def forbid(self, path: str) -> None:
        """Protect a file that must not appear, and for which a stub would do harm."""
        if os.path.lexists(path):
            self.keep(path)
        elif self.exposed(path):
            self.restored[path] = None
