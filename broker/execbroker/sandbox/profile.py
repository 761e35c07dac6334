"""What a sandbox may touch, described in the same way for every backend."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum

from msgspec import Struct, field
from msgspec.structs import replace

from ..base.paths import ancestors
from .protection import Protection
from .workspace import Workspace

PRIVATE = ("/tmp", "/proc", "/dev")


class Access(Enum):
    READ = "read"
    WRITE = "write"
    HIDDEN = "hidden"
    PRIVATE = "private"  # the sandbox has one of its own


class Profile(Struct, frozen=True):
    """Every path is absolute and real. The nearest enclosing entry decides; the rest is read-only.

    Widen one with `msgspec.structs.replace`.
    """

    workspace: Workspace
    writable: tuple[str, ...] = ()
    # Protected paths inside the writable folders. Their ancestors cannot be renamed.
    read_only: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    # Readable even under a hidden or private folder.
    visible: tuple[str, ...] = ()
    # Sockets outside the sandbox that accept connections from inside.
    sockets: tuple[str, ...] = ()
    network: bool = False
    # What the sandbox's commands must find in their environment.
    env: dict[str, str] = field(default_factory=dict)
    # Read-only paths to create if they are missing: a file's text, or None for a folder.
    placeholders: dict[str, str | None] = field(default_factory=dict)
    # Paths that cannot be mounted, and so are put back at the end: a link's target, or None for
    # a path that must not exist.
    restored: dict[str, str | None] = field(default_factory=dict)
    # Links to make again where the sandbox has a folder of its own, with their targets.
    links: dict[str, str] = field(default_factory=dict)
    # execbroker's own paths. No grant makes `sealed` writable, or `secret` readable.
    sealed: tuple[str, ...] = ()
    secret: tuple[str, ...] = ()
    # The same paths as execbroker spells them, links included.
    routes: tuple[str, ...] = ()
    # Returns what git needs protected by now. The result is a new object only after a change.
    git: Callable[[], Protection] | None = None
    # Returns the rules files that reloads have brought since this profile was made.
    gained: Callable[[], tuple[str, ...]] = tuple

    def current(self) -> Profile:
        """This profile, with the submodules, worktrees and hooks added since it was made."""
        if gained := tuple(path for path in self.gained() if path not in self.sealed):
            read_only, sealed = (*self.read_only, *gained), (*self.sealed, *gained)
            return replace(self, read_only=read_only, sealed=sealed).current()
        if self.git is None:
            return self
        found = self.git()
        return replace(
            self,
            read_only=tuple(dict.fromkeys(self.read_only) | found.read_only),
            placeholders=found.placeholders | self.placeholders,
            restored=found.restored | self.restored,
        )

    def layout(self) -> dict[str, Access]:
        """Each path where access changes, parents first."""
        wanted = dict.fromkeys(PRIVATE, Access.PRIVATE)
        wanted |= dict.fromkeys(self.writable, Access.WRITE)
        wanted |= dict.fromkeys(self.read_only, Access.READ)
        wanted |= dict.fromkeys(self.hidden, Access.HIDDEN)
        shown = {*self.visible, *self.sockets}
        layout = {"/": Access.READ}
        for path in sorted({*wanted, *shown}):
            above, access = access_at(layout, path), wanted.get(path)
            if path in shown and access is not Access.WRITE:
                if above in (Access.HIDDEN, Access.PRIVATE):
                    layout[path] = Access.READ
                    continue
                if access is Access.HIDDEN:
                    continue
            if access is Access.READ and above is not Access.WRITE:
                continue  # protecting a file must not uncover it
            if access is Access.HIDDEN and above is Access.PRIVATE:
                continue
            if access is not None and access is not above:
                layout[path] = access
        return layout


def access_at(layout: dict[str, Access], path: str) -> Access:
    return layout.get(path) or next(layout[up] for up in ancestors(path) if up in layout)
