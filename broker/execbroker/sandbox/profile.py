"""What a sandbox may touch, in terms that no backend owns."""

from __future__ import annotations

from enum import Enum

from msgspec import Struct, field

from ..base.paths import ancestors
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
    # Holes in what is writable. Their ancestors cannot be renamed.
    read_only: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    # Readable even under a hidden or private folder.
    visible: tuple[str, ...] = ()
    # Host sockets that accept connections from inside.
    sockets: tuple[str, ...] = ()
    network: bool = False
    # What the sandbox's commands must find in their environment.
    env: dict[str, str] = field(default_factory=dict)
    # Read-only paths that need something to stand there: a file's text, or None for a folder.
    placeholders: dict[str, str | None] = field(default_factory=dict)
    # What no mount can hold, and is put back at the end: a link's target, or None for nothing.
    restored: dict[str, str | None] = field(default_factory=dict)
    # Links to make again where the sandbox has a folder of its own, with their targets.
    links: dict[str, str] = field(default_factory=dict)
    # execbroker's own: what no grant makes writable, and what none uncovers.
    sealed: tuple[str, ...] = ()
    secret: tuple[str, ...] = ()
    # The same paths as execbroker spells them, links included.
    routes: tuple[str, ...] = ()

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
