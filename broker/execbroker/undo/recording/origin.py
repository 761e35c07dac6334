"""The job that a change comes from, and the command and the turn that the job belongs to."""

from __future__ import annotations

import itertools
import time

from msgspec import Struct

from ...keeper.tree import Tree

_PAUSE = 500_000_000  # After this many nanoseconds, an agent's next change is another edit.


class LiveTurn(Struct, eq=False):
    number: int
    time: int
    label: str
    written: bool = False
    """Whether the journal has its line."""


class LiveCommand(Struct, eq=False):
    number: int
    tree: Tree
    """That of its first job."""
    turn: LiveTurn | None
    started: int
    ended: int = 0
    unrecorded: str = ""
    written: bool = False
    """Whether the journal has its line."""


class Counter:
    """Numbers a session's commands and turns."""

    def __init__(self) -> None:
        self._commands = itertools.count(1)
        self.turn: LiveTurn | None = None

    def command(self, tree: Tree, started: int = 0) -> LiveCommand:
        return LiveCommand(next(self._commands), tree, self.turn, started or time.time_ns())

    def begin_turn(self, label: str) -> int:
        self.turn = LiveTurn(self.turn.number + 1 if self.turn else 1, time.time_ns(), label)
        return self.turn.number


class Origin(Struct, eq=False):
    tree: Tree
    counter: Counter
    live: LiveCommand
    """An escalated job belongs to the command that started it."""
    skipped: dict[str, int] = {}
    """How many changes it has made in each folder of `undo.skip`, and not yet recorded."""
    edited: int = 0
    """For an agent, the time of its last change, or 0 if it has started a command since."""

    @property
    def command(self) -> int:
        return self.live.number

    @property
    def is_agent(self) -> bool:
        """Whether it is the process of a whole agent, which makes the file tools' edits."""
        return self.tree.root is not None and self.tree.root.relaunch is not None

    def changes_between(self, first: int, last: int) -> None:
        """Call this before changes are recorded. Each edit by an agent is a command of its own."""
        if self.is_agent:
            if first - self.edited > _PAUSE or self.live.turn is not self.counter.turn:
                self.live = self.counter.command(self.tree, first)
                self.live.ended = last
            self.edited = last
