"""Keeping a folder whole when a protected file in it may not be removed.

`rm -rf` meets the protected files in no set order. The repository's history may be too large for
the undo store, so its question comes first, even if the objects go before any protected file does.
In any other folder, a no puts the rest back.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Sequence

from ..base import content
from ..base.content import MISSING, Content
from ..base.paths import within_any
from ..base.text import quote
from ..model import ExecRequest
from .change import Action, FileChange
from .drafts import Draft
from .edits import Edit
from .moves import git_files
from .putback import Past, PutBack, Steps
from .scope import Scope

_HISTORY = re.compile(
    r"(?s)(.*/)?(HEAD|index|packed-refs|objects/(\w\w/[0-9a-f]+|pack/pack-.*)"
    r"|(refs|logs|reftable|lfs/objects)/(.*/)?[^./][^/]*)"
)
_OBJECT = re.compile(r"objects/(\w\w/[0-9a-f]+|pack/pack-.*\.pack)")

Walker = tuple[int, ExecRequest | None]


class Removals:
    """One for each job."""

    def __init__(self, scope: Scope, past: Past, put_back: PutBack) -> None:
        self._scope, self._past, self._put_back = scope, past, put_back
        self.git_folder = f"{scope.root}/.git"
        self._execs: dict[Walker, set[int]] = {}
        """The execs by which each walker has removed something from the git folder."""

    def note(self, change: FileChange) -> None:
        if change.ruling and change.ruling.seq:
            self._execs.setdefault(walker_of(change), set()).add(change.ruling.seq)

    def takes_history(self, change: FileChange, open_files: Iterable[str]) -> bool:
        """Whether it removes history on its way through the git folder, or through all objects.

        `open_files` has the `fd` folders of it and its walker. Walking a folder keeps that open.
        """
        name = change.path.removeprefix(f"{self.git_folder}/")
        if change.action is not Action.UNLINK or change.futile or name == change.path:
            return False
        if not _HISTORY.fullmatch(name) or not self._scope.is_protected(self.git_folder):
            return False
        folders, (_, walker) = [self.git_folder], walker_of(change)
        if change.ruling and _was_given(change.ruling.request, self.git_folder):
            return True
        if _OBJECT.fullmatch(name) and not _is_empty(change.path):  # A crash leaves empty ones.
            if walker and os.path.basename(walker.program) == "xargs":
                return True  # Nobody can tell what else it will be given.
            folders.append(f"{self.git_folder}/objects")
        try:
            fds = [f"{each}/{fd}" for each in open_files for fd in os.listdir(each)]
        except OSError:
            return False
        return any(_target(fd) in folders for fd in fds)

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

    def put_back(self, folders: Sequence[str], by: FileChange) -> Steps:
        """Returns what to tell the user, if anything stays removed."""
        if not folders or by.ruling is None:
            return None
        name = quote(min(folders).removeprefix(f"{self._scope.root}/"))
        execs = {by.ruling.seq or -1, *self._execs.get(walker_of(by), ())}
        if (states := self._past.former(execs, 0)) is None:
            return f"what was removed from {name} before the question could not be put back"
        removed = {
            path: former
            for path, former in states.items()
            if former.mode and within_any(path, folders) and not os.path.lexists(path)
        }
        if left := (yield from self._put_back.run(removed, by)):
            return f"{left} could not be put back: `execbroker undo` may restore more"
        return None


def walker_of(change: FileChange) -> Walker:
    """The process and the exec that choose what goes. `find` and `xargs` start many an `rm`."""
    request = change.ruling.request if change.ruling else None
    if request and request.parent and os.path.basename(request.parent.program) in ("find", "xargs"):
        return request.parent.pid, request.parent
    return change.pid, request


def _was_given(request: ExecRequest, folder: str) -> bool:
    """Whether it is an `rm` that has the folder among its arguments."""
    paths = (os.path.normpath(os.path.join(request.cwd, word)) for word in request.argv[1:])
    return os.path.basename(request.path) == "rm" and folder in paths


def _is_empty(path: str) -> bool:
    try:
        return not os.lstat(path).st_size
    except OSError:
        return True


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""
