"""What a sandbox may touch, described in the same way for every backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from ..base.paths import within, within_any
from .dot_folders import DotFolders
from .entries import Effect, Entry, Origin
from .table import PathTable
from .workspace import Workspace


class Overlay(Struct, frozen=True):
    """One of the user's folders, with the workspace's changes laid over it."""

    real: str
    folder: str
    """Where the changes are kept."""
    covered: tuple[str, ...]
    """The paths in it that have mounts of their own: read-only, unless the table says more."""
    masked: tuple[str, ...]
    """The hidden paths further down, which the overlay itself leaves out."""
    installs: bool = False
    """Whether it is for installed programs, and not a cache. No sandbox with a grant has it."""

    def takes(self, path: str) -> bool:
        """Whether a change to `path` lands in this overlay."""
        covered = (f"{self.real}/{name}" for name in self.covered)
        return within(path, self.real) and not within_any(path, covered)

    def entries(self, cache: str) -> Iterator[Entry]:
        yield Entry(self.real, Effect.OVERLAY, Origin.OVERLAY, f"{self.folder}/view")
        for path in (f"{self.real}/{name}" for name in self.covered):
            # The folder around the workspace's `cache` holds those of other workspaces.
            hides = within(cache, path) and not self.installs
            yield Entry(path, Effect.HIDE if hides else Effect.SHOW, Origin.OVERLAY)
        for name in self.masked:
            yield Entry(f"{self.real}/{name}", Effect.HIDE, Origin.OVERLAY, masked=True)


class ToolFiles(Struct, frozen=True):
    """The settings files of the user's tools, as a sandbox reads them when its session starts."""

    texts: dict[str, bytes] = {}
    above_workspace: frozenset[str] = frozenset()
    """Those in a folder above the workspace, which may once have been a workspace itself."""


class Profile(Struct, frozen=True):
    """The table of paths, and what else a backend needs to start a sandbox."""

    paths: PathTable
    network: bool = False
    env: dict[str, str] = {}
    """What the sandbox's commands must find in their environment."""
    cache: str = ""
    """The workspace's plain cache folder."""
    cache_env: dict[str, str] = {}
    """The variables that lead tools to their caches."""
    copies: dict[str, str] = {}
    """Where a copy of each hidden settings file's text is, if the backend cannot mount that."""
    tool_files: ToolFiles = field(default_factory=ToolFiles)
    links: dict[str, str] = {}
    """Links to make again where the sandbox has a folder of its own, with their targets."""
    routes: tuple[str, ...] = ()
    """execbroker's own paths as it spells them, links included."""
    devices: tuple[str, ...] = ()
    anchors: tuple[str, ...] = ()
    """The entries of /tmp and /var/tmp that must be mount points, as temporary.py explains."""
    overlays: tuple[Overlay, ...] = ()
    namespace: int = -1
    """A descriptor of the namespace in which the overlays are mounted."""
    dot_folders: DotFolders | None = None
    """Where tools may make folders of their own in the home folder, if they may."""
    certificates: dict[str, str] = {}
    """The paths at which it finds the broker's authority, each with what is mounted there."""
    stops: bool = False
    """Whether the keeper stops every command of the sandbox at its file changes."""

    @property
    def workspace(self) -> Workspace:
        return self.paths.names.workspace

    @property
    def installs(self) -> list[Overlay]:
        return [overlay for overlay in self.overlays if overlay.installs]

    def changed(
        self, add: Iterable[Entry] = (), drop: Callable[[Entry], bool] | None = None
    ) -> Profile:
        return replace(self, paths=self.paths.changed(add, drop))

    def with_overlays(self, overlays: Iterable[Overlay]) -> Profile:
        if (overlays := tuple(overlays)) == self.overlays:
            return self
        entries = (entry for overlay in overlays for entry in overlay.entries(self.cache))
        changed = self.changed(entries, drop=lambda entry: entry.origin is Origin.OVERLAY)
        return replace(changed, overlays=overlays)

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """`variables`, with what the sandbox's commands must find among them."""
        env = variables | self.env | self.cache_env
        if "MAVEN_OPTS" in self.cache_env and "MAVEN_OPTS" in variables:
            env["MAVEN_OPTS"] = f"{variables['MAVEN_OPTS']} {self.cache_env['MAVEN_OPTS']}"
        return env
