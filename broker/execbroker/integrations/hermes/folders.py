"""A folder for each isolated chat, where Hermes has one workspace for all."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

from . import host


def _name(text: str) -> str:
    """A chat's key holds a stranger's text, so it does not become a path."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def folder_of(key: str, workspace: str) -> str:
    """The first chat to use the workspace keeps it for good. Each other gets an empty folder."""
    parent = os.path.join(host.find("tools.environments.base", "get_sandbox_dir")(), "execbroker")
    os.makedirs(parent, 0o700, exist_ok=True)
    chat, owner = _name(key), f"{parent}/{_name(workspace)}.owner"
    with suppress(FileExistsError):
        os.symlink(chat, owner)
    if os.readlink(owner) == chat:
        return workspace
    os.makedirs(own := f"{parent}/{chat}", 0o700, exist_ok=True)
    return os.path.realpath(own)
