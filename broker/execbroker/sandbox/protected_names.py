"""The names of the files that tell a program outside the sandbox what to run."""

from __future__ import annotations

import os

from ..base.paths import within

# Each stands for a file, or for a folder with all that is in it.
SETTINGS = (
    *(f".claude/{name}" for name in ("settings.json", "settings.local.json", "hooks")),
    *(f".claude/{name}" for name in ("agents", "commands", "skills")),  # They can declare hooks.
    *(f".cursor/{name}.json" for name in ("mcp", "hooks", "cli")),
    *(f".vscode/{name}.json" for name in ("settings", "tasks", "launch", "mcp")),
    *(".mcp.json", ".codex", ".gemini", ".opencode", "opencode.json", "opencode.jsonc"),
    *(".idea", ".zed", ".devcontainer", ".devcontainer.json"),
    *(".envrc", ".husky", ".execbroker"),
)
# A link or a file with one of these names would lead to protected files that have other names.
ENTRIES = (".git", *dict.fromkeys(name.partition("/")[0] for name in SETTINGS if "/" in name))
# Packages ship their authors' settings, and nobody works in these folders.
DEPENDENCIES = ("node_modules", "site-packages", "vendor")
GIT_CONFIGS = ("config", "config.worktree")

_GIT_FILES = (*GIT_CONFIGS, "commondir", "gitdir", "hooks")
_GIT_DATA = ("objects", "refs", "logs", "lfs")


def settings_of(root: str) -> dict[str, str]:
    """The real path of each of the project's settings, present or not, by its usual path."""
    found = {}
    for name in SETTINGS:
        path = f"{root}/{name}"
        is_linked = os.path.islink(path) or os.path.islink(os.path.dirname(path))
        real = os.path.realpath(path) if is_linked else path
        if not within(root, real):  # Otherwise there would be nothing left to work on.
            found[path] = real
    return found


def has_protected_name(path: str, root: str) -> bool:
    """Whether the part of `path` below the folder `root` makes it protected."""
    below = path[len(root) :]
    parts = below.split("/")[1:]
    if not parts or not set(parts).isdisjoint(DEPENDENCIES):
        return False
    if parts[-1] in ENTRIES or any(f"/{name}/" in f"{below}/" for name in SETTINGS):
        return True
    return ".git" in parts and git_folder_of(path) is not None


def git_folder_of(path: str) -> str | None:
    """The git folder in which `path` is the config, a hook or a pointer to another folder."""
    top, found, rest = path.rpartition("/.git/")
    if not found:
        return None
    folder = top = f"{top}/.git"
    for part in rest.split("/"):
        # A submodule's or a worktree's name can be `hooks` too, and so can a branch's.
        is_git_folder = folder == top or any(
            os.path.isfile(f"{folder}/{sign}") for sign in ("HEAD", "config")
        )
        if is_git_folder and part in _GIT_FILES:
            return folder
        if is_git_folder and part in _GIT_DATA:
            return None
        folder = f"{folder}/{part}"
    return None
