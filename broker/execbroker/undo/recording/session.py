"""A session's part in undo: what it asks of each job keeper, and whose changes are whose."""

from __future__ import annotations

import time
from collections.abc import Container, Mapping
from functools import partial
from typing import TYPE_CHECKING

from ...base.ending import Ending
from ...base.text import printable
from ...decision.recorder import Recorder
from ...decision.routing import Ruling
from ...keeper.held import Handlers, HeldCall
from ...keeper.places import Places
from ...keeper.tree import Tree
from ...model import ExecRequest
from ...secrets.masking import mask_text
from ...setup import Setup
from ...wire.protocol import Kind, Watch, Watched
from .origin import Counter, LiveCommand, Origin

if TYPE_CHECKING:
    from ...filestops.change import FileChange
    from ...filestops.putback import Former
    from .capture import Capture

_LONGEST = 200


def _bounded(text: str) -> str:
    """It is masked before it is cut, since half a secret would not be recognized."""
    text = printable(mask_text(text[: 64 * _LONGEST]))
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


class Changes:
    """One for each session. It is a `Listener`, for the changes that the broker holds anyway."""

    def __init__(self, setup: Setup, session: str, places: Places, recorder: Recorder) -> None:
        self._setup, self._recorder = setup, recorder
        self._parts = setup, session, places, recorder
        self._origins: dict[int, Origin] = {}
        self._counter = Counter()
        self._background: set[Origin] = set()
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

            self._capture = Capture(*self._parts)
        return self._capture

    def add_folder(self, folder: str) -> None:
        """One more folder is about to be writable."""
        if self.watched and (Watch.SAVED, folder) not in self.watched:
            self.watched.append((Watch.SAVED, folder))
        if self._capture is not None:
            self._capture.add_folder(folder)

    def gits_of(self, request: ExecRequest) -> Container[int]:
        return self.capture.formers.gits_of(request) if self.watched else ()

    def former(self, execs: Container[int], since: int) -> dict[str, Former] | None:
        return self.capture.former(execs, since) if self.watched else None

    def launchers(self) -> dict[str, str]:
        """The launchers that other programs than package managers changed, and by what."""
        if self._capture is None:
            return {}
        from .naming import text_of

        return {path: text_of(by) for path, by in self._capture.launchers.changed.items()}

    def begin_turn(self, prompt: str, ids: Mapping[str, str]) -> int:
        """The prompt stays out of the log. The journal gets a line of it, if the turn needs one."""
        first = prompt.lstrip().partition("\n")[0].rstrip()
        number = self._counter.begin_turn(_bounded(first) if self.watched else "")
        self._recorder.note("turn", turn=number, ids={k: _bounded(v) for k, v in ids.items()})
        return number

    def job_began(self, tree: Tree, traced: bool) -> Handlers:
        # A tree's `moved` set is all that the trees below it know of it.
        above = self._origins.get(id(tree.above[-1])) if tree.above else None
        if above is not None:
            above.edited = 0
        # What an agent starts is a command in its own right.
        live = self._counter.command(tree) if above is None or above.is_agent else above.live
        origin = self._origins[id(tree.moved)] = Origin(tree, self._counter, live)
        if traced and self.watched:
            take, writers = partial(self._take, origin), partial(self._open, origin)
            return {Kind.CHANGE: take, Kind.WRITERS: writers}
        if not live.unrecorded:
            gate = "shell" if self._setup.gate == "shell" else "unwatched"
            live.unrecorded = gate if self.watched else "off"
            if tree.root is None:
                tree.on_exec = partial(self._first_exec, live)
            else:
                self._unrecorded(live, None)
        return {}

    def _first_exec(self, live: LiveCommand, ruling: Ruling) -> None:
        live.tree.on_exec = None
        self._unrecorded(live, ruling)

    def own_shell_ran(self, tree: Tree, ruling: Ruling) -> None:
        """A shell that the application spawned has no job, so its end is never known."""
        live = self._counter.command(tree)
        live.ended, live.unrecorded = live.started, "own" if self.watched else "off"
        self._unrecorded(live, ruling)

    def _unrecorded(self, live: LiveCommand, ruling: Ruling | None) -> None:
        """Say so in the journal, or an undo would take an older command for the last."""
        from ..store.journal import journals
        from .naming import command_lines

        if not self.watched and self._capture is None:
            try:
                if not journals(self._setup.workspace.root):
                    return
            except OSError:
                return
        self.capture.write(*command_lines(live, ruling))

    def command_ended(self, tree: Tree, _: Ending) -> None:
        """The first process of the tree's job has ended."""
        origin = self._origins.get(id(tree.moved))
        if origin is not None and (live := origin.live).tree is tree and not live.ended:
            live.ended = time.time_ns()
            if live.written:
                from ..records import Ended

                self.capture.write(Ended(live.number, live.ended))

    def _take(self, origin: Origin, call: HeldCall) -> None:
        self.capture.take(origin, call)

    def _open(self, origin: Origin, call: HeldCall) -> None:
        if self._capture is not None:
            time, threads, *inodes = call.numbers
            if threads and origin.live.ended and origin.live.written and not origin.is_agent:
                self._note_background(origin, alive=True)
            self._capture.writers(origin, time, inodes, over=not threads)

    def _note_background(self, origin: Origin, *, alive: bool) -> None:
        from ..records import Background

        if alive != (origin in self._background):
            self._background ^= {origin}
            self.capture.write(Background(origin.command, alive))

    def hear(self, change: FileChange, tree: Tree) -> None:
        origin = self._origins.get(id(tree.moved))
        if self.watched and origin is not None and not change.refused and not change.late:
            self.capture.hear(origin, change)

    def job_ended(self, tree: Tree) -> None:
        origin = self._origins.pop(id(tree.moved), None)
        if origin is not None and self._capture is not None:
            self._capture.job_ended(origin)
            self._note_background(origin, alive=False)

    def close(self) -> None:
        if self._capture is not None:
            self._capture.close()
