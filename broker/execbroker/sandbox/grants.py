"""Widening a profile by exactly what a grant names."""

from __future__ import annotations

import dataclasses
import os
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from ..base.paths import open_folder, visited, within, within_any
from ..base.text import printable, quote
from ..errors import SandboxError
from ..model import Grant
from .cache_owners import EarlierWorkspaces
from .entries import Effect, Entry, Origin
from .gittracked import misleading_to_git
from .home.credentials import holds_no_secret
from .home.placeholders import without_placeholders
from .profile import Profile
from .protect.protection import Protection
from .table import PRIVATE, PathTable
from .workspace import Workspace
from .writable import Writable

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})(/.*)?", re.ASCII | re.DOTALL)


def widen(profile: Profile, grant: Grant, can_write: Callable[[str], bool]) -> Profile:
    """The profile for one command. It makes the missing folders of `grant.write`.

    `can_write` tells what any sandbox of the session could have changed.
    """
    table, workspace = profile.paths.current(), profile.workspace
    own = [os.path.realpath(path) for path in _expand(grant.write, workspace)]
    links: dict[str, str] = {}

    def movable(link: str) -> bool:
        folder = os.path.dirname(link)
        is_left = not EarlierWorkspaces().may_lead(folder, os.path.realpath(link))
        return is_left or within_any(folder, (*table.writable, *own)) or can_write(folder)

    def resolve(given: Iterable[str], writes: bool = False) -> list[str]:
        paths = [_follow(path, movable, links) for path in _expand(given, workspace)]
        for path in paths:
            _require_grantable(path, table, writes)
        return paths

    write = resolve(grant.write, writes=True)
    read = list(filter(os.path.exists, resolve(grant.read)))
    sockets = list(filter(os.path.exists, resolve(grant.sockets)))
    # With the machine's own network, no broker is on the way to swap a placeholder.
    table = without_placeholders(table, lambda p: grant.network or within_any(p, (*write, *read)))
    git_folders = [path for path in write if _in_git(path, workspace)]
    for path in write:
        # In a git folder, a missing path is more likely a file that the command is to make.
        if not os.path.lexists(path) and path not in git_folders:
            _make_folder(path)
    opened = tuple(filter(os.path.exists, write))

    def is_lifted(entry: Entry) -> bool:
        if entry.effect is Effect.HIDE:
            is_inside = within_any(entry.path, (*write, *read)) and holds_no_secret(entry)
            return is_inside or entry.path in (*write, *read, *sockets)
        # A grant unprotects a path only by naming it or its git folder, not a folder above.
        is_named = entry.path in write or within_any(entry.path, git_folders)
        protects = entry.effect in (Effect.PROTECT, Effect.GUARD, Effect.RESTORE)
        return is_named and protects and not _bar(entry.path, table, writes=True)

    # What `read` uncovers stays read-only even in a writable folder.
    uncovered = {*read, *sockets}.intersection(table.paths(Effect.HIDE)).difference(write)
    given = {Effect.WRITE: opened, Effect.SHOW: read, Effect.SOCKET: sockets}
    entries = [Entry(path, effect, Origin.GRANT) for effect in given for path in given[effect]]
    entries += (Entry(path, Effect.PROTECT, Origin.GRANT) for path in sorted(uncovered))
    widened = table.changed([*entries, *_seal(profile, table, opened)], drop=is_lifted)
    if misread := [*misleading_to_git(widened, opened)]:
        names = ", ".join(f'"{printable(path)}"' for path in misread)
        raise SandboxError(
            f"cannot grant the repository that holds the hidden {quote(misread[0])}, which git "
            "would commit as deleted or changed: "
            f"add read=[{names}] to the grant, or grant only the folder that the command needs"
        )
    # A command that may change git's files must be able to finish what it creates.
    if git_folders or any(map(is_lifted, table.select(Effect.PROTECT))):
        widened = dataclasses.replace(widened, git=None)
    network = profile.network or grant.network
    return replace(profile, paths=widened, network=network, links=profile.links | links)


def granted_writable(grants: Iterable[Grant], workspace: Workspace) -> Writable:
    """What commands with these grants could write. It makes nothing."""
    paths = []
    for given in {given for grant in grants for given in grant.write}:
        with suppress(SandboxError):  # `widen` refuses it, so nothing is written there
            paths += _expand([given], workspace)
    return Writable.of(paths)


