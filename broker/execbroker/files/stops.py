"""Telling each job keeper which file changes matter, and passing on what it reports."""

from __future__ import annotations

from ..keeper.held import HeldCall
from ..keeper.places import Places
from ..keeper.tree import Tree
from ..wire.line import Line
from ..wire.protocol import Kind
from .change import Action, FileChange, Listener


class FileStops:
    """One for each session."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self.listeners: list[Listener] = []

    def watch(self, line: Line, tree: Tree) -> JobFiles | None:
        """Call this just before a traced job's SPAWN. None means that it need not stop."""
        wanted = [f"r{folder}" for listener in self.listeners for folder in listener.reported]
        wanted += [f"h{folder}" for listener in self.listeners for folder in listener.held]
        if tree.place.where == "host":
            if not wanted:
                return None
            quiet: tuple[str, ...] = ("",)
        else:
            quiet = ("/dev", "/proc", "/tmp", *self._places.profile.writable)
        line.send(Kind.WATCH, strings=[*wanted, *(f"q{folder}" for folder in quiet)])
        return JobFiles(self.listeners, tree)


class JobFiles:
    """The file changes of one job."""

    def __init__(self, listeners: list[Listener], tree: Tree) -> None:
        self._listeners = listeners
        self._tree = tree

    def take(self, call: HeldCall) -> None:
        self._tell(FileChange.of(call))
        call.reply()

    def _tell(self, change: FileChange) -> None:
        if change.action < Action.LOOK and not change.futile:
            for listener in self._listeners:
                listener.hear(change, self._tree)
