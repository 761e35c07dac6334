"""A file change that a process is about to make, as a FILE frame describes it."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from msgspec import Struct

from ..decision.routing import Ruling
from ..keeper.held import HeldCall
from ..keeper.tree import Tree


class Action(IntEnum):
    """These are in the order of `enum file_action` in csrc/keeper/files/files.h."""

    WRITE = 0
    UNLINK = 1
    RMDIR = 2
    RENAME = 3
    LINK = 4
    SYMLINK = 5
    MKDIR = 6
    MKNOD = 7
    CHMOD = 8
    # Listeners never hear of these three.
    LOOK = 9
    EXEC = 10
    EXIT = 11


class FileChange(Struct, frozen=True):
    """It was read before the call ran, so the call may yet fail. Its paths are the sandbox's."""

    action: Action
    path: str
    """The real path. Only its last part can be a link."""
    other: str = ""
    """Where a rename goes, what a hard link is made from, or the text of a symbolic link."""
    flags: int = 0
    """Those of `open`, `renameat2` or `linkat`."""
    mode: int = 0
    """The mode that the call asks for."""
    before: int = 0
    """The `st_mode` of what is at `path`, or 0 if nothing is."""
    other_before: int = 0
    late: bool = False
    """Whether the process has not waited, so that the change may have been made already."""
    refused: bool = False
    """Whether a read-only mount or the broker stops it. What Landlock stops is not marked."""
    futile: bool = False
    """Whether it would fail or change nothing. Listeners never hear of such a call."""
    pid: int = 0
    ruling: Ruling | None = None
    """The exec that the process descends from."""
    guarded: bool = False
    """Whether the keeper holds it because it may concern a protected file."""
    explained: bool = False
    """Whether the user has been told already why it was refused."""

    @classmethod
    def of(cls, call: HeldCall) -> FileChange:
        action, flags, mode, before, other_before, refused, futile, guarded = call.numbers
        path, other = call.strings
        return cls(
            Action(action),
            path,
            other,
            flags,
            mode,
            before,
            other_before,
            call.replied,
            bool(refused),
            bool(futile),
            call.pid,
            call.ruling,
            guarded=bool(guarded),
        )


Tell = Callable[[FileChange], None]
Listener = Callable[[FileChange, Tree], None]
"""It is called on the event loop, in order for one job, and before the end of the process.

It hears of every refused change, and may hear of more than it asked the keeper for. It hears of a
change that the broker makes for a process just before that is made.
"""
