"""Answering one job's calls that concern protected files, so that they seem to work as usual.

A write goes to a draft. The drafts of a process are settled together when it exits, or sooner if
they are closed and the job starts or ends a program, or has left them alone for a while. A rename
onto a protected name brings the whole file, so it is settled at once. A move from another mount is
a copy and then a removal, and the copy is settled before that removal. `checkouts.py` and
`removals.py` keep a refusal from leaving the work of git or of `rm -r` half done.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from ..base import content
from ..base.content import MISSING, Content
from ..base.paths import within
from ..base.threads import off_loop
from ..keeper.held import HeldCall
from ..sandbox.protect.stubs import is_stub
from ..wire.protocol import Outcome
from . import moves, worktrees
from .change import Action, FileChange, Tell
from .checkouts import Checkout, Checkouts
from .drafts import Draft, Drafts
from .edits import Edit
from .gitstops import Answer, GitStops
from .putback import Past, PutBack, Steps
from .removals import Removals, Walker, walker_of
from .review import Review
from .scope import Scope

_NO_REPLACE = 1  # RENAME_NOREPLACE
_EXCHANGE = 2  # RENAME_EXCHANGE
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_PLAIN = (stat.S_IFREG, stat.S_IFLNK)
_IDLE_SECONDS = 3


class _Step(IntEnum):
    """These are in the order of `enum stepping` in csrc/keeper/files/stops.c."""

    OFF = 0
    ON = 1
    REMOVALS_TOO = 2


class _Reply(NamedTuple):
    then: Outcome = Outcome.GO_ON
    error: int = 0
    path: str | None = None


_GO_ON, _DONE = _Reply(), _Reply(Outcome.DONE)


def _failing(number: int) -> _Reply:
    return _Reply(error=number)


class Staging:
    def __init__(self, review: Review, scope: Scope, tell: Tell, tmpdir: str, past: Past) -> None:
        self._scope = scope
        self._tell = tell
        self._drafts = Drafts(tmpdir)
        self._review = review
        self._git = GitStops(review, scope, self._drafts, tell)
        put_back = PutBack(scope, review.git, tell)
        self._checkouts = Checkouts(scope, past, put_back)
        self._removals = Removals(scope, past, put_back)
        self._may_take_history: dict[Walker, bool] = {}
        """The answer about the git folder, by process and exec."""
        self._idle: anyio.CancelScope | None = None
        self._putting_back: Iterator[None] = iter(())
        self._changed_at = 0.0
        self._turn = anyio.Lock(fast_acquire=True)
        self._must_fail: set[int] = set()
        self._movers: dict[int, str] = {}
        """The processes that move by copying, each with the path that holds its originals."""
        self.lost_a_change = False
        """Whether a change was refused too late to make its own process fail."""

    async def answer(self, call: HeldCall, change: FileChange) -> None:
        await worktrees.wait_for_config(change)
        async with self._turn:
            try:
                if change.action < Action.LOOK:
                    await self._scope.refresh()
                reply = await self._answer(change)
            except OSError as error:
                reply = _failing(error.errno or errno.EIO)
            if reply is _GO_ON:
                self._tell(change)
            self._note_mover(change, reply)
            step = _Step.REMOVALS_TOO if self._movers else _Step.ON
            step = step if self._drafts or self._must_fail else _Step.OFF
            call.reply(reply.error, reply.then, step, strings=[reply.path] if reply.path else [])
            if change.action < Action.LOOK:
                self._changed_at = time.monotonic()
        if self._idle is None and change.action < Action.LOOK and self._idle_batches():
            with anyio.CancelScope() as self._idle:
                await self._settle_when_idle()
            self._idle = None

    def _idle_batches(self) -> list[list[Draft]]:
        """Git has its own time for the question. A removal may yet take the whole folder."""
        batches = [each for each in self._batches(None).values() if not _only_removes(each)]
        return [batch for batch in batches if not self._checkouts.of(batch[0].change)]

    async def _settle_when_idle(self) -> None:
        """A server or an editor may neither exit nor start a program for hours."""
        while self._idle_batches():
            await anyio.sleep(_IDLE_SECONDS)
            async with self._turn:
                is_idle = time.monotonic() - self._changed_at >= _IDLE_SECONDS
                for batch in self._idle_batches() if is_idle else ():
                    if not any(draft.is_open() for draft in batch):
                        await self._settle_late(batch)

    def _note_mover(self, change: FileChange, reply: _Reply) -> None:
        if change.action is Action.EXIT:
            self._movers.pop(change.pid, None)
        elif change.ruling and os.path.basename(change.ruling.request.path) == "mv":
            self._movers[change.pid] = "/"  # The keeper does not hold every rename that fails.
        elif change.action is Action.RENAME and reply.error == errno.EXDEV:
            self._movers[change.pid] = change.path

    async def _would_lose_original(self, change: FileChange) -> bool:
        """Whether this removes what was to be moved, although its copy has been refused."""
        source = self._movers.get(change.pid)
        if source is None or not within(change.path, source):
            return False
        own = (draft for draft in self._drafts.staged.values() if draft.change.pid == change.pid)
        if copies := [draft for draft in own if os.path.lexists(draft.file)]:
            await self._settle(copies, copies[0].change)
        return change.pid in self._must_fail

    def close(self) -> None:
        """The job is gone."""
        if self._idle is not None:
            self._idle.cancel()
        _finish(self._putting_back)
        drafts = list(self._drafts.staged.values())
        if lost := [draft for draft in drafts if not draft.is_applied()]:
            self._review.refuse([draft.intent() for draft in lost], "the command was ended first")
        for draft in (*drafts, *self._drafts.lingering):
            self._drafts.retire(draft, None)
        for writer in dict.fromkeys(draft.change.pid for draft in lost):
            batch = [draft for draft in lost if draft.change.pid == writer]
            _finish(self._told(self._after_refusal(batch)))
        for checkout in self._checkouts.refused():
            _finish(self._told(self._checkouts.put_back(checkout)))

    def _told(self, steps: Steps) -> Iterator[None]:
        self._review.say((yield from steps))

    async def _put_back(self, steps: Steps) -> None:
        """A signal must not cut a refusal short. If the job ends, the rest is done at once."""
        self._putting_back = rest = self._told(steps)
        try:
            with anyio.CancelScope(shield=True):
                for _ in rest:
                    await anyio.lowlevel.checkpoint()
        finally:
            _finish(rest)

    async def _answer(self, change: FileChange) -> _Reply:
        action, path, scope = change.action, change.path, self._scope
        if action in (Action.EXEC, Action.EXIT):
            return await self._pause(change)
        if action is Action.LOOK:
            draft = self._drafts.staged.get(path)
            return _Reply(Outcome.REDIRECT, path=draft.file) if draft else _GO_ON
        if worktrees.answer(change, scope, self._review, self._tell):
            return _DONE
        if action in (Action.UNLINK, Action.RMDIR) and await self._would_lose_original(change):
            return _failing(errno.EACCES)
        if action in (Action.UNLINK, Action.RMDIR) and not await self._may_remove(change):
            return _failing(errno.EACCES)
        if self._checkouts.replaces_index(change) and not await self._may_replace_index(change):
            return _failing(errno.EACCES)
        paths = [path, change.other] if action in (Action.RENAME, Action.LINK) else [path]
        protected = [each for each in paths if scope.is_protected(each)]
        if any(map(scope.is_fixed, protected)) or any(map(scope.is_way, _new_links(change))):
            if change.refused or change.futile:
                return _GO_ON
            self._tell(replace(change, refused=True))
            return _failing(errno.EROFS)
        if (answer := await self._git.answer(change)) is not Answer.AS_USUAL:
            return _DONE if answer is Answer.DONE else _GO_ON
        made = [each for each in protected if scope.is_being_made(each, change.ruling)]
        is_staged = any(each in self._drafts.staged for each in paths)
        if made and made == protected and not change.refused and not is_staged:
            self._review.arrivals.expect(made)
            return _GO_ON
        if action is Action.RMDIR:
            return await self._remove_folder(change)
        if action is Action.RENAME and _moves_folder(change):
            return await self._move_folder(change)
        if not protected:
            return _GO_ON
        if action is Action.RENAME:
            return await self._rename(change)
        return self._make_folder(change) if action is Action.MKDIR else self._stage(change)

    async def _may_remove(self, change: FileChange) -> bool:
        """The question about the whole git folder comes before any history goes."""
        folder = self._removals.git_folder
        if not within(change.path, folder) or self._checkouts.of(change):
            return True
        self._removals.note(change)
        walker, _ = key = walker_of(change)
        if key not in self._may_take_history:
            open_files = map(self._review.open_files, {walker, change.pid})
            if not self._removals.takes_history(change, open_files):
                return True
            edits = await off_loop(self._removals.of_git_folder)
            self._may_take_history[key] = await self._review.allows_removal(folder, edits, change)
            if not self._may_take_history[key]:
                for draft in self._batches(None).get(change.pid, ()):
                    if within(draft.path, folder):
                        self._drafts.retire(draft, None)
                self._must_fail.add(walker)
                await self._put_back(self._removals.put_back([folder], change))
        return self._may_take_history[key]

    async def _may_replace_index(self, change: FileChange) -> bool:
        if (checkout := self._checkouts.of(change)) is None:
            return True
        batch = self._in_working_tree(self._batches(None).get(change.pid, []))
        if not checkout.is_refused and not all(draft.is_applied() for draft in batch):
            if self._checkouts.may_wait(checkout, change):
                checkout.is_ahead = True
                return True
            await self._settle(batch, change, keeps=True)
        if not checkout.is_refused:
            self._checkouts.passes(checkout)
            return True
        self._must_fail.add(change.pid)
        if not self._checkouts.is_put_back_at_exit(checkout):
            await self._put_back(self._checkouts.put_back(checkout))
        return False

    def _in_working_tree(self, drafts: Sequence[Draft]) -> list[Draft]:
        return [draft for draft in drafts if not self._scope.git_folder_of(draft.path)]

    def _checkout_of(self, batch: Sequence[Draft]) -> Checkout | None:
        return self._checkouts.of(batch[0].change) if self._in_working_tree(batch) else None

    def _after_refusal(self, batch: Sequence[Draft]) -> Steps:
        """Git's other changes are put back once it is held."""
        if checkout := self._checkout_of(batch):
            checkout.is_refused = True
            if self._review.is_running(checkout.request.pid):
                self._must_fail.add(checkout.request.pid)
        elif not self._checkouts.of(by := batch[0].change):
            return (yield from self._removals.put_back(self._removals.folders_of(batch), by))
        return None

    def _stage(self, change: FileChange) -> _Reply:
        action, path, drafts = change.action, change.path, self._drafts
        if action is Action.LINK and not self._scope.is_protected(path):
            return _failing(errno.EXDEV)  # This is what a mount would make of it.
        now = drafts.read(path)
        if now.kind not in (0, *_PLAIN):  # The keeper goes by what it saw, so that must agree.
            return _GO_ON if now.kind == stat.S_IFMT(change.before) else _failing(errno.EACCES)
        creates = action in (Action.LINK, Action.SYMLINK, Action.MKNOD)
        if now != MISSING and (creates or (action is Action.WRITE and _is_exclusive(change))):
            return _failing(errno.EEXIST)
        if now == MISSING and not (creates or (action is Action.WRITE and _may_create(change))):
            return _failing(errno.ENOENT)
        if action is Action.WRITE:
            return _Reply(Outcome.REDIRECT, path=drafts.stage(path, change).file)
        if action is Action.UNLINK:
            if path not in drafts.staged and is_stub(os.lstat(path)):
                return _DONE
            new = MISSING
        elif action is Action.CHMOD and now.kind == stat.S_IFREG:
            new = now._replace(mode=change.mode & 0o777)
            if draft := drafts.staged.get(path):  # It may be open, so it must not be replaced.
                return _Reply(Outcome.REDIRECT, path=draft.file)
        elif action is Action.SYMLINK:
            new = Content(stat.S_IFLNK, 0, os.fsencode(change.other))
        elif action is Action.LINK:
            new = self._source(change.other)
        else:
            return _failing(errno.EPERM)
        drafts.stage(path, change, new)
        return _DONE

    def _source(self, path: str) -> Content:
        """The content of a file that is to get another name."""
        if self._scope.is_fixed(path):
            raise OSError(errno.EXDEV, "")  # `mv` then copies it, with the sandbox's own rights.
        if (found := self._drafts.read(path)).kind not in _PLAIN:
            raise OSError(errno.ENOENT if found == MISSING else errno.EPERM, "")
        return found

    def _make_folder(self, change: FileChange) -> _Reply:
        """An empty folder makes nothing run, so it needs no question."""
        if (draft := self._drafts.staged.get(change.path)) is not None:
            if draft.read() != MISSING or not stat.S_ISDIR(change.before):
                return _failing(errno.EEXIST)
            self._drafts.retire(draft, None)
            return _DONE
        if change.futile or not change.refused:
            return _GO_ON
        self._tell(replace(change, refused=False))
        with content.parent_of(change.path) as (folder, name):
            os.mkdir(name, change.mode & 0o777, dir_fd=folder)
        return _DONE

    async def _remove_folder(self, change: FileChange) -> _Reply:
        path, scope, drafts = change.path, self._scope, self._drafts
        if change.futile or scope.is_fixed(path) or path == scope.root:
            return _GO_ON
        inside = [draft for draft in drafts.staged.values() if within(draft.path, path)]
        if not (inside or change.refused or scope.holds_mount(path)):
            return _GO_ON
        names = {f"{path}/{name}" for name in os.listdir(path)}
        if not names <= drafts.staged.keys() or any(each.read() != MISSING for each in inside):
            return _failing(errno.ENOTEMPTY)
        if not inside and is_stub(os.lstat(path)):
            return _DONE  # It is not the project's, and `git clean` must not trip over it.
        batch = [*inside, drafts.stage(path, change, MISSING)]
        # If no question is needed, the name is free again at once.
        needs_none = all(self._review.goes_with(draft.path, [path]) for draft in batch)
        if needs_none and not await self._settle(batch, change):
            return _failing(errno.EACCES)
        return _DONE

    async def _rename(self, change: FileChange) -> _Reply:
        source, target, drafts = change.path, change.other, self._drafts
        if change.flags & ~_NO_REPLACE:
            return _failing(errno.EINVAL)
        if self._scope.is_fixed(target):
            return _failing(errno.EXDEV)
        new, old = self._source(source), drafts.read(target)
        if old != MISSING and change.flags:
            return _failing(errno.EEXIST)
        if old.kind == stat.S_IFDIR:
            return _failing(errno.EISDIR)
        if source == target:
            return _DONE
        if self._scope.is_protected(source):
            if self._scope.is_protected(target):
                renamed = drafts.stage(target, change, new)
                if source in drafts.staged:  # It may still be open.
                    os.rename(drafts.staged[source].file, renamed.file)
            else:
                self._review.apply([Edit(target, old, new)], change)
            drafts.stage(source, change, MISSING)
            return _DONE
        if not await self._review.settle([Edit(target, content.read(target), new)], change):
            self._must_fail.add(change.pid)  # `git switch` would only warn, and exit with 0.
            return _failing(errno.EACCES)
        if draft := drafts.staged.get(target):
            drafts.retire(draft, None)
        self._tell(replace(change, action=Action.UNLINK, other="", flags=0, refused=False))
        content.write(source, MISSING)
        return _DONE

    async def _move_folder(self, change: FileChange) -> _Reply:
        source, target, scope = change.path, change.other, self._scope
        if scope.is_fixed(target) or change.refused:
            return _GO_ON
        if change.flags & ~_NO_REPLACE:
            return _failing(errno.EINVAL)
        if change.flags and change.other_before:
            return _failing(errno.EEXIST)
        if scope.is_fixed(source):
            return _failing(errno.EXDEV)
        if not (edits := await off_loop(moves.edits_of_move, source, target, scope, source)):
            return _GO_ON
        if scope.holds_mount(source) or scope.holds_mount(target):
            return _failing(errno.EBUSY)
        if any(scope.is_fixed(edit.path) for edit in edits):
            return _failing(errno.EROFS)
        move = partial(moves.move, source, target, scope, edits, partial(self._tell, change))
        return _DONE if await self._review.settle(edits, change, move) else _failing(errno.EACCES)

    async def _pause(self, change: FileChange) -> _Reply:
        """A process is about to exec or exit."""
        leaving = change.pid if change.action is Action.EXIT else None
        self._drafts.revive(change)
        for writer, batch in self._batches(leaving).items():
            checkout = self._checkouts.of(batch[0].change)
            if checkout and checkout.is_refused:  # It has had its answer.
                for draft in batch:
                    self._drafts.retire(draft, None)
            elif writer == leaving:
                if not await self._settle(batch, batch[0].change):
                    self._must_fail.add(writer)
            elif not any(draft.is_open() for draft in batch):
                await self._settle_late(batch)
        for checkout in self._checkouts.refused():
            if checkout.request.pid == leaving or not self._review.is_running(checkout.request.pid):
                await self._put_back(self._checkouts.put_back(checkout))
        if leaving is not None:
            self._review.forget(leaving)
        if leaving not in self._must_fail:
            return _GO_ON
        await anyio.lowlevel.checkpoint_if_cancelled()  # After a signal, the exit comes again.
        self._must_fail.remove(leaving)
        return _GO_ON if change.flags & 0xFF else _Reply(Outcome.EXIT_FAILING)

    def _batches(self, leaving: int | None) -> dict[int, list[Draft]]:
        """The drafts by their writers."""
        batches: dict[int, list[Draft]] = {}
        for draft in self._drafts.staged.values():
            if not self._git.keeps_back(draft, leaving):
                batches.setdefault(draft.change.pid, []).append(draft)
        return batches

    async def _settle_late(self, batch: list[Draft]) -> None:
        """The writer has gone on, so only its exit status can tell its parent of a refusal."""
        by = batch[0].change
        if not await self._settle(batch, by):
            self.lost_a_change = True
            # The job is stepped until then, which the job's own status makes needless.
            if self._review.is_running(by.pid) and not self._review.is_first(by.pid):
                self._must_fail.add(by.pid)

    async def _settle(self, batch: list[Draft], by: FileChange, keeps: bool = False) -> bool:
        """With `keeps`, the job goes on seeing the drafts, whose inodes git's index has."""
        seen: dict[Draft, Content] = {}
        try:
            seen = {draft: draft.read() for draft in batch}
            edits = [
                Edit(draft.path, content.read(draft.path), new)
                for draft, new in seen.items()
                if (new.kind in _PLAIN or draft.removes) and new != draft.settled
            ]
        except OSError as error:
            self._review.refuse([draft.intent() for draft in batch], str(error.strerror))
            done = False
        else:
            with self._checkouts.waiting(self._checkouts.of(by)):
                done = await self._review.settle(edits, by)
        for draft in batch:
            if keeps and done and seen[draft].kind in _PLAIN:
                draft.settled = seen[draft]
            else:
                self._drafts.retire(draft, seen.get(draft))
        if not done and by.pid in self._movers:
            self._must_fail.add(by.pid)
        if not done:
            await self._put_back(self._after_refusal(batch))
        elif any(edit.before != edit.after for edit in edits) and (git := self._checkout_of(batch)):
            git.has_approval = True
            if git.is_ahead:
                self._checkouts.passes(git)
        return done


def _finish(steps: Iterator[None]) -> None:
    for _ in steps:
        pass


def _only_removes(batch: Sequence[Draft]) -> bool:
    return all(draft.change.action in (Action.UNLINK, Action.RMDIR) for draft in batch)


def _new_links(change: FileChange) -> list[str]:
    """The paths at which the change puts a symbolic link."""
    renames, other_is_link = change.action is Action.RENAME, stat.S_ISLNK(change.other_before)
    takes_other = change.action is Action.LINK or (renames and change.flags & _EXCHANGE)
    at_path = change.action is Action.SYMLINK or bool(takes_other and other_is_link)
    return [change.path] * at_path + [change.other] * (renames and stat.S_ISLNK(change.before))


def _moves_folder(change: FileChange) -> bool:
    is_exchange = bool(change.flags & _EXCHANGE)
    return stat.S_ISDIR(change.before) or (is_exchange and stat.S_ISDIR(change.other_before))


def _may_create(change: FileChange) -> bool:
    return bool(change.flags & os.O_CREAT)


def _is_exclusive(change: FileChange) -> bool:
    return change.flags & _EXCLUSIVE == _EXCLUSIVE
