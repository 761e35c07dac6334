"""Keeping a repository whole when git may not change a protected file in its working tree.

Git writes the files first, then the index, and then HEAD. So the question comes when it replaces
the index. After a no, that call fails, and the other files get back what the old index has.

A rebase takes the branch's own changes out and puts them in again, so its question waits for the
last commit. HEAD has moved by then, and a no puts back all that the rebase has done once it exits.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from ..base import content
from ..base.text import quote
from ..sandbox import gitnames
from .change import Action, FileChange
from .gitcontents import TODO
from .putback import UNKNOWN, Past, PutBack
from .scope import Scope, git_above

_MOST_KEPT = 256


class Checkout(Struct):
    """One git process."""

    by: FileChange
    execs: set[int]
    """Its own, and for a rebase those below it."""
    since: int = 0
    """When it last replaced the index with no question outstanding."""
    has_approval: bool = False
    is_ahead: bool = False
    """Whether it has replaced the index with a question outstanding."""
    is_refused: bool = False
    waits: list[range] = []


class Checkouts:
    """One for each job."""

    def __init__(self, scope: Scope, past: Past, put_back: PutBack) -> None:
        self._scope, self._past, self._put_back = scope, past, put_back
        self._known: dict[int, Checkout] = {}

    def of(self, change: FileChange) -> Checkout | None:
        """None unless it is git that makes the change."""
        ruling = change.ruling
        if ruling is None or os.path.basename(ruling.request.program) != "git":
            return None
        seq = ruling.seq or -change.pid
        if seq not in self._known:
            idle = [key for key, each in self._known.items() if not each.is_ahead]
            if len(idle) > _MOST_KEPT:
                del self._known[idle[0]]
            self._known[seq] = Checkout(change, {seq})
        return self._known[seq]

    def follow(self, change: FileChange) -> None:
        """What the hooks and helpers of a rebase change is a part of that rebase."""
        ruling = change.ruling
        if ruling and ruling.seq and (rebase := git_above(ruling.request, "rebase")):
            for each in self._known.values():
                if each.by.ruling and each.by.ruling.request is rebase:
                    each.execs.add(ruling.seq)

    def replaces_index(self, change: FileChange) -> bool:
        folder, name = os.path.split(change.other)
        is_index = change.action is Action.RENAME and gitnames.is_index(name)
        return is_index and self._scope.git_folder_of(change.other) == folder

    def may_wait(self, checkout: Checkout, index: str) -> bool:
        """Whether it is a rebase that has more commits to pick, and can be put back whole."""
        assert checkout.by.ruling is not None
        request = checkout.by.ruling.request
        goes_on = any(word.startswith(("--con", "--sk")) for word in request.argv)
        if git_above(request, "rebase") is not request or goes_on or checkout.has_approval:
            return False
        lines = content.read(f"{os.path.dirname(index)}/{TODO}").data.splitlines()
        return self._past.is_saving and any(line[:1].isalpha() for line in set(lines) - {b"noop"})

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

    def put_back(self, checkout: Checkout) -> str | None:
        """Returns what to tell the user."""
        whole, scope = checkout.is_ahead, self._scope
        states = self._past.former(checkout.execs, 0 if whole else checkout.since)
        checkout.is_refused = False
        self.passes(checkout)

        def counts(path: str) -> bool:
            if (folder := scope.git_folder_of(path)) is None:
                return not scope.is_protected(path)
            return whole and not path.startswith(f"{folder}/objects/")

        if states is not None:
            states = {path: former for path, former in states.items() if counts(path)}
        if states is None or (whole and UNKNOWN in states.values()):
            return (
                "git's other changes could not be put back, so the working tree does not match"
                " HEAD: look at `git status` before you commit"
            )
        if left := self._put_back.run(states, checkout.by, checkout.waits):
            first = quote(left[0].removeprefix(f"{scope.root}/"))
            more = f" and {len(left) - 1} more" if left[1:] else ""
            return f"git's change to {first}{more} could not be put back: look at `git status`"
        if whole:
            return "the rebase did not happen: the branch and its files are as they were before"
        return "git's changes to the other files were put back" if states else None
