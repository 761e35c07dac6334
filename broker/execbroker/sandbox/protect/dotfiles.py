"""The workspace's files that the user's own programs obey, wherever those are started.

They are what the home folder links to, what its start-up files read, and the folders on PATH. The
usual case is a repository of dotfiles.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from ...base.locations import xdg_folder
from ...base.paths import ancestors, homes, touches, visited, within_any
from ..entries import Effect, Entry, Origin
from ..gitfiles import read_start
from ..protected_names import DEPENDENCIES
from ..workspace import Workspace
from .protection import Protection
from .sourced import Sourced

_LIKELY = ".local/bin .ssh .claude .claude/skills .local/share .local/share/applications"
_LIKELY_IN_CONFIG = "git fish fish/conf.d autostart systemd/user"
# These hold data or installed tools, and they are large.
_PASSED = frozenset((".cache", ".git", ".npm", ".nvm", ".rustup", "state", "Trash", *DEPENDENCIES))
# The look goes on to the second number of folders once a link has led into the workspace.
_FEW_FOLDERS, _MANY_FOLDERS = 32, 1500
_MOST_LISTED = 1000
_MOST_MOUNTS = 64
_ENVIRONMENTS = (".venv", "venv", ".direnv", *DEPENDENCIES)
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta/history")
_BUILDS = """target build builddir _build .build dist dist-newstyle .stack-work out zig-out
    bazel-bin cmake-build-debug cmake-build-release"""


def protect_dotfiles(workspace: Workspace, protection: Protection) -> None:
    folders, config = workspace.folders, xdg_folder("XDG_CONFIG_HOME")
    root = folders[0]
    read: list[str] = []
    on_path = [os.path.join(workspace.root, folder) for folder in os.get_exec_path()]
    found = [path for path in on_path if _leads_into(path, folders[:1])]
    linked = [config] if _leads_into(config, folders) else []
    for home in homes():
        linked += _links(home, config, folders)
        read += (x for x in Sourced(home, config, folders).paths if _leads_into(x, folders))
    # What lies in an environment is the package manager's to change, and `changes` tells of others.
    ways = {path: _way(path, folders) for path in (*found, *read, *linked)}
    exempt = {*on_path, *linked}
    ways = {x: way for x, way in ways.items() if not (x in exempt and _is_installed(way, root))}
    # Whoever runs what the project builds has chosen to run the project's code.
    bins = {*on_path, *(f"{home}/.local/bin" for home in homes())}
    programs = {*on_path, *(x for x in linked if os.path.dirname(x) in bins)}.difference(read)
    kept = {
        p for x, way in ways.items() if not (x in programs and _is_built(way, root)) for p in way
    }
    # With one of these, a folder of scripts would pass for an environment in the next session.
    for sign in sorted({sign for path in kept for sign in _signs(path)}):
        if protection.exposed(guarded := sign.removesuffix("/history")):
            protection.add(Entry(guarded, Effect.GUARD, Origin.PROJECT))
    for path in _few(_pinned(kept, folders), folders):
        if protection.exposed(path):
            protection.add(Entry(path, Effect.GUARD, Origin.PROJECT))
            if _can_mount(path):
                protection.add(Entry(path, Effect.PROTECT, Origin.PROJECT))


def is_obeyed(folder: str) -> bool:
    """Whether the home folder's links or start-up files lead into it, though it may be missing."""
    folders, config = (folder,), xdg_folder("XDG_CONFIG_HOME")
    for home in homes():
        read = Sourced(home, config, folders).paths
        if _links(home, config, folders, whole=True) or any(touches(x, folders) for x in read):
            return True
    return False


def _leads_into(path: str, folders: tuple[str, ...]) -> bool:
    """A quick test, as most paths lead elsewhere. It costs far less than `realpath`."""
    while path != "/" and not os.access(path, os.F_OK, follow_symlinks=False):
        path = path.rpartition("/")[0] or "/"
    try:
        fd = os.open(path, os.O_PATH)
        try:
            real = os.readlink(f"/proc/self/fd/{fd}")
        finally:
            os.close(fd)
    except OSError:  # It is a link that leads nowhere yet.
        real = os.path.realpath(path)
    if within_any(real, folders) or within_any(path, folders):
        return True
    if real == path:
        return False
    with suppress(OSError):  # It may pass through the workspace, and leave by a link there.
        step = os.path.join(os.path.dirname(path), os.readlink(path))
        return within_any(os.path.normpath(step), folders)
    return False


