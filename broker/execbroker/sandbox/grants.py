"""Widening a profile by exactly what a grant names."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from ..base.paths import lookup, open_folder, within, within_any
from ..base.text import quote
from ..errors import SandboxError
from ..model import Grant
from .profile import PRIVATE, Profile
from .protection import Protection
from .workspace import Workspace
from .writable import Writable

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})(/.*)?", re.ASCII | re.DOTALL)


def widen(profile: Profile, grant: Grant, can_write: Callable[[str], bool]) -> Profile:
    """The profile for one command. It makes the missing folders of `grant.write`.

    `can_write` tells what any sandbox of the session could have changed.
    """
    profile = profile.current()
    workspace = profile.workspace
    own = [os.path.realpath(path) for path in _expand(grant.write, workspace)]
    links: dict[str, str] = {}

    def movable(link: str) -> bool:
        folder = os.path.dirname(link)
        return within_any(folder, (*profile.writable, *own)) or can_write(folder)

    def resolve(given: Iterable[str], barred: Iterable[str]) -> list[str]:
        paths = [_follow(path, movable, links) for path in _expand(given, workspace)]
        for path in paths:
            _require_grantable(path, profile, barred)
        return paths

    write = resolve(grant.write, (*profile.secret, *profile.sealed))
    read = list(filter(os.path.exists, resolve(grant.read, profile.secret)))
    sockets = list(filter(os.path.exists, resolve(grant.sockets, profile.secret)))
    for paths, fixed, does in (
        ((*write, *read, *sockets), profile.fixed_hidden, "hides"),
        (write, profile.fixed_protected, "protects"),
    ):
        for path in paths:
            if within_any(path, fixed):
                raise _refusal(path, f"the administrator {does} it")

    def lifted(hole: str) -> bool:
        # A grant unprotects a path only by naming it or its git folder, not a folder above.
        named = hole in write or any(within(hole, p) and _in_git(p, workspace) for p in write)
        return named and not _owned(hole, profile, (*profile.sealed, *profile.fixed_protected))

    for path in write:
        # In a git folder, a missing path is more likely a file that the command is to make.
        if not os.path.lexists(path) and not _in_git(path, workspace):
            _make_folder(path)
    writable = (*profile.writable, *filter(os.path.exists, write))
    protection = _seal(profile, writable)
    # What `read` uncovers stays read-only even in a writable folder.
    uncovered = [path for path in (*read, *sockets) if path in profile.hidden and path not in write]
    kept = [hole for hole in profile.read_only if not lifted(hole)]
    stubs = {path: text for path, text in profile.stubs.items() if not lifted(path)}
    restored = {path: target for path, target in profile.restored.items() if not lifted(path)}
    # A command that may change git's files must be able to finish what it creates.
    changes_git = len(kept) < len(profile.read_only) or any(_in_git(p, workspace) for p in write)
    return replace(
        profile,
        writable=writable,
        read_only=(*kept, *protection.read_only, *uncovered),
        hidden=tuple(path for path in profile.hidden if path not in (*write, *uncovered)),
        visible=(*profile.visible, *read),
        sockets=(*profile.sockets, *sockets),
        network=profile.network or grant.network,
        links=profile.links | links,
        stubs=stubs | protection.stubs,
        restored=restored | protection.restored,
        git=None if changes_git else profile.git,
    )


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
        for entry, status in lookup(path):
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


def _require_grantable(path: str, profile: Profile, barred: Iterable[str]) -> None:
    if path in ("/", *PRIVATE):
        raise _refusal(path, "it is too wide: name a path inside it")
    if within_any(path, ("/proc", "/dev")) and not path.startswith("/dev/shm/"):
        raise _refusal(path, "each sandbox has a /proc and a /dev of its own")
    if _owned(path, profile, barred):
        raise _refusal(path, "it belongs to execbroker")


def _owned(path: str, profile: Profile, folders: Iterable[str]) -> bool:
    """Whether it is in one of `folders`, and not in a writable folder inside that (TMPDIR)."""
    roots = [root for root in profile.writable if within(path, root)]
    return any(
        within(path, folder) and not any(within(root, folder) for root in roots)
        for folder in folders
    )


def _in_git(path: str, workspace: Workspace) -> bool:
    common = workspace.git_common_dir
    return common is not None and within(path, common)


def _seal(profile: Profile, writable: tuple[str, ...]) -> Protection:
    """Protect those of execbroker's own paths that the grant would expose, missing ones too."""
    protection = Protection(writable[len(profile.writable) :])
    for path in profile.sealed:
        if within_any(path, profile.writable):
            continue
        if protection.exposed(path) and not os.path.lexists(os.path.dirname(path)):
            _make_folder(os.path.dirname(path))  # or all of ~/.config would be the stub
        if within_any(path, protection.writable):
            protection.reserve_folder(path)
    for path in profile.routes:
        protection.keep_links(path)
    return protection


def _make_folder(path: str) -> None:
    """Like `makedirs`, but a link that appears on the way is not followed."""
    try:
        os.close(open_folder("/", path.split("/")[1:], create=True))
    except OSError as error:
        raise _refusal(path, f"the folder cannot be made ({error.strerror})") from None


def _refusal(path: str, why: str) -> SandboxError:
    return SandboxError(f"cannot grant {quote(path)}: {why}")
