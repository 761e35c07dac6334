"""Replacing a file in the config folder, without losing the old one."""

from __future__ import annotations

import itertools
import os
import stat
from contextlib import suppress
from pathlib import Path

from ..base import atomic


def replace_keeping_old(path: str | Path, old: str, new: str) -> Path:
    """Return the path of the old text. Its name does not end in .rules, so it is never loaded."""
    real = os.path.realpath(path)  # A link into a folder of dotfiles stays a link.
    mode = stat.S_IMODE(os.stat(real).st_mode)
    for number in itertools.count(1):
        copy = Path(f"{path}.old{f'.{number}' if number > 1 else ''}")
        with suppress(FileExistsError):
            atomic.write(copy, old.encode(), mode=mode, sync=True, replace=False)
            break
    try:
        atomic.write(real, new.encode(), mode=mode, sync=True)
    except OSError:
        copy.unlink()
        raise
    return copy
