"""Which bytes of a project's rules the user trusts. It is kept where no sandbox can read it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...base import atomic, locations
from ...sandbox.project import project_of


def file_for(workspace: str) -> str:
    return f"{locations.state_dir()}/trust/{locations.path_key(workspace, 64)}.json"


def files_for(workspace: str) -> list[str]:
    """The workspace's own record. A worktree that has none goes by those of the others."""
    if os.path.lexists(own := file_for(workspace)):
        return [own]
    return [own, *map(file_for, project_of(workspace).worktrees())]


def pinned(workspace: str) -> list[object]:
    """For each record, the trusted files' SHA-256 by name. A damaged record trusts nothing."""
    import json

    found = []
    for file in files_for(workspace):
        with suppress(OSError, ValueError, KeyError, TypeError):
            found.append(json.loads(Path(file).read_bytes())["files"])
    return found


def pin(workspace: str, hashes: Mapping[str, str]) -> None:
    import json

    path = Path(file_for(workspace))
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    record = json.dumps({"v": 1, "workspace": workspace, "files": hashes})
    atomic.write(path, f"{record}\n".encode(), mode=None)


def revoke(workspace: str) -> bool:
    """Stop trusting in all the project's worktrees. Returns whether any had a record."""
    found = False
    for tree in (workspace, *project_of(workspace).worktrees()):
        with suppress(FileNotFoundError):
            os.unlink(file_for(tree))
            found = True
    return found
