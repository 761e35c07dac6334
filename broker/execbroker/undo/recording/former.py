"""What some programs of the running session found at the paths that they have changed."""

from __future__ import annotations

import os
from collections.abc import Container
from functools import partial
from pathlib import Path

from ...decision.routing import Ruling
from ...errors import BrokerError
from ...filestops.putback import NOTHING, UNKNOWN, Former
from ...model import ExecRequest
from ..records import State, Step, boot_time
from ..store.journal import Journal
from .naming import seq_of

_LEEWAY = 100_000_000  # A step's time and a file's come from different clocks.


class FormerStates:
    """One for each session. `boot` is what its journal adds to `CLOCK_BOOTTIME`."""

    def __init__(self, boot: int) -> None:
        self._boot = boot
        self._gits: dict[tuple[int, int], set[int]] = {}
        self._skipped: dict[int, str] = {}

    def note(self, ruling: Ruling | None, skipped: str = "") -> None:
        """The exec changes a file, perhaps in a folder that undo skips."""
        if ruling is None or not (seq := seq_of(ruling)):
            return
        if skipped:
            self._skipped[seq] = skipped
        request: ExecRequest | None = ruling.request
        if os.path.basename(ruling.request.program) == "git":
            while request is not None:
                if os.path.basename(request.program) == "git":
                    self._gits.setdefault(_key(request), set()).add(seq)
                request = request.parent

    def gits_of(self, request: ExecRequest) -> set[int]:
        return self._gits.get(_key(request), set())

    def read(self, path: Path, execs: Container[int], since: int) -> dict[str, Former] | None:
        """`path` is the session's journal."""
        journal, since, offset = Journal(path), self._boot + since, boot_time() - self._boot
        try:
            steps = [line for line in journal.lines if isinstance(line, Step)]
        except (OSError, BrokerError):
            return None
        found = {folder: UNKNOWN for seq, folder in self._skipped.items() if seq in execs}
        latest: dict[int, str] = {}
        until: dict[str, int] = {}
        for step in steps:
            if step.exec not in execs or step.time < since or step.operation == "mode":
                continue
            until[latest.get(step.exec, "")] = step.time + offset + _LEEWAY
            target = latest[step.exec] = step.to or step.path
            until.pop(target, None)
            if not step.to:
                found.setdefault(target, _former(journal, step, step.before))
            elif found.setdefault(step.path, UNKNOWN) is UNKNOWN or step.operation == "exchange":
                found[target] = UNKNOWN  # What is renamed is not saved, so this is its only copy.
            else:
                found.setdefault(target, _former(journal, step, step.replaced))
        return {each: former._replace(until=until.get(each)) for each, former in found.items()}


def _key(request: ExecRequest) -> tuple[int, int]:
    """This tells it from others, and does not keep it and its parents in memory."""
    return id(request), hash(request)


def _former(journal: Journal, step: Step, state: State | None) -> Former:
    if state is None:
        return NOTHING
    if state.is_folder:
        return Former(state.mode)
    if step.unsaved or not state.has_content or (state.size and not state.extents):
        return UNKNOWN
    return Former(state.mode, state.mtime, partial(journal.read, state) if state.size else list)
