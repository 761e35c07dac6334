"""Folders whose files gain or lose protection together: by a rename, or as a new git folder."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ..base import content
from ..base.content import MISSING, Content
from ..base.leases import is_held
from ..sandbox import gitnames
from ..sandbox.gitfiles import hash_width, read_start
from ..sandbox.gitindex import LARGEST_INDEX, stays_in_tree
from ..sandbox.protected_names import DEPENDENCIES
from .edits import Edit
from .scope import Scope

_MOST_IN_GIT_FOLDERS = 5000  # protected files in one change


def edits_of_move(source: str, target: str, scope: Scope, now_at: str) -> list[Edit]:
    """What the rename means for protected files. The folder is read at `now_at`."""
    found = git_files(now_at, target, scope.git_folder_of(target))
    edits = {edit.path: edit for edit in found if not scope.is_granted(edit.path)}
    for folder, folders, files in os.walk(now_at, onerror=_fail):
        links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
        folders[:] = sorted(set(folders) - set(DEPENDENCIES))
        for name in sorted([*files, *links]):
            rest = f"{folder}/{name}"[len(now_at) :]
            if (path := target + rest) in edits:
                continue
            # What a git folder protects depends on what else is there, which `git_files` knows.
            if scope.is_protected(path) and (
                scope.has_entry(path) or not scope.git_folder_of(path)
            ):
                edits[path] = Edit(path, MISSING, _plain(content.read(now_at + rest)))
            elif (
                now_at == source
                and scope.is_protected(source + rest)
                and not gitnames.is_index(name)
            ):
                edits[path] = Edit(source + rest, content.read(source + rest), MISSING)
    completes = now_at == source and scope.completes_git_folder(target)
    return [*edits.values(), *([Edit(target, MISSING, Content(stat.S_IFDIR))] if completes else [])]


def git_files(now_at: str, path: str, git_folder: str | None = None) -> list[Edit]:
    """The creation of all that git would obey in the folder `now_at`, once that is at `path`.

    `git_folder` is the one that would hold the folder, or that it would be.
    """
    edits = list(islice(_git_files(now_at, path, git_folder), _MOST_IN_GIT_FOLDERS + 1))
    if len(edits) > _MOST_IN_GIT_FOLDERS:
        raise OSError(errno.E2BIG, "a git folder would hold too many files that are not git's")
    return edits


def _git_files(now_at: str, path: str, git_folder: str | None) -> Iterator[Edit]:
    pending = [(now_at, path, git_folder)]
    while pending:
        now_at, path, git_folder = pending.pop()
        with os.scandir(now_at) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        if gitnames.is_git_folder(path, has := gitnames.names_in(now_at)):
            git_folder = path
        elif git_folder not in (None, path) and has(".git"):
            is_tree = gitnames.may_be_tree(path.removeprefix(f"{git_folder}/"))
            git_folder = None if is_tree else git_folder
        for entry in entries:
            inner = f"{path}/{entry.name}"
            name = inner.removeprefix(f"{git_folder}/")
            if entry.is_dir(follow_symlinks=False):
                pending.append((entry.path, inner, git_folder))
            elif entry.name.lower() == ".git" or (git_folder and _is_obeyed(entry, name)):
                yield Edit(inner, MISSING, _plain(content.read(entry.path)), git_folder or "")


def _is_obeyed(entry: os.DirEntry[str], name: str) -> bool:
    if entry.is_symlink():
        return True
    if gitnames.is_index(name) and not _has_other_writers(entry.path):  # It may be very large.
        width = hash_width(os.path.dirname(entry.path))
        return not stays_in_tree(read_start(entry.path, LARGEST_INDEX), width)
    return not gitnames.is_free(name)


class Adoption:
    """The files that are already in the folders that some edits may turn into git folders."""

    def __init__(self, edits: Sequence[Edit]) -> None:
        self._own = [edit.path for edit in edits]
        self._signs = [
            edit.path
            for edit in edits
            if edit.before == MISSING and gitnames.is_sign(edit.path)
            if os.path.isdir(folder := os.path.dirname(edit.path))
            if not gitnames.is_git_folder(folder, gitnames.names_in(folder))
        ]
        self.edits = self._find()

    def _find(self) -> list[Edit]:
        folders = dict.fromkeys(map(os.path.dirname, self._signs))
        found = [edit for folder in folders for edit in git_files(folder, folder, folder)]
        return [edit for edit in found if edit.path not in self._own]

    def confirm(self) -> None:
        """The edits are made. Spoil the git folder again unless it holds what was reviewed."""
        try:
            for edit in self.edits:
                if edit.after.kind == stat.S_IFREG and _has_other_writers(edit.path):
                    content.write(edit.path, edit.after)
            if self._find() != self.edits:
                raise OSError(errno.ESTALE, "something else has changed it meanwhile")
        except OSError:
            for sign in self._signs:
                _rename(sign, f"{sign}.untrusted-{os.urandom(4).hex()}")
            raise


def _has_other_writers(path: str) -> bool:
    with content.parent_of(path) as (folder, name):
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        return os.fstat(fd).st_nlink > 1 or is_held(fd) is not False
    finally:
        os.close(fd)


def move(
    source: str, target: str, scope: Scope, edits: list[Edit], tell: Callable[[], None]
) -> None:
    """Rename the folder, provided that it still holds what `edits` showed."""
    created = [edit for edit in edits if edit.before == MISSING and edit.path != target]
    tell()
    _rename(source, target)
    try:
        if edits_of_move(source, target, scope, target) != created:
            raise OSError(errno.ESTALE, "something else has changed it meanwhile")
    except OSError:
        _rename(target, source)
        raise
    for edit in created:  # A process may still have the original open.
        content.write(edit.path, edit.after)


def _rename(source: str, target: str) -> None:
    with content.parent_of(source) as (old, name), content.parent_of(target) as (new, new_name):
        os.rename(name, new_name, src_dir_fd=old, dst_dir_fd=new)


def _plain(found: Content) -> Content:
    if found.kind not in (stat.S_IFREG, stat.S_IFLNK):
        raise OSError(errno.EPERM, "a protected name must be a file or a link")
    return found


def _fail(error: OSError) -> None:
    raise error
