"""Making and opening the folder for `git worktree add ../topic`, while git waits at its exec.

The question comes before git starts, since git makes the branch before it tries the folder.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from msgspec import Struct

from ..base import content
from ..base.paths import ancestors, touches, within, within_any
from ..base.text import quote
from ..base.threads import off_loop
from ..decision.routing import Route
from ..errors import BrokerError
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox.grants import granted_writable
from ..sandbox.helpers import keep_to_pass
from ..sandbox.table import Access
from ..sandbox.worktree_places import objection
from .folders import FolderOwner, close_folder, open_folder

_OPTIONS_WITH_VALUE = ("-c", "--git-dir", "--work-tree", "--namespace", "--config-env")


def _destination(request: ExecRequest) -> str | None:
    """The path that `git worktree add` is given, joined to the folder that it counts from."""
    cwd, words = request.cwd, iter(request.argv[1:])
    while (word := next(words, "")).startswith("-"):
        if word == "-C":
            cwd = os.path.join(cwd, next(words, ""))
        elif word in _OPTIONS_WITH_VALUE:
            next(words, None)
    if (word, next(words, "")) != ("worktree", "add"):
        return None
    operands = list(_operands(words))
    return os.path.join(cwd, operands[0]) if len(operands) in (1, 2) and operands[0] else None


def _operands(words: Iterator[str]) -> Iterator[str]:
    for word in words:
        if word in ("--", "--end-of-options"):
            yield from words
        elif word == "-" or not word.startswith("-"):
            yield word
        elif word[1:].lstrip("dfq") in ("b", "B") or (word[4:] and "--reason".startswith(word)):
            next(words, None)


class _Opened(Struct):
    fd: int
    """It follows the folder itself, whatever becomes of its path."""
    held: ExitStack
    made: list[str]
    """Until git has ended, the folder and its parents, if they are new."""

    def is_deleted(self) -> bool:
        try:
            return os.fstat(self.fd).st_nlink == 0
        except OSError:  # NFS has forgotten it.
            return True


class NewWorktrees:
    """One for each session. A folder stays open until it is deleted.

    None is closed sooner, since a process that is in it could go on writing there, unguarded.
    """

    def __init__(self, owner: FolderOwner) -> None:
        self._owner, self._places = owner, owner.places
        self._opened: dict[str, _Opened] = {}
        self._closing: set[str] = set()

    def wanted(self, request: ExecRequest, route: Route, tree: Tree) -> str | None:
        """The folder, if the installed git is to add a worktree where it cannot write."""
        places = self._places
        if route.where in (None, "host") or not places.backend.follows_table or request.writable:
            return None
        # An isolated session must not learn from the refusal where a link of the machine leads.
        if self._owner.setup.isolated or (given := _destination(request)) is None:
            return None
        folder, table = os.path.realpath(given), places.profile.paths.latest
        workspace, grant = table.names.workspace, route.verdict.grant
        granted = granted_writable([grant], workspace).folders if grant else ()
        if within_any(folder, (*table.writable, *granted)):
            return None
        if table.lookup(folder).access is Access.PRIVATE:
            # The sandbox has a /tmp of its own. Only beside the project is the machine's meant.
            above, root = os.path.dirname(workspace.root), tree.place.keeper.root
            if not within(folder, above) or (root and os.path.lexists(f"{root}{folder}/.git")):
                return None
        return folder

    async def check(self, folder: str) -> None:
        """Raise `BrokerError` unless a yes could open the folder."""
        why = self._places.cannot_open(write=True)
        if self._owner.setup.gate != "trace":
            why = why or "the shell gate cannot protect its files: use --write on a folder above"
        if why or (why := await off_loop(objection, folder, self._places.profile.paths.latest)):
            raise BrokerError(f"{quote(folder)} cannot be opened for a worktree: {why}")

    async def open(self, folder: str, request: ExecRequest) -> None:
        """Raises `BrokerError`, and then leaves nothing behind."""
        await self.check(folder)  # The question may have been open for long.
        spelled = os.path.normpath(_destination(request) or folder)
        if os.path.realpath(spelled) != folder or touches(spelled, self._places.writable.folders):
            spelled = folder
        made: list[str] = []
        held = self._owner.scratch.held.enter_context(ExitStack())
        try:
            for path in reversed([folder, *ancestors(folder)]):
                if not os.path.lexists(path):
                    with content.parent_of(path) as (above, name):
                        os.mkdir(name, dir_fd=above)
                    made.append(path)
            fd = keep_to_pass(os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW), held)
            await open_folder(self._owner, spelled, write=True)
        except BaseException as error:
            held.close()
            _remove(made)
            if isinstance(error, OSError):
                raise BrokerError(f"cannot make {quote(folder)}: {error.strerror}") from None
            raise
        self._opened[folder] = _Opened(fd, held, made)
        self._places.worktrees.add(folder)

    def git_ended(self, folder: str) -> None:
        """Git keeps a worktree whose hook has failed, so its status does not tell."""
        if opened := self._opened.get(folder):
            made, opened.made = opened.made, []
            if not os.path.lexists(f"{folder}/.git"):
                _remove(made)
                self.are_closing()

    def are_closing(self) -> bool:
        """Close the folders that have been deleted, and say whether any closing is under way."""
        for folder in self._opened.keys() - self._closing:
            # In this order, a deletion in between does not pass for a move.
            is_missing = not os.path.lexists(folder)
            if self._opened[folder].is_deleted():
                with suppress(BrokerError):  # The session is ending.
                    self._owner.start(self._close, folder)
                    self._closing.add(folder)
            elif is_missing:  # It has been moved, which is a loss as for any writable folder.
                self._forget(folder)
        return bool(self._closing)

    async def _close(self, folder: str) -> None:
        try:
            await close_folder(self._owner, folder)
        finally:
            self._closing.discard(folder)
            self._forget(folder)

    def _forget(self, folder: str) -> None:
        self._opened.pop(folder).held.close()
        self._places.worktrees.discard(folder)


def _remove(made: list[str]) -> None:
    for path in reversed(made):
        with suppress(OSError), content.parent_of(path) as (above, name):
            os.rmdir(name, dir_fd=above)
