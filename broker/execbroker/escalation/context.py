"""The parts of a session that an escalation needs."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from ..base.tasks import Starter
from ..decision.recorder import Recorder
from ..keeper.job import Job
from ..keeper.places import Places
from ..keeper.spawn import Spawn
from ..keeper.tree import Tree
from ..setup import Setup
from ..wire.line import Line
from .variables import Variables

WatchHalts = Callable[[Callable[[], None]], None]
"""Takes a function to call whenever the wrapper gets SIGSTOP."""


class Context(Struct, frozen=True, kw_only=True):
    setup: Setup
    places: Places
    variables: Variables
    recorder: Recorder
    start: Starter
    start_job: Callable[[Line, Spawn, Tree, bool], Job]
    """Starts a command, traced or not. This is how an escalated command gets a gate of its own."""
