"""Answering the calls in a git folder that do not take the usual way through a draft."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from ..base import content
from ..base.content import MISSING, Content
from ..base.threads import off_loop
from ..sandbox import gitnames
from ..sandbox.gitindex import LARGEST_INDEX
from .change import Action, FileChange, Tell
from .drafts import Draft, Drafts
from .edits import Edit
from .gitcontents import STATE, TODO, without_new_commands
from .githidden import harm_to_hidden
from .gitrerere import MERGE_RR
from .review import Review
from .scope import Scope, git_above

_NO_REPLACE = 1  # RENAME_NOREPLACE
_NOT_CREATING = (Action.UNLINK, Action.RMDIR, Action.CHMOD)


class Answer(Enum):
    AS_USUAL = auto()
    GO_ON = auto()
    DONE = auto()


class GitStops:
    """One for each job. A refusal raises `OSError`."""

    def __init__(self, review: Review, scope: Scope, drafts: Drafts, tell: Tell) -> None:
        self._review, self._judge = review, review.git
        self._scope = scope
        self._drafts = drafts
        self._tell = tell

    async def answer(self, change: FileChange) -> Answer:
        action, scope = change.action, self._scope
        target = change.other if action is Action.RENAME else change.path
        if action is Action.WRITE and target.endswith(".lock") and scope.is_guarded(target):
            hidden = scope.hidden_folders()
            if hidden and (harm := await off_loop(harm_to_hidden, change, hidden)):
                self._review.refuse([change], harm)
                raise OSError(errno.EACCES, "")
        if not scope.is_guarded(target) or scope.is_granted(target):
            return Answer.AS_USUAL
        folder = scope.git_folder_of(target)
        name = target.removeprefix(f"{folder}/")
        if action not in _NOT_CREATING and not change.futile and gitnames.is_sign(target):
            scope.expect_sign(target)
        if action is Action.MKDIR and not change.futile and scope.completes_git_folder(target):
            return await self._complete(change)
        if action in (Action.SYMLINK, Action.RENAME, Action.LINK) and not scope.is_protected(
            target
        ):
            return await self._link(change, target, folder)
        if not folder or change.refused or scope.has_entry(target):
            return Answer.AS_USUAL
        if action is Action.UNLINK and scope.may_remove(folder, name):
            if (draft := self._drafts.staged.get(target)) is not None:
                self._drafts.retire(draft, None)
                return Answer.DONE if change.futile else Answer.GO_ON
            return Answer.GO_ON
        if action is Action.CHMOD and name == "config" and not change.mode & stat.S_IWOTH:
            # This is how `git init` finds out whether the file system keeps modes.
            return Answer.AS_USUAL if target in self._drafts.staged else Answer.GO_ON
        if action is Action.RENAME and (name in (*STATE, MERGE_RR) or gitnames.is_index(name)):
            return await self._replace(change, folder, name)
        if action is Action.WRITE and name in STATE and not change.before and _may_create(change):
            # Git ends by removing what it finds in the folder, where it would not find a draft.
            self._tell(change)
            content.write(target, Content(stat.S_IFREG, 0o644))
        return Answer.AS_USUAL

    def keeps_back(self, draft: Draft, leaving: int | None) -> bool:
        """Whether it is the todo list of a rebase that still runs, and may yet get to its end."""
        if not draft.path.endswith(f"/{TODO}") or (ruling := draft.change.ruling) is None:
            return False
        rebase = git_above(ruling.request, "rebase")
        return rebase is not None and rebase.pid != leaving and self._review.is_running(rebase.pid)

    async def _complete(self, change: FileChange) -> Answer:
        """The last folder is made that git needs to take the one above for a repository."""

        def make() -> None:
            self._tell(change)
            with content.parent_of(change.path) as (folder, name):
                os.mkdir(name, change.mode & 0o777, dir_fd=folder)

        return await self._settle(Edit(change.path, MISSING, Content(stat.S_IFDIR)), change, make)

    async def _link(self, change: FileChange, target: str, folder: str | None) -> Answer:
        """A link in a git folder needs a yes under any name, since git writes through it."""
        if change.action is Action.SYMLINK:
            link = Content(stat.S_IFLNK, 0, os.fsencode(change.other))
        elif change.action is Action.RENAME and change.flags & ~_NO_REPLACE:
            moves_folder = stat.S_ISDIR(change.other_before)
            if folder or moves_folder or self._scope.git_folder_of(change.path):
                raise OSError(errno.EINVAL, "")
            return Answer.AS_USUAL
        else:
            is_rename = change.action is Action.RENAME
            source = change.path if is_rename else change.other
            if not folder or not stat.S_ISLNK(change.before if is_rename else change.other_before):
                return Answer.AS_USUAL
            if self._scope.is_fixed(source) or self._scope.is_protected(source):
                raise OSError(errno.EXDEV, "")  # `mv` then makes a new link.
            if is_rename and change.flags and change.other_before:
                raise OSError(errno.EEXIST, "")
            link = content.read(source)
        if change.futile or change.refused or (folder and _is_probe(target, link)):
            return Answer.GO_ON
        if not folder:
            real = os.path.realpath(os.path.join(os.path.dirname(target), change.other))
            if not self._scope.is_unguarded(real):
                return Answer.GO_ON
            if not await off_loop(self._judge.is_unreviewed, real):
                self._review.arrivals.doubt(target, "", partial(self._judge.is_unreviewed, target))
                return Answer.GO_ON
        await self._settle(Edit(target, content.read(target), link), change)
        if change.action is Action.RENAME:
            content.write(change.path, MISSING)
        return Answer.DONE

    async def _replace(self, change: FileChange, folder: str, name: str) -> Answer:
        """Git replaces these files all the time, so a harmless one is not even logged."""
        source, target, drafts = change.path, change.other, self._drafts
        is_plain = stat.S_ISREG(change.before) and not change.flags
        if not is_plain or self._scope.is_fixed(source) or self._scope.is_protected(source):
            return Answer.AS_USUAL
        times, new = os.lstat(source), content.read(source, LARGEST_INDEX)
        old = b"" if gitnames.is_index(name) else content.read(target).data
        if new.kind != stat.S_IFREG:
            return Answer.AS_USUAL
        if await off_loop(self._judge.is_plain, folder, name, old, new.data):
            if (draft := drafts.staged.get(target)) is not None:
                drafts.retire(draft, None)
        elif name == TODO and change.ruling and git_above(change.ruling.request, "rebase"):
            # The job reads the draft, and the question comes only if the rebase stops early.
            drafts.stage(target, change, new)
            new = new._replace(data=without_new_commands(old, new.data))
        else:
            return Answer.AS_USUAL
        self._tell(change)
        content.write(target, new)  # It is a copy, as a process may still have the original open.
        with content.parent_of(target) as (above, last):  # Git compares files' times with this.
            ns = times.st_atime_ns, times.st_mtime_ns
            os.utime(last, ns=ns, dir_fd=above, follow_symlinks=False)
        content.write(source, MISSING)
        return Answer.DONE

    async def _settle(
        self, edit: Edit, change: FileChange, apply: Callable[[], None] | None = None
    ) -> Answer:
        if not await self._review.settle([edit], change, apply):
            raise OSError(errno.EACCES, "")
        return Answer.DONE


def _is_probe(path: str, link: Content) -> bool:
    """Whether it is the link by which git and libgit2 find out if the file system has links."""
    return link.data == b"testing" and bool(re.fullmatch(r".*/(t|_git2_)\w{6,16}", path))


def _may_create(change: FileChange) -> bool:
    return change.flags & (os.O_CREAT | os.O_EXCL) == os.O_CREAT
