"""What a session has left that no diff shows."""

from __future__ import annotations

from ..base import locations
from ..base.text import say
from ..runtime.owner import Owner
from ..sandbox import kept_tmp

_MOST_MISSED = 3


def sum_up(owner: Owner, *, with_tmp: bool = True) -> None:
    """Call this after the session has ended."""
    if launchers := owner.changes.launchers():
        from ..undo.history.launchers import describe

        for line in describe(launchers, owner.setup.workspace.root):
            say(line)
    if (locations.state_dir() / "missed").exists():
        _mention_missed(owner.log.session)
    if with_tmp and (kept := kept_tmp.of_session(owner.log.session)):
        say(kept.describe())


def _mention_missed(session: str) -> None:
    from ..approval.missed import missed

    items = missed(session)
    for item in items[:_MOST_MISSED]:
        say(f"missed a question about {item.topic}: `{item.command}`")
    if len(items) > _MOST_MISSED:
        say(f"missed {len(items) - _MOST_MISSED} more: `execbroker approvals list`")
