"""The one gate through which a path gets opened for a tool. It refuses what must stay closed."""

from __future__ import annotations

import os
import stat

from ...base import locations
from ...base.paths import ancestors, homes
from ..cache_owners import EarlierWorkspaces
from ..entries import Effect, Entry, Origin
from ..table import PathTable
from .record import Places

_MOST_LINKED = 200  # in one folder, as each needs a mount
_MAX_LINKS = 40  # the kernel's limit for one lookup
# Many programs, or the user's documents, share each of these.
_SHARED_IN_HOME = """.cache .config .local .local/share .local/state .local/opt .var .var/app snap
    Desktop Documents Downloads"""
_SHARED = "/home /media /mnt /run /srv /tmp /var /var/lib /var/tmp"


class Opening:
    """Collects the entries, and the links that lead to them."""

    def __init__(self, table: PathTable) -> None:
        self.table = table
        self.homes = homes()
        self.places = Places(list(dict.fromkeys([*_named_home(), *self.homes])))
        self.links: dict[str, str] = {}
        self.shown: dict[str, str] = {}
        """Why each path is open."""
        self.hidden: dict[str, Entry] = {}
        own = os.path.realpath(locations.cache_dir())
        self._writable = tuple(f"{path}/" for path in (*table.writable, own))
        self._earlier = EarlierWorkspaces()
        self._folders: dict[str, tuple[str | None, dict[str, str]]] = {"": ("", {})}
        shared = [f"{home}/{name}" for home in self.homes for name in _SHARED_IN_HOME.split()]
        shared += map(locations.xdg_folder, locations.XDG_FOLDERS)
        shared += (*self.homes, *_SHARED.split(), os.environ.get("XDG_RUNTIME_DIR") or "/")
        real = {self._walk(path, 0)[0] or "/" for path in shared if path[:1] == "/"}
        self.shared = real | {above for path in real for above in ancestors(path)}
        """The folders that are opened only entry by entry."""

    def resolve(self, path: str) -> str | None:
        """The real path, or None if a sandbox can write any part of the way there."""
        return self._walk(path, 0)[0] if path[:1] == "/" and "\0" not in path else None

    def reach(self, path: str) -> str | None:
        """The same, and the sandbox gets the links on the way, as far as a writable folder."""
        if path[:1] != "/" or "\0" in path:
            return None
        real, links = self._walk(path, 0)
        for link, text in links.items():
            hider = self.table.lookup(link).hidden_by
            if hider and hider.origin is not Origin.SYSTEM:  # fnm has its links in /run.
                return None
            self.links[link] = text
        return real

    def _walk(self, path: str, depth: int) -> tuple[str | None, dict[str, str]]:
        if path in self._folders:
            return self._folders[path]
        parent, _, name = path.rpartition("/")
        real, links = self._walk(parent, depth)
        if real is None or name in ("", "."):
            return real, links
        folder, real = real, real.rpartition("/")[0] if name == ".." else f"{real}/{name}"
        if f"{real}/".startswith(self._writable) or depth > _MAX_LINKS:
            return None, links
        try:
            text = os.readlink(real)
        except OSError:
            pass
        else:
            links = links | {real: text}
            real, further = self._walk(text if text[0] == "/" else f"{folder}/{text}", depth + 1)
            if self._earlier.may_lead(folder, real):
                links |= further
            else:
                real = None
        self._folders[path] = real, links
        return real, links

    def may_name(self, file: str, path: str) -> bool:
        """Whether the text of the real `file` can be a reason to open `path`."""
        return self._earlier.may_lead(os.path.dirname(file), self.resolve(path))

    def reason(self, real: str) -> str | None:
        """Why a path has been opened here, by itself or with a folder above it."""
        while real and real not in self.shown:
            real = real.rpartition("/")[0]
        return self.shown.get(real)

    def is_closed(self, real: str) -> bool:
        """Whether a path still needs an entry, and may have one."""
        return not self.reason(real) and self.table.lookup(real).is_unopened

    def show(self, path: str, why: str) -> str | None:
        """Open a folder or a file read-only. Returns its real path, unless it is refused."""
        real = self.reach(path)
        if not real or real in self.shared or self.table.lookup(real).hidden_by:
            return None
        if self.is_closed(real):
            try:
                mode = os.stat(real).st_mode
            except OSError:
                return None
            if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
                return None
            self.shown[real] = why
        return real

    def show_with_links(self, path: str, why: str) -> None:
        """The same, and what the entries of a folder link to, as into a dotfiles repository."""
        if real := self.show(path, why):
            for name in sorted(self.places.names(real) or ())[:_MOST_LINKED]:
                if os.path.islink(link := f"{real}/{name}"):
                    self.show(link, f"linked from {self.short(link)}")

    def hide(self, real: str, why: str) -> None:
        """Take a name out of an open folder. In an overlay, the tool can make its own there."""
        if not self.table.lookup(real).hidden_by and self.resolve(real) == real:
            is_absent = not os.path.exists(real)
            self.hidden[real] = Entry(real, Effect.HIDE, Origin.TOOL, why=why, masked=is_absent)

    def short(self, path: str) -> str:
        """The path as a reason gives it."""
        home = next((home for home in self.homes if path.startswith(f"{home}/")), None)
        return f"~{path.removeprefix(home)}" if home else path

    def entries(self) -> list[Entry]:
        tops = (path for path in self.shown if not self.reason(path.rpartition("/")[0]))
        shown = [Entry(path, Effect.SHOW, Origin.TOOL, why=self.shown[path]) for path in tops]
        return [*shown, *self.hidden.values()]


def _named_home() -> list[str]:
    """HOME as it is spelled, since the links on the way there are needed too."""
    home = os.environ.get("HOME", "").rstrip("/")
    return [home] if os.path.isabs(home) else []
