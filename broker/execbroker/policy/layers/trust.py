"""Which bytes of a project's rules the user trusts. It is kept where no sandbox can read it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from ...base import atomic, locations


def file_for(workspace: str) -> str:
    return f"{locations.state_dir()}/trust/{locations.path_key(workspace, 64)}.json"


def pinned(workspace: str) -> object:
    """Each trusted file's SHA-256 by its name, or None. A damaged record trusts nothing."""
    import json

    try:
        return json.loads(Path(file_for(workspace)).read_bytes())["files"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def pin(workspace: str, hashes: Mapping[str, str]) -> None:
    import json

    path = Path(file_for(workspace))
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    record = json.dumps({"v": 1, "workspace": workspace, "files": hashes})
    atomic.write(path, f"{record}\n".encode(), mode=None)


def revoke(workspace: str) -> bool:
    """Whether there was anything to revoke."""
    try:
        os.unlink(file_for(workspace))
    except FileNotFoundError:
        return False
    return True
