"""A session's part in undo: what it asks of each job keeper, and whose changes are whose."""

from __future__ import annotations

import itertools
from functools import partial
from typing import TYPE_CHECKING

from ..decision.recorder import Recorder
from ..filestops.change import FileChange
from ..keeper.held import Handlers, HeldCall
from ..keeper.places import Places
from ..keeper.tree import Tree
from ..setup import Setup
from ..wire.protocol import Kind, Watch, Watched
from .origin import Origin

if TYPE_CHECKING:
    from .capture import Capture


class Changes:
    """One for each session. It is a `Listener`, for the changes that the broker holds anyway."""

    def __init__(self, setup: Setup, session: str, places: Places, recorder: Recorder) -> None:
        self._parts = setup, session, places, recorder
        self._origins: dict[int, Origin] = {}
        self._numbers = itertools.count(1)
        self._capture: Capture | None = None
        undo = setup.settings.undo
        self.watched: list[Watched] = []
        """What undo asks of each job's keeper."""
        if undo.enabled:
            self.watched += [(Watch.SAVED, folder) for folder in setup.workspace.folders]
            self.watched += [(Watch.SKIPPED, f"/{name.rstrip('/')}") for name in undo.skip]

    @property
    def capture(self) -> Capture:
        if self._capture is None:
            from .capture import Capture  # Many commands change nothing.

            self._capture = Capture(*self._parts, self._numbers)
        return self._capture

    def job_began(self, tree: Tree) -> Handlers:
        if not self.watched:
            return {}
        # A tree's `moved` set is all that the trees below it know of it.
        above = self._origins.get(id(tree.above[-1])) if tree.above else None
        if above is not None:
            above.edited = 0
        # What an agent starts is a command in its own right.
        if above is None or above.is_agent:
            origin = Origin(tree, next(self._numbers), tree)
        else:
            origin = Origin(tree, above.command, above.first)
        self._origins[id(tree.moved)] = origin
        return {Kind.CHANGE: partial(self._take, origin), Kind.WRITERS: partial(self._open, origin)}

    def _take(self, origin: Origin, call: HeldCall) -> None:
        self.capture.take(origin, call)

    def _open(self, origin: Origin, call: HeldCall) -> None:
        if self._capture is not None:
            time, threads, *inodes = call.numbers
            self._capture.writers(origin, time, inodes, over=not threads)

    def hear(self, change: FileChange, tree: Tree) -> None:
        origin = self._origins.get(id(tree.moved))
        if origin is not None and not change.refused and not change.late:
            self.capture.hear(origin, change)

    def job_ended(self, tree: Tree) -> None:
        origin = self._origins.pop(id(tree.moved), None)
        if origin is not None and self._capture is not None:
            self._capture.job_ended(origin)

    def close(self) -> None:
        if self._capture is not None:
            self._capture.close()
