"""Which paths in a git folder are protected."""

from __future__ import annotations

import os

GIT_CONFIGS = ("config", "config.worktree")

_GIT_FILES = (*GIT_CONFIGS, "commondir", "gitdir", "hooks")
_GIT_DATA = ("objects", "refs", "logs", "lfs")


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
