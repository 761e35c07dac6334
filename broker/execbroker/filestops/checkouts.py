"""Keeping a repository whole when git may not change a protected file in its working tree.

Git writes the files first, then the index, and then HEAD. So the question comes when it replaces
the index. After a no, that call fails, and the other files get back what the old index has.

A command of several steps would then be left half done, with an autostash not applied or a commit
that `--continue` skips. So all its changes are put back when it exits, in the git folder too.

A rebase takes the branch's own changes out and puts them in again, so it may go ahead, and its
question waits for the last commit.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from ..base import content
from ..model import ExecRequest
from ..sandbox import gitnames
from .change import Action, FileChange
from .gitcontents import TODO
from .putback import UNKNOWN, Former, Past, PutBack, Steps
from .scope import Scope, subcommand_of

_MOST_KEPT = 256
_OF_SEVERAL_STEPS = ("am", "cherry-pick", "merge", "rebase", "revert", "stash")
_REF = re.compile(r"(?s)(HEAD|packed-refs|(refs|reftable)/.*)(?<!\.lock)")


class Checkout(Struct):
    """One git command, with the gits that it starts if it has several steps."""

    request: ExecRequest
    by: FileChange
    since: int = 0
    """When it last replaced the index with no question outstanding."""
    has_approval: bool = False
    is_ahead: bool = False
    """Whether it has replaced the index with a question outstanding."""
    is_refused: bool = False
    waits: list[range] = []
    """The times at which it was held for a question."""


class Checkouts:
    """One for each job."""

    def __init__(self, scope: Scope, past: Past, put_back: PutBack) -> None:
        self._scope, self._past, self._put_back = scope, past, put_back
        self._known: dict[int, Checkout] = {}

    def of(self, change: FileChange) -> Checkout | None:
        """None unless it is git that makes the change."""
        if change.ruling is None or not _is_git(request := change.ruling.request):
            return None
        above = request.parent
        while above is not None and _is_git(above):
            request = above if subcommand_of(above) in _OF_SEVERAL_STEPS else request
            above = above.parent
        checkout = self._known.pop(id(request), None) or Checkout(request, change)
        if len(self._known) > _MOST_KEPT:
            idle = (key for key, it in self._known.items() if not (it.is_ahead or it.is_refused))
            self._known.pop(next(idle, 0), None)
        self._known[id(request)] = checkout
        return checkout

    def replaces_index(self, change: FileChange) -> bool:
        folder, name = os.path.split(change.other)
        is_index = change.action is Action.RENAME and gitnames.is_index(name)
        return is_index and self._scope.git_folder_of(change.other) == folder

    def may_wait(self, checkout: Checkout, change: FileChange) -> bool:
        """Whether it is a rebase that has more commits to pick, and can be put back whole."""
        if subcommand_of(checkout.request) != "rebase" or change.pid != checkout.request.pid:
            return False
        lines = content.read(f"{os.path.dirname(change.other)}/{TODO}").data.splitlines()
        if not any(line[:1].isalpha() for line in set(lines) - {b"noop"}):
            return False
        return checkout.is_ahead or self._whole(checkout) is not None

    def passes(self, checkout: Checkout) -> None:
        checkout.since, checkout.is_ahead = time.clock_gettime_ns(time.CLOCK_BOOTTIME), False

    @contextmanager
    def waiting(self, checkout: Checkout | None) -> Iterator[None]:
        began = time.time_ns()
        try:
            yield
        finally:
            if checkout is not None:
                checkout.waits.append(range(began, time.time_ns()))

    def refused(self) -> list[Checkout]:
        return [each for each in self._known.values() if each.is_refused]

    def is_put_back_at_exit(self, checkout: Checkout) -> bool:
        return checkout.is_ahead or self._whole(checkout) is not None

    def put_back(self, checkout: Checkout) -> Steps:
        """Returns what to tell the user."""
        states = whole = self._whole(checkout)
        if whole is None and not checkout.is_ahead:
            states = self._former(checkout, checkout.since, with_git_folder=False)
        checkout.is_refused = False
        self.passes(checkout)
        if states is None:
            return (
                "git's other changes could not be put back, so the working tree does not match"
                " HEAD: look at `git status` before you commit"
            )
        gits = {path: states[path] for path in states if self._scope.git_folder_of(path)}
        files = {path: states[path] for path in states if path not in gits}
        left = yield from self._put_back.run(files, checkout.by)
        if not (left and _has_stash(gits)):
            left = (yield from self._put_back.run(gits, checkout.by)) or left
        if left:
            return f"git's change to {left} could not be put back: look at `git status`"
        if whole is not None:
            name = subcommand_of(checkout.request)
            return f"`git {name}` did not happen: the branch and its files are as they were before"
        return "git's changes to the other files were put back" if states else None

    def _whole(self, checkout: Checkout) -> dict[str, Former] | None:
        """All that it has changed, if it has several steps and that can safely be put back."""
        name, words = subcommand_of(checkout.request), checkout.request.argv
        # A rebase that goes on keeps the commit in its todo list, and can go on again.
        goes_on = name == "rebase" and any(word.startswith(("--con", "--sk")) for word in words)
        if name not in _OF_SEVERAL_STEPS or goes_on or checkout.has_approval:
            return None
        if (states := self._former(checkout, 0, with_git_folder=True)) is None:
            return None
        gits = set(filter(self._scope.git_folder_of, states))
        needed = states if _has_stash(gits) else gits
        return None if any(states[path].is_unknown for path in needed) else states

    def _former(
        self, checkout: Checkout, since: int, with_git_folder: bool
    ) -> dict[str, Former] | None:
        """A file or a ref that somebody else has changed since git did counts as unknown."""
        states = self._past.former(self._past.gits_of(checkout.request), since)
        if states is None:
            return None
        found = {}
        for path, former in states.items():
            folder = self._scope.git_folder_of(path)
            name = path.removeprefix(f"{folder}/")
            if folder and (not with_git_folder or name.startswith(("objects/", "lfs/"))):
                continue
            if folder or not self._scope.is_protected(path):
                is_work = not folder or _REF.fullmatch(name)
                is_newer = is_work and _is_newer(path, former, checkout.waits)
                found[path] = UNKNOWN if is_newer else former
        return found


def _is_git(request: ExecRequest) -> bool:
    return os.path.basename(request.program) == "git"


def _has_stash(git_files: Iterable[str]) -> bool:
    """A new stash has the only copy of what cannot be put back, so it must then stay."""
    return any(path.lower().endswith("stash") for path in git_files)


def _is_newer(path: str, former: Former, waits: list[range]) -> bool:
    """Whether the file has changed while git was held, or after git had gone on to another."""
    with suppress(OSError):
        if not os.path.isdir(path) or os.path.islink(path):
            changed = os.lstat(path).st_ctime_ns
            return changed > (former.until or changed) or any(changed in wait for wait in waits)
    return False
