"""The job that a change comes from."""

from __future__ import annotations

from msgspec import Struct

from ..keeper.tree import Tree


class Origin(Struct, eq=False):
    tree: Tree
    command: int
    """Numbers the session's commands. An escalated job belongs to the command that started it."""
    first: Tree
    """The tree of that command."""
    spool: int = -1
    """The keeper's latest spool."""
    skipped: dict[str, int] = {}
    """How many changes it has made in each folder of `undo.skip`, and not yet recorded."""
    edited: int = 0
    """For an agent, the time of its last change, or 0 if it has started a command since."""

    @property
    def is_agent(self) -> bool:
        """Whether it is the process of a whole agent, which makes the file tools' edits."""
        return self.tree.root is not None and self.tree.root.relaunch is not None