def granted_paths(grants: Iterable[Grant], workspace: Workspace) -> list[str]:
    """Every path that these grants name, both as it is written and with its links resolved."""
    paths = []
    for given in {path for each in grants for path in (*each.write, *each.read, *each.sockets)}:
        with suppress(SandboxError):
            paths += _expand([given], workspace)
    return [*map(os.path.normpath, paths), *map(os.path.realpath, paths)]


def _expand(paths: Iterable[str], workspace: Workspace) -> list[str]:
    """Absolute paths, with their links still in them. An unset variable gives none."""
    found = []
    for given in paths:
        path = given
        if not path or "\0" in path:
            raise _refusal(given, "it is not a path")
        if path.startswith("$"):
            if not (match := _VARIABLE.fullmatch(path)):
                raise _refusal(given, "write a variable as $NAME or $NAME/path")
            if not (value := os.environ.get(match[1] or match[2])):
                continue
            if not os.path.isabs(value):
                raise _refusal(given, "the variable does not hold an absolute path")
            path = value + (match[3] or "")
        elif path.startswith("~"):
            path = os.path.expanduser(path)
            if not os.path.isabs(path):
                raise _refusal(given, "there is no such home folder")
        elif workspace.git_common_dir and path.partition("/")[0] == ".git":
            # So that one rule serves a worktree or submodule too, where `.git` is a file.
            path = workspace.git_common_dir + path.removeprefix(".git")
        found.append(os.path.join(workspace.root, path))
    return found


def _follow(path: str, movable: Callable[[str], bool], links: dict[str, str]) -> str:
    """The real path. The links on the way are added to `links`."""
    real = os.path.realpath(path)
    end = "/"
    try:
        for entry, status in visited(path):
            if status and stat.S_ISLNK(status.st_mode):
                if movable(entry):
                    why = f"a sandbox could re-point the link {quote(entry)}: grant the real path"
                    raise _refusal(path, why)
                links[entry] = os.readlink(entry)
            end = entry
    except OSError as error:
        raise _refusal(path, str(error.strerror)) from None
    if real != end:  # it ends in `..`, or `realpath` followed a link that is gone again
        raise _refusal(path, "it does not end in a name, or has just changed")
    return real


def _require_grantable(path: str, table: PathTable, writes: bool) -> None:
    if path in ("/", *PRIVATE):
        raise _refusal(path, "it is too wide: name a path inside it")
    if within_any(path, ("/proc", "/dev")) and not path.startswith("/dev/shm/"):
        raise _refusal(path, "each sandbox has a /proc and a /dev of its own")
    if entry := _bar(path, table, writes):
        does = "hides" if entry.effect is Effect.HIDE else "protects"
        is_theirs = entry.origin is Origin.ADMINISTRATOR
        why = f"the administrator {does} it" if is_theirs else "it belongs to execbroker"
        raise _refusal(path, why)


def _bar(path: str, table: PathTable, writes: bool) -> Entry | None:
    """The entry that keeps every grant from reading `path`, or from writing it."""
    # The path may be too new to have an entry, or the grant may be about to make it.
    for pattern, origin in table.hide.items():
        if not origin.grant_lifts and pattern.covers(path) and (writes or os.path.exists(path)):
            return Entry(path, Effect.HIDE, origin)
    status = table.lookup(path)
    entry = status.closed_by if writes else status.hidden_by
    return entry if entry and not entry.origin.grant_lifts else None


def _in_git(path: str, workspace: Workspace) -> bool:
    common = workspace.git_common_dir
    return common is not None and within(path, common)


def _seal(profile: Profile, table: PathTable, opened: tuple[str, ...]) -> Iterable[Entry]:
    """Protect those of execbroker's own paths that the grant would expose, missing ones too."""
    protection = Protection(opened, Origin.EXECBROKER)
    for path in table.paths(Effect.PROTECT, origin=Origin.EXECBROKER):
        if within_any(path, table.writable):
            continue
        if protection.exposed(path) and not os.path.lexists(os.path.dirname(path)):
            _make_folder(os.path.dirname(path))  # or all of ~/.config would be the stub
        if within_any(path, protection.writable):
            protection.reserve_folder(path)
    for path in profile.routes:
        protection.keep_links(path)
    return protection.entries


def _make_folder(path: str) -> None:
    """Like `makedirs`, but a link that appears on the way is not followed."""
    try:
        os.close(open_folder("/", path.split("/")[1:], create=True))
    except OSError as error:
        raise _refusal(path, f"the folder cannot be made ({error.strerror})") from None


def _refusal(path: str, why: str) -> SandboxError:
    return SandboxError(f"cannot grant {quote(path)}: {why}")
