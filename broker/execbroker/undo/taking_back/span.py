"""The workspace over the time that an undo covers: what is on disk, and what was there."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from ..content import Beneath
from ..records import UNKNOWN_SIZE, Seen, State, Step, same
from ..store.journal import Event, Journal
from .model import Node
from .plan import Plan

_LARGEST = 256 << 20
_LONG = 2 * 10**9


class Span:
    def __init__(self, beneath: Beneath, events: Sequence[Event]) -> None:
        self.beneath, self._events = beneath, events
        self.names = cache(self._names)
        self._since = events[0][1].time if events else 0
        self._states: dict[str, list[tuple[Journal, State | None]]] = {}
        """What was at each path before each step."""
        self._recorded: dict[str, set[str]] = {}
        self._journals: dict[int, Journal] = {}
        self._packs: dict[tuple[int, ...], bytes] = {}
        self.shared: set[str] = set()
        """The paths that someone else may have written while a command did."""
        for journal, event in events:
            if isinstance(event, Seen):
                if event.state and event.state.size == UNKNOWN_SIZE:
                    self.shared.add(event.path)
                continue
            self._journals[event.time] = journal
            for path, state in ((event.path, event.before), (event.to, event.replaced)):
                if path:
                    self._states.setdefault(path, []).append((journal, state))
                    self._record(path)

    def _record(self, path: str) -> None:
        while path:
            path, _, name = path.rpartition("/")
            if name in (names := self._recorded.setdefault(path, set())):
                return
            names.add(name)

    def _names(self, folder: str) -> set[str]:
        """Those that the folder has on disk, or that a step used."""
        found = set(self._recorded.get(folder, ()))
        with suppress(OSError):
            found.update(self.beneath.names(folder))
        return found

    def exists(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name in self.names(folder)

    def is_folder(self, path: str) -> bool:
        with suppress(OSError):
            if (state := self.beneath.state(path)) and state.is_folder:
                return True
        return path in self._recorded

    def versions(self, path: str, largest: int = _LARGEST) -> Iterator[bytes]:
        """Each content of the file that can be read, from the disk and from the store."""
        with suppress(OSError):
            state = self.beneath.state(path)
            if state and stat.S_ISREG(state.mode) and state.size <= largest:
                yield b"".join(self.beneath.read(path, state))
        saved = {x.digest: (journal, x) for journal, x in self._states.get(path, ()) if x}
        for journal, state in saved.values():
            if state.extents is not None and state.size <= largest:
                with suppress(OSError):
                    yield b"".join(journal.read(state))

    def start_of(self, path: str) -> bytes:
        with suppress(OSError):
            if (state := self.beneath.state(path)) and stat.S_ISREG(state.mode):
                state.size = min(state.size, 64)
                return b"".join(self.beneath.read(path, state))
        return b""

    def pack_index(self, plan: Plan, node: Node) -> bytes:
        if node.state.stamp not in self._packs:
            self._packs[node.state.stamp] = plan.model.content(node)
        return self._packs[node.state.stamp]

    def program(self, step: Step) -> str:
        text = self._journals[step.time].texts.get(step.exec, "")
        return os.path.basename(text.partition(" ")[0])

    def long_open(self, steps: Sequence[Step]) -> set[str]:
        """The files that these steps opened and that stayed open long enough to be edited too."""
        opened: dict[str, int] = {}
        found, times = set(), {step.time for step in steps if step.operation == "write"}
        for _, event in self._events:
            if isinstance(event, Seen):
                if event.time - opened.pop(event.path, event.time) > _LONG:
                    found.add(event.path)
            elif event.time in times:
                opened.setdefault(event.path, event.time)
        return found

    def lasts(self, path: str) -> bool:
        """Whether the file is still there after a short while."""
        for _ in range(10):
            if (status := self.beneath.status(path)) is None:
                return False
            if time.time_ns() - status.st_ctime_ns > 10**9:
                break
            time.sleep(0.05)
        return True

    def is_foreign(self, plan: Plan, path: str) -> bool:
        """Whether the plan leaves a file here that was written since, and is not taken back."""
        entry = plan.model.find(path)
        if entry is None or entry.now is None or entry.now.state.mtime < self._since:
            return False
        if entry.now.disk and entry.now.state.mtime > time.time_ns():  # A clock was wrong.
            return entry.now.changed >= self._since
        first = self._states[path][0][1] if path in self._states else None
        is_old = first is not None and first.mtime < self._since
        return not (is_old and same(plan.model.state(entry.now, first), first))