def _links(home: str, config: str, folders: tuple[str, ...], whole: bool = False) -> list[str]:
    """The links among the home folder's settings that lead into `folders`.

    With `whole`, the look is thorough, and a link to one of the folders themselves counts.
    """
    pending = deque([config, home, *(f"{home}/{name}" for name in _LIKELY.split())])
    pending += (f"{config}/{name}" for name in _LIKELY_IN_CONFIG.split())
    # A repository of dotfiles usually has a folder with each program's name.
    for place in (folders[0], f"{folders[0]}/.config", f"{folders[0]}/config"):
        # An entry's own `is_dir` raises for a link that cannot be followed.
        names = (x.name for x in islice(_entries(place), _FEW_FOLDERS) if os.path.isdir(x))
        pending += filter(os.path.isdir, (f"{config}/{name}" for name in names))
    found: list[str] = []
    seen: set[str] = set()
    while pending and len(seen) < (_MANY_FOLDERS if found or whole else _FEW_FOLDERS):
        if (folder := pending.popleft()) in seen or within_any(folder, folders):
            continue
        seen.add(folder)
        for entry in _entries(folder):
            if entry.name in _PASSED or (folder == home and entry.name[0] != "."):
                continue
            if entry.is_symlink():
                if _leads_into(entry.path, folders) and (whole or _way(entry.path, folders)):
                    found.append(entry.path)
            elif entry.is_dir():
                pending.append(entry.path)
    return found


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from islice(entries, _MOST_LISTED)


def _way(path: str, folders: tuple[str, ...]) -> list[str]:
    """The links in `folders` that `path` follows, and its end or first missing part there."""
    way = []
    with suppress(OSError):
        for step, status in visited(path):
            if status is None:
                way.append(step)
                break
            if os.path.islink(step):
                way.append(step)
        else:
            way.append(os.path.realpath(path))
    # With the whole folder protected, there would be nothing left to work on.
    return [step for step in way if within_any(step, folders) and step not in folders]


def _is_installed(way: list[str], root: str) -> bool:
    """Whether it goes through a virtual environment or a folder of packages."""
    signs = (sign for path in way for sign in _signs(path))
    return _goes_through(way, root, _ENVIRONMENTS) or any(map(os.path.isfile, signs))


def _signs(path: str) -> list[str]:
    """The files that would show `path` to be among the programs of an environment."""
    top = f"{path}/".rpartition("/bin/")[0]
    return [f"{top}/{sign}" for sign in _SIGNS_OF_AN_ENVIRONMENT if top]


def _is_built(way: list[str], root: str) -> bool:
    """Whether it goes through a build's folder, or ends at a compiled program."""
    is_compiled = bool(way) and read_start(way[-1], 4) == b"\x7fELF"
    return is_compiled or _goes_through(way, root, _BUILDS.split())


def _goes_through(way: list[str], root: str, names: Sequence[str]) -> bool:
    return any(name in names for path in way for name in path.removeprefix(root).split("/"))


def _can_mount(path: str) -> bool:
    return os.path.exists(path) and not os.path.islink(path)


def _pinned(paths: set[str], folders: tuple[str, ...]) -> Iterator[str]:
    """A folder with no mount in it could be swapped for another, so it is protected whole."""
    fixed = {*folders, *(up for path in filter(_can_mount, paths) for up in ancestors(path))}
    return (x if os.path.dirname(x) in fixed else os.path.dirname(x) for x in paths)


def _few(paths: Iterable[str], folders: tuple[str, ...]) -> list[str]:
    """Each mount slows the start, so if there are many, the deepest give way to their folders."""
    kept = set(paths)
    while len(kept) > _MOST_MOUNTS:
        movable = [path for path in kept if os.path.dirname(path) not in folders]
        if not movable:
            break
        deepest = max(path.count("/") for path in movable)
        moved = {path for path in movable if path.count("/") == deepest}
        kept = (kept - moved) | {os.path.dirname(path) for path in moved}
    return sorted(kept)
