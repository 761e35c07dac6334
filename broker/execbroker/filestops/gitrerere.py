"""Keeping rerere in the working tree.

The next commit copies each file that `MERGE_RR` names into `rr-cache`, which a sandbox reads, or
writes a resolution from there into that file. Git checks no path, and follows links.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator

from ..base.paths import within_any
from ..sandbox import gitfiles
from ..sandbox.entries import Effect, Origin
from ..sandbox.table import Access, PathTable

MERGE_RR = "MERGE_RR"
_RECORD = r"(?:[0-9a-f]{24})?[0-9a-f]{40}(?:\.[0-9]+)?\t([^\0]+)\0"


def tree_of(git_folder: str, root: str) -> str | None:
    """The working tree from which git takes the paths."""
    if tree := gitfiles.configured_tree(git_folder):
        return tree
    if git_folder == gitfiles.git_dir_of(root):
        return root
    entry = git_folder if git_folder.endswith("/.git") else None
    entry = entry or gitfiles.read_pointer(f"{git_folder}/gitdir")
    return entry and os.path.dirname(entry)


def names_only(data: bytes, tree: str | None, is_allowed: Callable[[str], bool]) -> bool:
    """Whether each record names an allowed path in the tree, with no link on the way."""
    text = os.fsdecode(data)
    if len(data) >= gitfiles.SMALL or not re.fullmatch(f"(?:{_RECORD})*+", text):
        return False
    paths = (f"{tree}/{name}" if name[0] != "/" else "" for name in re.findall(_RECORD, text))
    return all(tree and os.path.realpath(path) == path and is_allowed(path) for path in paths)


def has_strayed(git_folder: str, table: PathTable) -> bool:
    """Whether the folder's `MERGE_RR` leads to anything but files that the sandbox can read."""
    workspace = table.names.workspace

    def is_open(path: str) -> bool:
        is_hidden = table.lookup(path).access is Access.HIDDEN
        return within_any(path, workspace.folders) and not is_hidden

    data = gitfiles.read_start(f"{git_folder}/{MERGE_RR}")
    return not names_only(data, tree_of(git_folder, workspace.root), is_open)


def strayed(table: PathTable) -> Iterator[str]:
    """Such files in the known repositories. A command can put a link in any conflict's place."""
    workspace = table.names.workspace
    known = map(os.path.split, table.paths(Effect.PROTECT, origin=Origin.GIT))
    folders = {folder for folder, name in known if name in ("config", "commondir")}
    for folder in folders | {os.path.realpath(f"{workspace.root}/.git")}:
        if os.access(path := f"{folder}/{MERGE_RR}", os.F_OK):
            # The user may be merging in a worktree that is out of the sandbox's reach.
            tree = tree_of(folder, workspace.root) or ""
            is_ours = within_any(tree, workspace.folders) and within_any(path, table.writable)
            if is_ours and has_strayed(folder, table):
                yield path
