"""Where a sandbox may be given a new folder for a worktree, if a person agrees.

A folder can do harm by its mere path, as ~/.config/autostart does, and the person who is asked
cannot be expected to know them all. So only the usual places for worktrees are allowed.
"""

from __future__ import annotations

import os
import re

from ..base.locations import XDG_FOLDERS
from ..base.paths import ancestors, homes, within, within_any
from .project import project_of
from .protect.dotfiles import is_obeyed
from .protected_names import DEPENDENCIES, is_setting
from .table import Access, PathTable

_FOR_WORKTREES = r"(?i)\.worktrees|([^.].*)?trees?|wt"
# Programs look for code in folders with these names, beside a project or in the home folder.
_SEARCHED = (
    *DEPENDENCIES,
    *("bin", "sbin", "lib", "lib64", "include", "share", "etc", "plugins", "skills"),
    *("go", "perl5", "R", "snap", "texmf", "public_html", "Applications", "Desktop", "Library"),
)
_NOT_SEARCH_PATHS = ("PWD", "OLDPWD", "CDPATH", "GOPATH")


def objection(folder: str, table: PathTable) -> str | None:
    """Why this real path cannot become a worktree."""
    workspace, status = table.names.workspace, table.lookup(folder)
    if os.path.lexists(folder) and not _is_empty(folder):
        return "it already exists, and is not an empty folder"
    is_users = status.access is not Access.READ or within_any(folder, workspace.read)
    if status.closed_by or status.access is Access.OVERLAID or not is_users:
        return "that place belongs to the system or to a tool"
    places = {*map(os.path.dirname, project_of(workspace.root).worktrees())} - {"/"}
    if not any(_is_beside(folder, place) for place in places) and not _is_in_worktrees(folder):
        return "use a new folder beside the project, such as ../NAME or ../worktrees/NAME"
    is_hidden = any(name[0] == "." and name != ".worktrees" for name in folder[1:].split("/"))
    if is_hidden or _is_named_by_variable(folder) or is_obeyed(folder):
        return "programs outside the sandbox may take code or settings from there"
    return None


def _is_empty(folder: str) -> bool:
    try:
        return not (os.path.islink(folder) or os.path.ismount(folder) or os.listdir(folder))
    except OSError:
        return False


def _is_beside(folder: str, place: str) -> bool:
    """Whether it is in `place`, or below it in folders that are there for worktrees."""
    if folder == place or not within(folder, place):
        return False
    if any(name in _SEARCHED or is_setting(name) for name in folder[len(place) + 1 :].split("/")):
        return False
    between = (up for up in ancestors(folder) if up != place and within(up, place))
    return all(map(_is_for_worktrees, between))


def _is_in_worktrees(folder: str) -> bool:
    return any(
        within(folder, f"{home}/{name}") and _is_beside(folder, home)
        for home in homes()
        for name in ("worktrees", ".worktrees")
    )


def _is_for_worktrees(folder: str) -> bool:
    """By its name, or because it is missing or holds nothing else. Undo leaves empty folders."""
    try:
        names = os.listdir(folder)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    if ".git" in names:
        return False
    is_named = re.fullmatch(_FOR_WORKTREES, os.path.basename(folder)) is not None
    paths = (f"{folder}/{name}" for name in names)
    return is_named or all(os.path.isfile(f"{path}/.git") or _is_empty(path) for path in paths)


def _is_named_by_variable(folder: str) -> bool:
    """Whether a variable names something in it, or has programs search a folder above it."""
    for name, value in os.environ.items():
        is_searched = name.endswith("PATH") or name in XDG_FOLDERS
        for path in filter(os.path.isabs, () if name in _NOT_SEARCH_PATHS else value.split(":")):
            real = os.path.realpath(path)
            if within(real, folder) or (is_searched and within(folder, real)):
                return True
    return False
