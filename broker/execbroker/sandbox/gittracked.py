"""Which hidden paths git tracks. A sandbox may have written the index."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from ..base import content
from ..base.paths import ancestors, within, within_any
from .entries import Effect
from .gitfiles import git_dir_of, hash_width
from .gitindex import LARGEST_INDEX, Stamp, index_stamps
from .table import Access, PathTable

_SHARED = r"sharedindex\.(?:[0-9a-f]{2})+"


def shared_part(git_dir: str) -> str | None:
    """The file that has most entries, if the index is split."""
    parts = [name for name in os.listdir(git_dir) if re.fullmatch(_SHARED, name)]
    data = content.read(f"{git_dir}/index", LARGEST_INDEX).data if parts else b""
    return next((name for name in parts if bytes.fromhex(name.partition(".")[2]) in data), None)


def tracked_in(git_dir: str, paths: Sequence[str], index: str | None) -> dict[str, Stamp | None]:
    """The files that one index of this git folder has at these paths, or below them."""
    above = (each for path in paths for each in ancestors(path))
    tree = next((each for each in above if git_dir_of(each) == git_dir), None)
    if tree is None or index is None:
        return {}
    starts = tuple(os.fsencode(os.path.relpath(p, tree)) for p in paths if within(p, tree))
    data = content.read(f"{git_dir}/{index}", LARGEST_INDEX).data
    is_compressed = data[4:8] == (4).to_bytes(4)
    if not (is_compressed or any(start in data for start in starts)):
        return {}
    try:
        rows = [row for row in index_stamps(data, hash_width(git_dir)) if row[0].startswith(starts)]
    except ValueError:  # Git will say so itself.
        return {}
    found = {f"{tree}/{os.fsdecode(name)}": stamp for name, stamp in rows}
    return {path: stamp for path, stamp in found.items() if within_any(path, paths)}


def misleading_to_git(table: PathTable, granted: Sequence[str]) -> Iterator[str]:
    """What git would commit as deleted or less its secrets, in a repository that is `granted`.

    Those are hidden folders and copies of settings files. The workspace has no such copies, and
    filestops/githidden.py guards its folders.
    """
    for path in table.paths(Effect.HIDE) if granted else ():
        if within_any(path, table.names.workspace.folders):
            continue
        is_hidden = table.layout.get(path) is Access.HIDDEN
        if is_hidden and (path in table.texts or os.path.isdir(path)):
            git_dir = next(filter(None, map(git_dir_of, ancestors(path))), "")
            if within_any(git_dir, granted) and _tracks(git_dir, path):
                yield path


def _tracks(git_dir: str, path: str) -> bool:
    try:
        return any(tracked_in(git_dir, [path], each) for each in ("index", shared_part(git_dir)))
    except OSError:  # Git cannot read it either.
        return False
