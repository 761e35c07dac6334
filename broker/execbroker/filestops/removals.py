"""Keeping a folder whole when a protected file in it may not be removed.

`rm -rf` meets the protected files in no set order. The repository's history may be too large for
the undo store, so its question comes first. In any other folder, a no puts the rest back.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Sequence

from ..base import content
from ..base.content import MISSING, Content
from ..base.paths import within_any
from ..base.text import quote
from ..model import ExecRequest
from .change import Action, FileChange
from .drafts import Draft
from .edits import Edit
from .moves import git_files
from .putback import Past, PutBack
from .scope import Scope

_HISTORY = re.compile(
    r"(?s)(.*/)?(HEAD|index|packed-refs|objects/(\w\w/[0-9a-f]+|pack/pack-.*)"
    r"|(refs|logs|reftable|lfs/objects)/(.*/)?[^./][^/]*)"
)


class Removals:
    """One for each job."""

    def __init__(self, scope: Scope, past: Past, put_back: PutBack) -> None:
        self._scope, self._past, self._put_back = scope, past, put_back
        self.git_folder = f"{scope.root}/.git"

    def takes_history(self, change: FileChange, open_files: str) -> bool:
        """Whether it removes history on its way through the whole git folder.

        `open_files` is the process's `fd` folder. A program that walks a folder keeps it open.
        """
        name = change.path.removeprefix(f"{self.git_folder}/")
        if change.action is not Action.UNLINK or change.futile or name == change.path:
            return False
        if not _HISTORY.fullmatch(name) or not self._scope.is_protected(self.git_folder):
            return False
        try:
            fds = os.listdir(open_files)
        except OSError:
            return False
        return any(_leads_to(f"{open_files}/{fd}", self.git_folder) for fd in fds)

    def of_git_folder(self) -> list[Edit]:
        """What its removal means for protected files."""
        folder = self.git_folder
        inside = [Edit(each.path, each.after, MISSING) for each in git_files(folder, folder)]
        return [Edit(folder, Content(stat.S_IFDIR), MISSING), *inside]

    def folders_of(self, refused: Sequence[Draft]) -> list[str]:
        """The folders that were to go with these."""
        gone = [draft.path for draft in refused if draft.removes]
        folders = [path for path in gone if content.read(path).kind == stat.S_IFDIR]
        return folders + list(filter(None, map(self._scope.git_folder_of, gone)))

    def put_back(self, folders: Sequence[str], by: FileChange) -> str | None:
        """Returns what to tell the user, if anything stays removed."""
        if not folders or by.ruling is None:
            return None
        name = quote(min(folders).removeprefix(f"{self._scope.root}/"))
        if (states := self._past.former({by.ruling.seq or -1}, 0)) is None:
            return f"what was removed from {name} before the question could not be put back"
        removed = {
            path: former
            for path, former in states.items()
            if former.mode and within_any(path, folders) and not os.path.lexists(path)
        }
        if left := self._put_back.run(removed, by):
            return f"{left} could not be put back: `execbroker undo` may restore more"
        return None


def walker_of(change: FileChange) -> tuple[int, ExecRequest | None]:
    """The process and the exec that choose what goes. `find -exec` starts an `rm` for each file."""
    request = change.ruling.request if change.ruling else None
    if request and request.parent and os.path.basename(request.parent.program) == "find":
        return request.parent.pid, request.parent
    return change.pid, request


def _leads_to(link: str, path: str) -> bool:
    try:
        return os.readlink(link) == path
    except OSError:
        return False
