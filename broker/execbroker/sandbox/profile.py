"""What a sandbox may touch, described in the same way for every backend."""

from __future__ import annotations

import os
from collections.abc import Callable
from enum import Enum

from msgspec import Struct, field
from msgspec.structs import replace

from ..base.paths import ancestors, within, within_any
from .patterns import Pattern
from .protection import Protection
from .workspace import Workspace

PRIVATE = ("/tmp", "/proc", "/dev")
VAR_TMP = "/var/tmp"


class Access(Enum):
    READ = "read"
    WRITE = "write"
    HIDDEN = "hidden"
    PRIVATE = "private"  # the sandbox has one of its own
    OVERLAID = "overlaid"  # it reads the machine's files, and its changes go elsewhere


class Overlay(Struct, frozen=True):
    """One of the user's folders, with the workspace's changes laid over it."""

    real: str
    folder: str
    """Where the changes are kept."""
    covered: tuple[str, ...]
    """The paths in it that have mounts of their own: read-only, unless the profile says more."""
    masked: tuple[str, ...]
    """The hidden paths further down, which the overlay itself leaves out."""
    installs: bool = False
    """Whether it is for installed programs, and not a cache. No sandbox with a grant has it."""

    def takes(self, path: str) -> bool:
        """Whether a change to `path` lands in this overlay."""
        covered = (f"{self.real}/{name}" for name in self.covered)
        return within(path, self.real) and not within_any(path, covered)


class Bind(Struct, frozen=True):
    """A file or folder of the machine that a sandbox has at some path. Only bubblewrap has them."""

    source: str
    writable: bool


