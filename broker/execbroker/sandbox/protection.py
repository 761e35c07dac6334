"""Working out which paths must stay as they are inside the writable folders."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from ..base.paths import lookup, within_any


class Protection:
    """Collects the `read_only`, `placeholders` and `restored` fields of a profile."""

    def __init__(self, writable: tuple[str, ...]) -> None:
        self.writable = writable
        self.read_only: dict[str, None] = {}
        self.placeholders: dict[str, str | None] = {}
        self.restored: dict[str, str | None] = {}

    def exposed(self, path: str) -> bool:
        return within_any(path, self.writable) and not within_any(path, self.read_only)

    def keep(self, path: str) -> str:
        """Protect what `path` leads to, and the links on the way. Returns the real path."""
        self.keep_links(path)
        real = os.path.realpath(path)
        self.read_only[real] = None
        return real

    def keep_links(self, path: str) -> None:
        with suppress(OSError):  # a loop or a closed folder leads to nothing that needs keeping
            for entry, status in lookup(path):
                if status and stat.S_ISLNK(status.st_mode) and self.exposed(entry):
                    self.restored[entry] = os.readlink(entry)

    def reserve(self, path: str, text: str | None = None) -> None:
        """Protect a file (or with no `text`, a folder) that is dangerous to create as well."""
        exposed = self.exposed(os.path.realpath(path))
        real = self.keep(path)
        if not exposed:
            return
        while not os.path.lexists(parent := os.path.dirname(real)):
            real, text = parent, None
        self.read_only[real] = None
        self.placeholders[real] = text

    def reserve_folder(self, path: str) -> None:
        """Protect a folder, and what the links in it lead to."""
        self.reserve(path)
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink() and not entry.is_dir():
                    self.keep(entry.path)

    def forbid(self, path: str) -> None:
        """For a file that must not appear, where even a placeholder would do harm."""
        if os.path.lexists(path):
            self.keep(path)
        elif self.exposed(path):
            self.restored[path] = None
