"""Working out which paths must stay as they are inside the writable folders."""

from __future__ import annotations

import copy
import os
import stat
from contextlib import suppress

from ...base.paths import ancestors, visited, within_any
from ..entries import Effect, Entry, Origin


class Protection:
    """Collects the entries that protect paths. Each gets the `origin` of this object."""

    def __init__(self, writable: tuple[str, ...], origin: Origin) -> None:
        self.writable = writable
        self.origin = origin
        self.entries: dict[Entry, None] = {}
        self._read_only: set[str] = set()
        self._real_folders: set[str] = set()

    def on_behalf_of(self, origin: Origin) -> Protection:
        """An object that adds to the same entries."""
        other = copy.copy(self)
        other.origin = origin
        return other

    def copy(self) -> Protection:
        """A copy to add to, which looks at the file system afresh."""
        other = Protection(self.writable, self.origin)
        other.entries |= self.entries
        other._read_only |= self._read_only
        return other

    def exposed(self, path: str) -> bool:
        """Whether the sandbox could change `path`, given what is protected so far."""
        is_open = within_any(path, self.writable)
        return is_open and self._read_only.isdisjoint((path, *ancestors(path)))

    def add(self, entry: Entry) -> None:
        self.entries[entry] = None
        if entry.effect is Effect.PROTECT and not entry.loose:
            self._read_only.add(entry.path)

    def keep(self, path: str) -> str:
        """Protect what `path` leads to, and the links on the way. Returns the real path."""
        real = self.keep_links(path)
        self.add(Entry(real, Effect.PROTECT, self.origin))
        return real

    def keep_links(self, path: str) -> str:
        """Have the links on the way to `path` restored at the end. Returns the real path."""
        if self._is_real(path):
            return path
        with suppress(OSError):  # A loop or a closed folder leads to nothing that needs keeping.
            for link, status in visited(path):
                if status and stat.S_ISLNK(status.st_mode) and self.exposed(link):
                    self.add(Entry(link, Effect.RESTORE, self.origin, os.readlink(link)))
        return os.path.realpath(path)

    def _is_real(self, path: str) -> bool:
        """A shortcut for the thousands of paths in submodules, which share their folders."""
        folder, _, name = path.rpartition("/")
        if folder not in self._real_folders:
            if os.path.realpath(folder) != folder:
                return False
            self._real_folders.add(folder)
        return name not in ("", ".", "..") and not os.path.islink(path)

    def reserve(self, path: str, text: bytes | None = None) -> None:
        """Protect a file (or with no `text`, a folder) that is dangerous to create as well."""
        real = self.keep_links(path)
        exposed = self.exposed(real)
        if exposed and not os.path.lexists(os.path.dirname(real)):
            self.add(Entry(real, Effect.PROTECT, self.origin))
            while not os.path.lexists(parent := os.path.dirname(real)):
                real, text = parent, None
        if exposed:
            self.add(Entry(real, Effect.PROTECT, self.origin, text=text, stub=True))
        elif real not in self._read_only:
            self.add(Entry(real, Effect.PROTECT, self.origin))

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
            self.add(Entry(path, Effect.RESTORE, self.origin))
