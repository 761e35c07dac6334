"""Dropping what was saved for a change that never came.

A file must be copied before it is opened for writing, but a database is opened so to be read too.
Such a copy is on trial until its job is over.
"""

from __future__ import annotations

import os
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ...base.leases import is_held
from ..content import Beneath, identify
from ..records import State
from .layout import parts_of
from .parts import Parts

_LARGEST_COMPARED = 16 << 20  # A larger file counts as changed once its times have.


class Trial(Struct, eq=False):
    job: object
    beneath: Beneath
    path: str
    state: State
    ctime: int = 0
    """It is 0 unless any later write must change it."""
    is_link: bool = False
    """The part is the file itself, which was about to lose its name."""


class Trials:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._open: dict[int, list[Trial]] = {}  # by inode

    def note(self, state: State, trial: Trial | None = None) -> None:
        """A file has been saved. If it differs from its earlier copies, those are needed."""
        if trial is None and state.inode not in self._open:
            return
        with self._parts.lock:
            for earlier in list(self._open.get(state.inode, ())):
                if not earlier.is_link and earlier.state.digest != state.digest:
                    self._confirm(earlier)
            if trial is not None:
                self._open.setdefault(state.inode, []).append(trial)

    def review(self, job: object, *, over: bool, links_only: bool = False) -> set[str]:
        """Judge the trials of `job`, or of all jobs. Returns the digests of what was dropped."""
        with self._parts.lock:
            dropped = []
            for trial in [each for group in self._open.values() for each in group]:
                if job not in (None, trial.job) or (links_only and not trial.is_link):
                    continue
                verdict = self._is_unchanged(trial, over, is_last=job is None)
                if verdict:
                    self._close(trial)
                    dropped.append(trial)
                elif verdict is not None:
                    self._confirm(trial)
            if dropped:
                self._drop(dropped)
            return {trial.state.digest for trial in dropped}

    def _is_unchanged(self, trial: Trial, over: bool, is_last: bool) -> bool | None:
        """None if it is too soon to tell."""
        state = trial.state
        with suppress(OSError), trial.beneath.opened(trial.path, state) as fd:
            status = os.fstat(fd)
            if trial.is_link:
                return over or None
            now = replace(State.of(status), sparse=state.sparse)
            is_untouched = (now.stamp, status.st_ctime_ns) == (state.stamp, trial.ctime)
            if not is_untouched and (now.size != state.size or now.size > _LARGEST_COMPARED):
                return False
            if not over or (not is_last and is_held(fd)):
                return None
            if not is_untouched:
                identify("", now, trial.beneath.read(trial.path, now))
            return is_untouched or now.digest == state.digest
        return False

    def _close(self, trial: Trial) -> None:
        group = self._open[trial.state.inode]
        group.remove(trial)
        if not group:
            del self._open[trial.state.inode]

    def _confirm(self, trial: Trial) -> None:
        self._close(trial)
        for number in parts_of(trial.state.extents):
            self._parts.confirm(number)

    def _drop(self, trials: list[Trial]) -> None:
        others = (trial.state for group in self._open.values() for trial in group)
        needed = {number for state in others for number in parts_of(state.extents)}
        for trial in trials:
            for number in parts_of(trial.state.extents) - needed:
                if trial.is_link or self._parts.is_on_trial(number):
                    self._parts.remove(number)
