"""What some programs of the running session found at the paths that they have changed."""

from __future__ import annotations

from collections.abc import Container
from functools import partial
from pathlib import Path

from ...filestops.putback import NOTHING, UNKNOWN, Former
from ..records import State, Step
from ..store.journal import Journal


def former_states(path: Path, execs: Container[int], since: int) -> dict[str, Former]:
    """`path` is the session's journal, and `since` is a time of its steps."""
    journal, found = Journal(path), dict[str, Former]()

    def former(state: State | None, step: Step) -> Former:
        if state is None:
            return NOTHING
        if state.is_folder:
            return Former(state.mode)
        if step.unsaved or not state.has_content or (state.size and not state.extents):
            return UNKNOWN
        return Former(state.mode, state.mtime, partial(journal.read, state) if state.size else list)

    for step in reversed(journal.lines):
        if not isinstance(step, Step) or step.exec not in execs or step.time < since:
            continue
        if step.operation in ("write", "put"):
            found[step.path] = former(step.before, step)
        elif step.to:  # What is renamed is not saved, but git renames only what it has just made.
            found[step.path], found[step.to] = UNKNOWN, former(step.replaced, step)
    return found
