"""Why a path stays as it is."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    LASTING = "it will not go away by itself, so the undo after a partial one goes past it"
    PASSING = "it can be cleared, so the undo after a partial one tries again"
    UNASKED = "it needs a yes, and there was no terminal to ask on"
    NAMED = "it is only named, and stops nothing"


class Reason(NamedTuple):
    text: str
    kind: Kind = Kind.LASTING
    follows: bool = False
    """Whether the path stays only because another one does."""


CHANGED = Reason("it has changed since")
SHARED = Reason("another program may have written to it while the command ran")
INCOMPLETE = Reason("the record of it is incomplete")
NO_FOLDER = Reason("its folder is no longer there", follows=True)
NOT_EMPTY = Reason("it holds files that are not being taken back", follows=True)
RUNNING = Reason("a command that still runs is writing it", Kind.NAMED)
SKIPPED = Reason("undo.skip names it", Kind.NAMED)
HOLDS_NAMED = Reason("it holds what is left", Kind.NAMED, follows=True)
DECLINED = Reason("it is protected, and restoring it was not approved")
UNASKED = Reason("it is protected, and there is no terminal to ask on", Kind.UNASKED)


def unkept(why: str) -> Reason:
    return Reason(f"what is there now cannot be kept for a redo: {why}", Kind.PASSING)
