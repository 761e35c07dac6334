"""What a repository names outside the workspace, and git cannot work without."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from ...base.paths import touches
from ..gitfiles import is_repository, read_pointer, read_start, read_text

_LONGEST_POINTER = 4200  # bytes: a path and its prefix
_MOST_ALTERNATES = 50


def is_worktree_of(entry: str, git_dir: str) -> bool:
    """Whether the real path `entry` is a `.git` file that says no more than where `git_dir` is.

    A sandbox can name any path in `worktrees/*/gitdir`, but cannot make that path point back.
    """
    data = read_start(entry, _LONGEST_POINTER + 1)
    is_small = len(data) <= _LONGEST_POINTER and b"\0" not in data and data.count(b"\n") <= 1
    return entry.endswith("/.git") and is_small and read_pointer(entry, "gitdir: ") == git_dir


def alternates(objects: str, writable: Sequence[str]) -> Iterator[str]:
    """The other repositories' folders of objects that this one borrows, as after `clone --shared`.

    A sandbox can name any repository there, so this is only for hints.
    None counts that is reached through a `writable` folder, where a link could lead anywhere.
    """
    pending, seen = [objects], set[str]()
    while pending and len(seen) < _MOST_ALTERNATES:
        folder = pending.pop()
        for line in read_text(f"{folder}/info/alternates").splitlines()[:_MOST_ALTERNATES]:
            path = os.path.normpath(os.path.join(folder, line))  # Git drops `..` in this way too.
            if line.startswith("#") or touches(path, writable):
                continue
            above, name = os.path.split(real := os.path.realpath(path))
            if name == "objects" and is_repository(above) and real not in seen:
                seen.add(real)
                pending.append(real)
                yield real
