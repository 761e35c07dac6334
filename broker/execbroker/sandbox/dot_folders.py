"""The dot folders that tools make in the home folder, which are kept for one workspace.

The home folder is read-only in a sandbox. When a command makes `~/.tool` or `~/.config/tool`, the
broker makes a folder in the workspace's store and mounts it there. No sandbox with a grant has it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote, unquote

from msgspec import Struct

from ..base import locations
from ..base.paths import ancestors, within_any

MOST = 200  # Each takes a mount at every start.


class DotFolders(Struct, frozen=True):
    store: str
    """It has each folder under its path, percent-encoded. No sandbox sees the store itself."""
    home: str
    parents: tuple[str, ...]
    """The XDG folders, in which a name needs no dot. They exist in every sandbox."""
    spared: tuple[str, ...]
    """The user's folders that a tool can do without, such as ~/.cache."""
    installs: tuple[str, ...]
    """Where tools are known to install, such as ~/go/bin."""
    barred: tuple[str, ...]
    """execbroker's own folders, which may not exist yet."""

    @classmethod
    def of_user(cls, store: str, installs: Iterable[str], remade: Iterable[str]) -> DotFolders:
        real = {
            name: os.path.realpath(locations.xdg_folder(name)) for name in locations.XDG_FOLDERS
        }
        home = os.path.realpath(os.path.expanduser("~"))
        own = tuple(path for path in installs if path.startswith(f"{home}/"))
        barred = tuple(f"{folder}/execbroker" for folder in real.values())
        spared = (real["XDG_CACHE_HOME"], *remade)
        return cls(store, home, tuple(real.values()), spared, own, barred)

    def covers(self, path: str) -> bool:
        """Whether `path` lies where tools keep their own files."""
        is_dotted = path.startswith(f"{self.home}/.") or within_any(
            path, (*self.parents, *self.installs)
        )
        return is_dotted and not within_any(path, self.barred)

    def is_free(self, folder: str) -> bool:
        """Whether a new folder may stand there, and so hides nothing that matters."""
        if not os.path.lexists(folder):
            return self.covers(folder)
        return self.covers(folder) and within_any(folder, self.spared) and os.path.isdir(folder)

    def may_hold(self, path: str) -> bool:
        """Whether a sandbox could have a file of its own at `path`, if that is closed."""
        way = [each for each in (path, *ancestors(path)) if self.covers(each)]
        return any(self.is_free(each) or os.path.lexists(self.source(each)) for each in way)

    def source(self, folder: str) -> str:
        return f"{self.store}/{quote(folder, safe='', errors='surrogateescape')}"

    def in_force(self) -> list[str]:
        """The workspace's folders, less those that the user has made since."""
        return list(filter(self.is_free, self.existing()))

    def existing(self) -> list[str]:
        with suppress(OSError):
            names = sorted(os.listdir(self.store))[:MOST]
            return [unquote(name, errors="surrogateescape") for name in names]
        return []
