"""Making and opening the folder for `git worktree add ../topic`, while git waits at its exec.

The question comes before git starts, since git makes the branch before it tries the folder.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from ..base import content
from ..base.paths import ancestors, touches, within, within_any
from ..base.text import quote
from ..base.threads import off_loop
from ..decision.routing import Route
from ..errors import BrokerError
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox.grants import granted_writable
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


class NewWorktrees:
    """One for each session. A folder stays open for as long as it holds its worktree."""

    def __init__(self, owner: FolderOwner) -> None:
        self._owner, self._places = owner, owner.places
        self._made: dict[str, list[str]] = {}
        """For each folder that git has yet to fill, it and its parents, if they are new."""
        self._closing: set[str] = set()

    def wanted(self, request: ExecRequest, route: Route, tree: Tree) -> str | None:
        """The folder, if the installed git is to add a worktree where it cannot write."""
        places = self._places
        if route.where in (None, "host") or not places.backend.follows_table or request.writable:
            return None
        if (given := _destination(request)) is None:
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
        try:
            for path in reversed([folder, *ancestors(folder)]):
                if not os.path.lexists(path):
                    with content.parent_of(path) as (above, name):
                        os.mkdir(name, dir_fd=above)
                    made.append(path)
            await open_folder(self._owner, spelled, write=True)
        except BaseException as error:
            _remove(made)
            if isinstance(error, OSError):
                raise BrokerError(f"cannot make {quote(folder)}: {error.strerror}") from None
            raise
        self._made[folder] = made
        self._places.worktrees.add(folder)

    def git_ended(self, folder: str) -> None:
        """Git keeps a worktree whose hook has failed, so its status does not tell."""
        made = self._made.pop(folder, [])
        if not os.path.lexists(f"{folder}/.git"):
            _remove(made)
            self._begin_closing(folder)

    def are_closing(self) -> bool:
        """Close the folders that are gone, and say whether any closing is under way."""
        for folder in self._places.worktrees - self._closing:
            if not os.path.lexists(folder):
                self._begin_closing(folder)
        return bool(self._closing)

    def _begin_closing(self, folder: str) -> None:
        with suppress(BrokerError):  # The session is ending.
            self._owner.start(self._close, folder)
            self._closing.add(folder)

    async def _close(self, folder: str) -> None:
        try:
            await close_folder(self._owner, folder)
        finally:
            self._closing.discard(folder)
            self._places.worktrees.discard(folder)


def _remove(made: list[str]) -> None:
    for path in reversed(made):
        with suppress(OSError), content.parent_of(path) as (above, name):
            os.rmdir(name, dir_fd=above)
