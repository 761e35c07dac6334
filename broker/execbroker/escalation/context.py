"""The parts of a live session that its requests, escalations and network may use."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ..base.tasks import Starter
from ..credentials.keyring import Keyring
from ..decision.recorder import Recorder
from ..keeper.job import Job
from ..keeper.places import Places
from ..keeper.spawn import Spawn
from ..keeper.tree import Tree
from ..setup import Setup
from ..wire.line import Line
from .variables import Variables

if TYPE_CHECKING:
    from ..decision.asking import Asking

WatchHalts = Callable[[Callable[[], None]], None]
"""Takes a function to call whenever the wrapper gets SIGSTOP."""


class Context(Protocol):
    """A session's `Owner`, as the modules below `runtime` see it."""

    setup: Setup
    places: Places
    keyring: Keyring
    variables: Variables
    recorder: Recorder
    start: Starter
    asking: Callable[[], Asking]

    def start_job(self, line: Line, spawn: Spawn, tree: Tree, traced: bool) -> Job:
        """This is how an escalated command gets a gate of its own."""
