"""Finding the project settings and nested repositories that get read-only mounts."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from ...base.paths import within
from ..protected_names import DEPENDENCIES, SETTINGS

# The start of a session must not get slower as the workspace grows.
_MOST_ENTRIES = 1000
_MOST_IN_ONE_FOLDER = 200
_DEEPEST = 3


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


def nested_git_files(root: str) -> Iterator[str]:
    """The config and hooks of the repositories near the top of the workspace."""
    left, folders = _MOST_ENTRIES, deque([(root, 0)])
    while folders and left > 0:
        folder, depth = folders.popleft()
        for path in (f"{folder}/.git/config", f"{folder}/.git/hooks") if depth else ():
            if os.path.exists(path) and os.path.realpath(path) == path:
                yield path
        if depth == _DEEPEST:
            left -= 1
            continue
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _MOST_IN_ONE_FOLDER):
                left -= 1
                is_wanted = entry.name not in DEPENDENCIES and not entry.name.startswith(".")
                if is_wanted and entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, depth + 1))
