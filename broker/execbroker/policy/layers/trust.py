"""Which bytes of a project's rules the user trusts. It is kept where no sandbox can read it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from ...base import locations


def file_for(workspace: str) -> str:
    name = hashlib.sha256(os.fsencode(workspace)).hexdigest()
    return f"{locations.state_dir()}/trust/{name}.json"


def pinned(workspace: str) -> object:
    """Each trusted file's SHA-256 by its name, or None. A damaged record trusts nothing."""
    import json

    try:
        return json.loads(Path(file_for(workspace)).read_bytes())["files"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def pin(workspace: str, hashes: Mapping[str, str]) -> None:
    import json
    import tempfile

    path = Path(file_for(workspace))
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        draft = Path(staging, path.name)
        draft.write_text(json.dumps({"v": 1, "workspace": workspace, "files": hashes}) + "\n")
        draft.replace(path)


def revoke(workspace: str) -> bool:
    """Whether there was anything to revoke."""
    try:
        os.unlink(file_for(workspace))
    except FileNotFoundError:
        return False
    return True
