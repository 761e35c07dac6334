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

    @property
    def is_agent(self) -> bool:
        """Whether it is a command that runs outside the plain sandbox from its start."""
        return self.tree is self.first and self.tree.place.where != "sandbox"
