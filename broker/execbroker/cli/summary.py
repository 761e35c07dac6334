"""What a session has left that no diff shows."""

from __future__ import annotations

from ..base.text import say
from ..runtime.owner import Owner
from ..sandbox import kept_tmp


def sum_up(owner: Owner, *, with_tmp: bool = True) -> None:
    """Call this after the session has ended."""
    if launchers := owner.changes.launchers():
        from ..undo.history.launchers import describe

        for line in describe(launchers, owner.setup.workspace.root):
            say(line)
    if with_tmp and (kept := kept_tmp.of_session(owner.log.session)):
        say(kept.describe())
