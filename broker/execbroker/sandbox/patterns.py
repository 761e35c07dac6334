"""What `[paths]`, `--read` and `--write` name: the paths that fit now, and those that follow."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ..base import locations
from ..base.paths import visited, within, within_any
from ..base.text import quote
from ..errors import SandboxError
from .cache_owners import EarlierWorkspaces
from .protected_names import DEPENDENCIES
from .scratch import session_folders
from .workspace import Workspace, too_wide


class Pattern(Struct, frozen=True):
    folder: str
    """The real folder that it counts from."""
    parts: tuple[str, ...]

    def covers(self, path: str) -> bool:
        """Whether it fits `path` or a folder above that. Installed packages do not count."""
        names = [name for name in path.removeprefix(self.folder).split("/") if name]
        is_package = any(name in DEPENDENCIES and name not in self.parts for name in names)
        return within(path, self.folder) and not is_package and _begins(names, self.parts)

    def ways(self) -> Iterator[Pattern]:
        """The patterns of the folders that lead to what it fits."""
        ends = (end for end in range(1, len(self.parts)) if self.parts[end - 1] != "**")
        return (Pattern(self.folder, self.parts[:end]) for end in ends)

    def is_way(self, path: str) -> bool:
        """Whether a link at `path` could give another file a path that this fits."""
        above = os.path.dirname(path)
        return any(way.covers(path) and not way.covers(above) for way in self.ways())

    def may_gain(self, folder: str, known: Sequence[str]) -> bool:
        """Whether `existing` could come to yield a path in `folder` that is not `known` yet."""
        if "**" in self.parts or os.path.join(self.folder, *self.parts) in known:
            return False
        names = folder.removeprefix(self.folder).strip("/").split("/")
        leads_there = all(map(fnmatchcase, names, self.parts)) and within(folder, self.folder)
        return leads_there or within(self.folder, folder)

    def loosely(self) -> str:
        """A pattern for fnmatch(3), in which `*` takes slashes too, that fits at least as much."""
        return re.sub(r"(?:\*\*/|\[.*\]|[*?[])+", "*", os.path.join(self.folder, *self.parts))

    def existing(self, writable: Sequence[str]) -> Iterator[str]:
        """The real paths that fit now. A search at any depth would delay each command too long."""
        if "**" in self.parts:
            return
        rest = "/".join(self.parts)
        for name in (rest, *glob.glob(rest, root_dir=self.folder, include_hidden=True)):
            path = os.path.normpath(os.path.join(self.folder, name))
            real = os.path.realpath(path)
            # A sandbox must not choose, by a link, what another one cannot see.
            if os.path.exists(real) and (real == path or not within_any(path, writable)):
                yield real


def _begins(names: Sequence[str], parts: Sequence[str]) -> bool:
    if not parts:
        return True
    if parts[0] == "**":
        return any(_begins(names[skip:], parts[1:]) for skip in range(len(names)))
    fits = bool(names) and (names[0] == parts[0] or fnmatchcase(names[0], parts[0]))
    return fits and _begins(names[1:], parts[1:])


def _absolute(given: str, workspace: Workspace) -> tuple[str, str] | None:
    """The folder that `given` counts from, and the rest. An unset variable gives None."""
    first, _, rest = given.partition("/")
    if variable := re.fullmatch(r"\$(\w+)|\$\{(\w+)\}", first):
        if not (folder := os.environ.get(variable[1] or variable[2])):
            return None
    elif first.startswith("~"):
        folder = os.path.expanduser(first)
    else:
        return (workspace.root, given) if first else ("/", rest.lstrip("/"))
    if not os.path.isabs(folder):
        raise SandboxError(f"[paths] names {quote(given)}, but {quote(first)} is not a full path")
    return folder, rest.lstrip("/")


def with_writable(
    workspace: Workspace,
    settings: Iterable[str],
    given: Iterable[str],
    notify: Callable[[str], None],
) -> Workspace:
    """The workspace with further writable paths. Those `given` count from the current folder."""
    paths = _named(workspace, "write", settings, given, notify)
    real = list(map(os.path.realpath, paths))
    for path in paths:
        if why := _objection(path, (*workspace.folders, *real)):
            raise SandboxError(f"cannot make {quote(path)} writable, as it {why}")
    extra = [path for path in dict.fromkeys(real) if not within_any(path, workspace.folders)]
    return replace(workspace, extra=tuple(extra), spelled=tuple(paths))


def with_readable(
    workspace: Workspace,
    settings: Iterable[str],
    given: Iterable[str],
    notify: Callable[[str], None],
) -> Workspace:
    """The workspace with further readable paths. Add the writable ones first."""
    read: dict[str, None] = {}
    writable = (*workspace.folders, os.path.realpath(locations.cache_dir()))
    for path in (paths := _named(workspace, "read", settings, given, notify)):
        real = os.path.realpath(path)
        why = _unsure(path, writable)
        if within_any(real, (os.path.realpath(locations.state_dir()), *session_folders())):
            why = "belongs to execbroker"
        if real == os.path.realpath("/tmp") or within_any(real, ("/proc", "/dev")):
            why = "is each sandbox's own"
        if os.path.exists(real) and within_any(real, workspace.folders):
            continue
        if why:
            raise SandboxError(f"cannot make {quote(path)} readable, as it {why}")
        read[real] = None
    return replace(workspace, read=tuple(read), spelled=(*workspace.spelled, *paths))


def _named(
    workspace: Workspace,
    key: str,
    settings: Iterable[str],
    given: Iterable[str],
    notify: Callable[[str], None],
) -> list[str]:
    paths = [os.path.join(os.getcwd(), os.path.expanduser(path)) for path in given]
    for entry in settings:
        if parts := _absolute(entry, workspace):
            if os.path.exists(path := os.path.join(*parts)):
                paths.append(path)
            else:  # One file of settings serves every workspace.
                notify(f"paths.{key} names {quote(entry)}, but {quote(path)} does not exist")
    return paths


def _unsure(path: str, writable: tuple[str, ...]) -> str | None:
    """Why nobody can be sure that `path` leads where the user means."""
    if not os.path.exists(path):
        return "does not exist"
    earlier = EarlierWorkspaces()
    for link in (each for each, status in visited(path) if status and stat.S_ISLNK(status.st_mode)):
        is_left = not earlier.may_lead(os.path.dirname(link), os.path.realpath(link))
        if is_left or within_any(link, writable):
            return (
                f"leads through {quote(link)}, a link that a sandbox could re-point: name the"
                " real path"
            )
    return None


def _objection(path: str, writable: tuple[str, ...]) -> str | None:
    if why := _unsure(path, writable):
        return why
    real = os.path.realpath(path)
    own = (locations.config_dir(), locations.state_dir(), locations.cache_dir())
    if within_any(real, map(os.path.realpath, (*own, locations.data_dir(), locations.PACKAGE))):
        return "belongs to execbroker"
    if within_any(real, ["/dev"]) and not real.startswith("/dev/shm/"):
        return "is in /dev: name a device in paths.devices"
    return too_wide(real)


def as_patterns(globs: Iterable[str], workspace: Workspace) -> tuple[Pattern, ...]:
    found = []
    for folder, rest in filter(None, (_absolute(each, workspace) for each in globs)):
        parts = [part for part in _without_tail(rest).split("/") if part not in ("", ".")]
        # The folders that lead to it may be links, or `..`.
        while len(parts) > 1 and not re.search(r"[*?[]", parts[0]):
            folder = os.path.join(folder, parts.pop(0))
        found.append(Pattern(os.path.realpath(folder), tuple(parts)))
    return tuple(found)


def _without_tail(pattern: str) -> str:
    """A folder's access holds for all that is in it, now or later."""
    return re.sub(r"(?:^|/)\*\*(?:/\*)?/*$", "", pattern)


def matching(patterns: Iterable[str], workspace: Workspace) -> Iterator[str]:
    """The existing paths that fit these globs. `**` stands for any folders, and follows no link."""
    for pattern in patterns:
        if not (parts := _absolute(pattern, workspace)):
            continue
        folder, rest = parts[0], _without_tail(parts[1])
        if os.path.lexists(literal := os.path.join(folder, rest)):  # such as app/[id]
            yield literal
        if re.search(r"[*?[]", rest):
            try:
                yield from map(str, Path(folder).glob(rest))
            except (OSError, ValueError, RecursionError) as error:
                raise SandboxError(f"cannot look for {quote(pattern)}: {error}") from None
