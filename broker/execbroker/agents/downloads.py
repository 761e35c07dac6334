"""The folders into which an agent downloads plugins and programs.

The agent has the user's own downloads read-only. What it adds lasts for the session, since its file
tools can write there too, and a later agent would load that into its own process.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator


def lend(real: str, stand_in: str, may_lend: Callable[[str], bool]) -> Iterator[str]:
    """Make `stand_in` ready for the entries of `real`, and yield those that need a mount."""
    os.mkdir(stand_in, 0o700)
    for name in os.listdir(real):
        path, place = f"{real}/{name}", f"{stand_in}/{name}"
        if not may_lend(path):
            continue
        if os.path.islink(path):
            os.symlink(os.readlink(path), place)
        elif os.path.isdir(path) and name.startswith("@"):  # npm adds packages to such a scope.
            yield from lend(path, place, may_lend)
        elif os.path.isdir(path):
            os.mkdir(place)
            yield path
        elif os.path.isfile(path):
            open(place, "x").close()
            yield path
