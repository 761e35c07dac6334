"""The table of paths. `PathTable.lookup` says what a path is to a sandbox, and why."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import cached_property
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ..base.paths import within
from .entries import Effect, Entry, Origin, firmest
from .patterns import Pattern
from .protected_names import has_protected_name
from .workspace import Workspace

PRIVATE = ("/tmp", "/proc", "/dev")
"""Each sandbox has its own of these."""


class Access(Enum):
    READ = "read"
    WRITE = "write"
    HIDDEN = "hidden"  # It is closed or hidden, and gives "Permission denied".
    PRIVATE = "private"  # The sandbox has one of its own.
    OVERLAID = "overlaid"  # It reads the machine's files, and its changes go elsewhere.


class Names(Struct, frozen=True):
    """What protects a path by its name alone, so that one which appears later is covered."""

    workspace: Workspace
    patterns: Mapping[Pattern, Origin] = {}
    """Those of `paths.protect`."""

    @property
    def head(self) -> str | None:
        """With a HEAD of its own, the workspace is a bare repository as soon as .git is spoiled."""
        root, common = self.workspace.root, self.workspace.git_common_dir
        return f"{root}/HEAD" if common and common != root else None

    def guard(self, path: str) -> Entry | None:
        if origins := [origin for each, origin in self.patterns.items() if each.covers(path)]:
            return Entry(path, Effect.GUARD, min(origins))
        if path == self.head:
            return Entry(path, Effect.GUARD, Origin.GIT)
        for folder in self.workspace.folders:
            if within(path, folder):
                # The name of any other folder counts too, since that may be `.git`.
                top = folder if folder == self.workspace.root else os.path.dirname(folder)
                is_named = has_protected_name(path, top)
                return Entry(path, Effect.GUARD, Origin.PROJECT) if is_named else None
        return None


class PathStatus(Struct, frozen=True):
    """What `path` is to a sandbox. A writable folder ends the effect of the entries above it."""

    path: str
    access: Access
    """What the mounts allow."""
    mount: str
    """The path at which this access begins."""
    names: Names
    source: str = ""
    """What is mounted there, unless that is the machine's own file or a new, empty one."""
    opened_by: Entry | None = None
    """The nearest writable folder."""
    hidden_by: Entry | None = None
    listed_by: Entry | None = None
    """What protects it, apart from its name."""

    @property
    def is_unopened(self) -> bool:
        """Whether it is closed only because nothing opens it, so that `--read` would."""
        return self.access is Access.HIDDEN and self.hidden_by is None

    @property
    def protected_by(self) -> Entry | None:
        return firmest(self.listed_by, self.names.guard(self.path))

    @property
    def closed_by(self) -> Entry | None:
        """The firmest reason why a sandbox may not write it."""
        return firmest(self.protected_by, self.hidden_by)

    @property
    def on_machine(self) -> str:
        """Where the machine has what the sandbox has at `path`."""
        is_elsewhere = self.source and self.access is not Access.OVERLAID
        return self.source + self.path.removeprefix(self.mount) if is_elsewhere else self.path


class Finder(Protocol):
    """Finds entries anew while a session runs. The result is a new object only after a change."""

    def current(self) -> tuple[Entry, ...]:
        """This can be slow."""

    def if_unchanged(self) -> tuple[Entry, ...] | None:
        """The last result, if a quick look shows that it still holds."""

    def set_writable(self, folders: tuple[str, ...]) -> None:
        """From now on, these are the folders that the session's sandbox can write."""


_Found = tuple[tuple[Entry, ...] | None, tuple[str, ...]]


