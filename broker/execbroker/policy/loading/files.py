"""Finding rules files."""

from __future__ import annotations

import os
from pathlib import Path

from ...base import locations, textfile
from ...errors import RulesError

MAX_BYTES = 1 << 20


def user_files() -> list[Path]:
    folder = locations.config_dir() / "rules"
    # glob would take an unreadable folder for an empty one, and every deny rule would be lost.
    try:
        names = os.listdir(folder)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not folder.is_symlink():
            return []
        problem = f"cannot list the rules folder: {error.strerror}"
        raise RulesError(textfile.cite(str(folder), problem)) from None
    # Editors keep locks and drafts under names such as ".#agent.rules".
    return [folder / name for name in sorted(names) if name.endswith(".rules") and name[0] != "."]


def absolute(path: str) -> str:
    # os.path.abspath would drop "link/..", and so could name another file than the one read.
    try:
        return str(Path(path).absolute())
    except OSError as error:
        problem = f"cannot find the current folder: {error.strerror}"
        raise RulesError(textfile.cite(path, problem)) from None