class Profile(Struct, frozen=True):
    """Every path is absolute and real. The nearest enclosing entry decides; the rest is read-only.

    Widen one with `msgspec.structs.replace`.
    """

    workspace: Workspace
    writable: tuple[str, ...] = ()
    # Protected paths inside the writable folders. Their ancestors cannot be renamed.
    read_only: tuple[str, ...] = ()
    # Those of them whose ancestors can, since a pin would get in the way of ordinary work.
    loose: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    # Readable even under a hidden or private folder.
    visible: tuple[str, ...] = ()
    # Sockets outside the sandbox that accept connections from inside.
    sockets: tuple[str, ...] = ()
    network: bool = False
    # What the sandbox's commands must find in their environment.
    env: dict[str, str] = field(default_factory=dict)
    # Read-only paths to create if they are missing: a file's text, or None for a folder.
    stubs: dict[str, str | None] = field(default_factory=dict)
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
    # What the administrator hides, and what the administrator protects. No grant lifts either.
    fixed_hidden: tuple[str, ...] = ()
    fixed_protected: tuple[str, ...] = ()
    # Returns the rules files that reloads have brought since this profile was made.
    gained: Callable[[], tuple[str, ...]] = tuple
    # Those of `read_only` that the user's settings name.
    protected: tuple[str, ...] = ()
    # The settings' own patterns, for the paths that appear later.
    protect: tuple[Pattern, ...] = ()
    hide: tuple[Pattern, ...] = ()
    devices: tuple[str, ...] = ()
    # What a hidden settings file appears to hold, and where a copy of that is, if one is needed.
    texts: dict[str, bytes] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    # /tmp and /var/tmp, each with the session's folder that takes its place, and their anchors.
    temporary: dict[str, str] = field(default_factory=dict)
    anchors: tuple[str, ...] = ()
    # The workspace's plain cache folder, and the variables that lead tools to their caches.
    cache: str = ""
    cache_env: dict[str, str] = field(default_factory=dict)
    # The overlaid folders, and a descriptor of the namespace in which they are mounted.
    overlays: tuple[Overlay, ...] = ()
    namespace: int = -1
    # What is mounted at these paths, whatever the other fields say of them.
    binds: dict[str, Bind] = field(default_factory=dict)
    # Whether all that no entry names is hidden, where it would be read-only.
    isolated: bool = False
    # Whether the keeper stops every command of the sandbox at its file changes.
    stops: bool = False

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """`variables`, with what the sandbox's commands must find among them."""
        env = variables | self.env | self.cache_env
        if "MAVEN_OPTS" in self.cache_env and "MAVEN_OPTS" in variables:
            env["MAVEN_OPTS"] = f"{variables['MAVEN_OPTS']} {self.cache_env['MAVEN_OPTS']}"
        return env

    def outside(self, path: str) -> str:
        """Where the machine has what the sandbox has at `path`."""
        for folder, bind in self.binds.items():
            if within(path, folder) and not within_any(path, self.workspace.folders):
                return bind.source + path.removeprefix(folder)
        for folder, own in self.temporary.items():
            if within(path, folder) and not any(within(path, top) for top in self.anchors):
                return own + path.removeprefix(folder)
        return path

    def newly_hidden(self) -> tuple[str, ...]:
        """What `hide` fits by now, unless it is hidden already or a grant names it."""
        found = {path for pattern in self.hide for path in pattern.existing(self.writable)}
        known = (*self.hidden, *self.visible, *self.writable, *self.sockets, "/", *PRIVATE)
        return tuple(sorted(found.difference(known)))

    def current(self) -> Profile:
        """This profile, with the submodules, hooks and hidden files added since it was made."""
        if new := self.newly_hidden():
            return replace(self, hidden=(*self.hidden, *new)).current()
        if gained := tuple(path for path in self.gained() if path not in self.sealed):
            read_only, sealed = (*self.read_only, *gained), (*self.sealed, *gained)
            return replace(self, read_only=read_only, sealed=sealed).current()
        if self.git is None:
            return self
        found = self.git()
        return replace(
            self,
            read_only=tuple(dict.fromkeys(self.read_only) | found.read_only | found.loose),
            loose=tuple(found.loose.keys() - found.read_only.keys()),
            stubs=found.stubs | self.stubs,
            restored=found.restored | self.restored,
        )

    def layout(self) -> dict[str, Access]:
        """Each path where access changes, parents first."""
        wanted = dict.fromkeys((*PRIVATE, *self.temporary), Access.PRIVATE)
        wanted |= dict.fromkeys(self.writable, Access.WRITE)
        wanted |= dict.fromkeys(self.read_only, Access.READ)
        wanted |= dict.fromkeys(self.hidden, Access.HIDDEN)
        shown = {*self.visible, *self.sockets}
        if not self.isolated:
            shown.update(t for t in self.anchors if within(t, VAR_TMP) and t not in self.hidden)
        overlaid = {overlay.real for overlay in self.overlays}
        covered = {f"{each.real}/{name}": each for each in self.overlays for name in each.covered}
        for path, overlay in covered.items():
            if within(self.cache, path) and not overlay.installs:
                wanted[path] = Access.HIDDEN
            elif path not in self.hidden:
                shown.add(path)
        layout = {"/": Access.HIDDEN if self.isolated else Access.READ}
        for path in sorted({*wanted, *shown, *overlaid}):
            above, access = access_at(layout, path), wanted.get(path)
            if path in overlaid:
                layout[path] = Access.OVERLAID
                continue
            if path in shown and access is not Access.WRITE:
                if above in (Access.HIDDEN, Access.PRIVATE, Access.OVERLAID):
                    layout[path] = Access.READ
                    continue
                if access is Access.HIDDEN:
                    continue
            if access is Access.READ and above is not Access.WRITE:
                continue  # protecting a file must not uncover it
            if access is Access.HIDDEN and above is Access.PRIVATE:
                continue
            if (
                above is Access.OVERLAID
                and os.path.dirname(path) not in layout
                and path not in covered
            ):
                continue  # The overlay masks it.
            if access is not None and access is not above:
                layout[path] = access
        return layout


def access_at(layout: dict[str, Access], path: str) -> Access:
    return layout.get(path) or next(layout[up] for up in ancestors(path) if up in layout)
