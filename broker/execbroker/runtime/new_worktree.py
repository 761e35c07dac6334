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
from ..decision.routing import Route, Ruling
from ..errors import BrokerError
from ..escalation.context import Context
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox.grants import granted_writable
from ..sandbox.table import Access
from ..sandbox.worktree_places import objection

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


class NewWorktree:
    def __init__(self, context: Context, folder: str, spelled: str) -> None:
        self._context, self._spelled = context, spelled
        self.folder = folder
        self._made: list[str] = []

    @classmethod
    def wanted_by(
        cls, context: Context, request: ExecRequest, route: Route, tree: Tree
    ) -> NewWorktree | None:
        """None unless this git is the installed one, and adds a worktree where it cannot write."""
        places = context.places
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
        spelled = os.path.normpath(given)
        is_plain = os.path.realpath(spelled) == folder and not touches(spelled, table.writable)
        return cls(context, folder, spelled if is_plain else folder)

    async def check(self) -> None:
        """Raise `BrokerError` unless a yes could open the folder."""
        places = self._context.places
        why = places.cannot_open(write=True)
        if why or (why := await off_loop(objection, self.folder, places.profile.paths.latest)):
            raise BrokerError(f"{quote(self.folder)} cannot be opened for a worktree: {why}")

    async def open(self) -> None:
        """Raises `BrokerError`, and then leaves nothing behind."""
        await self.check()  # The question may have been open for long.
        try:
            for path in reversed([self.folder, *ancestors(self.folder)]):
                if not os.path.lexists(path):
                    with content.parent_of(path) as (above, name):
                        os.mkdir(name, dir_fd=above)
                    self._made.append(path)
            await self._context.open_folder(self._spelled, write=True)
        except BaseException as error:
            self._take_back()
            if isinstance(error, OSError):
                raise BrokerError(f"cannot make {quote(self.folder)}: {error.strerror}") from None
            raise

    def follow(self, ruling: Ruling) -> None:
        """Take the folder back unless git makes a worktree of it."""
        ruling.on_exit = self._git_ended
        if ruling.route.where is None:
            self._take_back()

    def _git_ended(self) -> None:
        """Git keeps a worktree whose hook has failed, so its status does not tell."""
        if not os.path.lexists(f"{self.folder}/.git"):
            self._take_back()

    def _take_back(self) -> None:
        with suppress(OSError):
            while self._made:
                with content.parent_of(self._made.pop()) as (above, name):
                    os.rmdir(name, dir_fd=above)
        self._context.places.close_folder(self.folder)
