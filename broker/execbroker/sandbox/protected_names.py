"""The names of the files that tell a program outside the sandbox what to run."""

from __future__ import annotations

import os

from ..base.paths import within
from .gitnames import git_folder_of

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