@dataclasses.dataclass(eq=False)
class PathTable:
    """The nearest entries decide. A table never changes."""

    names: Names
    entries: tuple[Entry, ...] = ()
    isolated: bool = False
    """Whether a closed path may be the workspace of a session that must stay unknown."""
    # The next three yield the entries that `current` adds.
    hide: Mapping[Pattern, Origin] = dataclasses.field(default_factory=dict)
    git: Finder | None = None
    rules_files: Callable[[], tuple[str, ...]] = tuple
    follow_config: Callable[[str], object] = str
    """Has `git` protect what the config of one more working tree names."""

    def __post_init__(self) -> None:
        self._newer: tuple[_Found, PathTable | None] = ((None, ()), None)
        self._searching = threading.Lock()

    @classmethod
    def of_writable(cls, folders: Iterable[str]) -> PathTable:
        """For a sandbox of which only the writable folders are known."""
        entries = [Entry(path, Effect.PRIVATE, Origin.SYSTEM) for path in PRIVATE]
        entries += (Entry(path, Effect.WRITE, Origin.SESSION) for path in folders)
        return cls(Names(Workspace("")), tuple(entries))

    def lookup(self, path: str) -> PathStatus:
        """What the absolute, real `path` is to the sandbox, and why."""
        return replace(_nearest(self._statuses, path), path=path)

    @cached_property
    def layout(self) -> Mapping[str, Access]:
        """Each path that needs a mount of its own, parents first."""
        return {path: each.access for path, each in self._statuses.items() if each.mount == path}

    @cached_property
    def _statuses(self) -> dict[str, PathStatus]:
        by_path: dict[str, list[Entry]] = {}
        for entry in self.entries:
            by_path.setdefault(entry.path, []).append(entry)
        statuses = {"/": PathStatus("/", Access.READ, "/", self.names)}
        for path in sorted(by_path):
            statuses[path] = _resolve(_nearest(statuses, path), path, by_path[path])
        return statuses

    def select(self, *effects: Effect, origin: Origin | None = None) -> list[Entry]:
        found = [entry for entry in self.entries if entry.effect in effects]
        return found if origin is None else [entry for entry in found if entry.origin is origin]

    def paths(self, *effects: Effect, origin: Origin | None = None) -> tuple[str, ...]:
        return tuple(dict.fromkeys(entry.path for entry in self.select(*effects, origin=origin)))

    @cached_property
    def writable(self) -> tuple[str, ...]:
        """The writable folders themselves, without regard to what is closed inside them."""
        return self.paths(Effect.WRITE)

    @cached_property
    def named_shown(self) -> tuple[str, ...]:
        """The paths that are shown because something has named them."""
        shown = self.select(Effect.SHOW, Effect.SOCKET)
        return tuple(entry.path for entry in shown if not entry.origin.is_incidental)

    @cached_property
    def texts(self) -> dict[str, bytes]:
        """What the hidden settings files appear to hold."""
        return {each.path: each.text for each in self.select(Effect.HIDE) if each.text is not None}

    @cached_property
    def stubs(self) -> dict[str, bytes | None]:
        return {entry.path: entry.text for entry in self.entries if entry.stub}

    @cached_property
    def loose(self) -> set[str]:
        protecting = self.select(Effect.PROTECT)
        pinned = {entry.path for entry in protecting if not entry.loose}
        return {entry.path for entry in protecting} - pinned

    def changed(
        self, add: Iterable[Entry] = (), drop: Callable[[Entry], bool] | None = None
    ) -> PathTable:
        """A table without the entries that `drop` chooses, and with those of `add`."""
        kept = self.entries if drop is None else [each for each in self.entries if not drop(each)]
        entries = tuple(dict.fromkeys((*kept, *add)))
        return dataclasses.replace(self, entries=entries)

    @property
    def latest(self) -> PathTable:
        """The last result of `current`."""
        return self._newer[1] or self

    def is_current(self) -> bool:
        """Whether `current` would find nothing new. This is quick, and doubt means no."""
        git = self.git.if_unchanged() if self.git else ()
        return not self.hide and git is not None and (git, self.rules_files()) == self._newer[0]

    def current(self) -> PathTable:
        """This table, with the submodules, hooks, rules and hidden files that have appeared.

        It can be slow. The result is a new object only if it has a new entry.
        """
        with self._searching:  # Otherwise a slow search could replace the result of a later one.
            seen, table = self._newer[0], self.latest
            git, files = found = self.git.current() if self.git else (), self.rules_files()
            new = self._newly_hidden(table)
            if found != seen:
                known = set(table.entries)
                new += (each for each in (*git, *map(self._rules_file, files)) if each not in known)
            self._newer = found, table.changed(new) if new else self._newer[1]
            return self.latest

    def _rules_file(self, path: str) -> Entry:
        is_projects = within(path, f"{self.names.workspace.root}/.execbroker")
        origin = Origin.PROJECT_RULES if is_projects else Origin.EXECBROKER
        return Entry(path, Effect.PROTECT, origin)

    def _newly_hidden(self, table: PathTable) -> list[Entry]:
        """What `paths.hide` fits by now, unless it is hidden already or a grant names it."""
        if not self.hide:
            return []
        known = {*table.paths(Effect.HIDE, Effect.WRITE), *table.named_shown, "/", *PRIVATE}
        return [
            Entry(path, Effect.HIDE, origin)
            for pattern, origin in self.hide.items()
            for path in pattern.existing(self.writable)
            if path not in known
        ]


def _nearest(statuses: Mapping[str, PathStatus], path: str) -> PathStatus:
    while path not in statuses:
        path = path.rpartition("/")[0] or "/"
    return statuses[path]


def _uncovers(show: Entry, above: PathStatus) -> bool:
    if above.access is Access.OVERLAID:  # It is readable already, and is to stay writable.
        return show.origin is not Origin.TOOL
    return not (show.origin.is_incidental and above.hidden_by)


def _resolve(above: PathStatus, path: str, entries: list[Entry]) -> PathStatus:
    """The status of `path`, from its own entries and the status of the folder above it."""
    here: dict[Effect, Entry | None] = {}
    for entry in entries:
        here[entry.effect] = firmest(here.get(entry.effect), entry)
    write, hide, protect = here.get(Effect.WRITE), here.get(Effect.HIDE), here.get(Effect.PROTECT)
    show = here.get(Effect.SOCKET) or here.get(Effect.SHOW)
    access, source = above.access, ""
    if own := here.get(Effect.PRIVATE) or here.get(Effect.OVERLAY):
        access = Access.PRIVATE if own.effect is Effect.PRIVATE else Access.OVERLAID
        source = own.source
    elif hide and (not show or show.origin.is_incidental):
        if access is not Access.PRIVATE and not any(entry.masked for entry in entries):
            access = Access.HIDDEN
    elif write or access is Access.WRITE:
        access = Access.READ if protect else Access.WRITE
        source = show.source if show and protect else ""
    elif show and _uncovers(show, above):
        access, source = Access.READ, show.source
    elif Effect.CLOSE in here:
        access = Access.HIDDEN
    is_mount = access is not above.access or bool(source)
    hidden_by, listed_by = (None, None) if write else (above.hidden_by, above.listed_by)
    return PathStatus(
        path,
        access,
        mount=path if is_mount else above.mount,
        names=above.names,
        source=source if is_mount else above.source,
        opened_by=write or above.opened_by,
        hidden_by=firmest(hidden_by, hide),
        listed_by=firmest(listed_by, protect, here.get(Effect.GUARD), here.get(Effect.RESTORE)),
    )
