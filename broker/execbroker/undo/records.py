"""The lines of a journal, as docs/internals/undo-store.md gives them. No I/O."""

from __future__ import annotations

import os
import stat
import time
from typing import Literal
from urllib.parse import quote, unquote_to_bytes

from msgspec import Struct

VERSION = 2
PERMISSIONS = 0o1777  # The setuid and setgid bits are neither compared nor restored on a file.
UNKNOWN_SIZE = -1  # It marks a result that was overwritten before it was read, and matches no file.

Operation = Literal["write", "put", "mode", "rename", "exchange"]
Change = Literal["create", "modify", "delete", "rename", "mode"]

UNSAVED = {
    "large": "it was too large to save",
    "full": "the undo store or its disk was full",
    "ignored": "git ignores it, and it gave way to other files in the undo store",
    "unreadable": "it could not be read",
    "hidden": "the sandbox hides it",
    "special": "it was a socket or a device",
    "skipped": "undo.skip names it",
}

UNRECORDED = {
    "shell": "it ran behind the shell gate",
    "unwatched": "it ran a program under watch=False",
    "off": "undo was switched off for its session",
    "own": "it ran in a shell that the application started itself",
}


class State(Struct, omit_defaults=True, gc=False):
    """What was at a path. None stands for nothing."""

    mode: int
    inode: int = 0
    links: int = 1
    size: int = 0
    mtime: int = 0
    digest: str = ""
    """Of a file's content or a link's text, if that was read."""
    entries: str = ""
    """For git's index, a digest that a refresh does not change."""
    extents: list[int] | None = None
    """Where the store has the content, as places and lengths in turn. None if it has not."""
    sparse: bool = False
    attributes: dict[str, bytes] | None = None
    """The extended attributes whose names start with `user.`, if it was saved."""

    @classmethod
    def of(cls, status: os.stat_result) -> State:
        inode = status.st_ino & (2**63 - 1)
        return cls(status.st_mode, inode, status.st_nlink, status.st_size, status.st_mtime_ns)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def has_content(self) -> bool:
        return stat.S_ISREG(self.mode) or stat.S_ISLNK(self.mode)

    @property
    def stamp(self) -> tuple[int, ...]:
        """This changes with nearly every edit, and needs no reading."""
        return self.mode, self.inode, self.size, self.mtime


def same_content(one: State, other: State) -> bool:
    if stat.S_IFMT(one.mode) != stat.S_IFMT(other.mode):
        return False
    if one.entries and other.entries:
        return one.entries == other.entries
    if one.digest and other.digest:
        return one.digest == other.digest
    return not one.has_content or (one.size, one.mtime) == (other.size, other.mtime)


def same(one: State | None, other: State | None) -> bool:
    if one is None or other is None:
        return one is other
    return not (one.mode ^ other.mode) & PERMISSIONS and same_content(one, other)


class _Line(Struct, tag_field="is", tag=str.lower, omit_defaults=True, gc=False):
    pass


class Header(_Line):
    version: int
    session: str
    folders: list[str]
    undoes: str = ""
    """In the journal of an undo, the session that it belongs to."""
    selected: list[int] = []
    """There, the time of each step that it set out to take back."""
    request: str = ""
    """There, the command line, by which the same request is known again."""
    passed: list[str] = []
    """The commands, as SESSION:NUMBER, that the next undo goes past though some steps stay."""
    finishes: str = ""
    """The interrupted undo that this one completes."""
    redoes: list[str] = []
    """The undos that this one reverses."""
    revived: list[int] | None = None
    """If it reverses only a part of them, the steps that are in force again."""
    identity: str = ""
    """Tells the first of the folders from any other, even if it is renamed."""


class Program(_Line):
    """An exec. It comes before its first step."""

    exec: int
    text: str


class Command(_Line):
    """It comes before its first step. A later line with the same number replaces it."""

    command: int
    exec: int
    text: str
    time: int = 0
    """When it started."""
    turn: int = 0
    unrecorded: str = ""
    """A key of `UNRECORDED`, if some or all of its changes could not be recorded."""


class Ended(_Line):
    """The command itself has ended, though its background jobs may live on."""

    command: int
    time: int


class Turn(_Line):
    """It comes before its first command, so a turn that changed nothing has no line."""

    turn: int
    time: int
    label: str = ""


class Background(_Line):
    """A job of the command lives on although the command has ended, or has ceased to."""

    command: int
    alive: bool


class Step(_Line):
    """A call that was about to be made. It may have failed."""

    time: int
    operation: Operation
    change: Change
    path: str
    before: State | None = None
    to: str = ""
    replaced: State | None = None
    """What was at `to`."""
    unsaved: str = ""
    """A key of `UNSAVED`."""
    open: bool = False
    """Whether the file that loses its name here may still be written through a descriptor."""
    seq: int = 0
    exec: int = 0
    command: int = 0


class Seen(_Line):
    """The state in which the steps so far left a path."""

    time: int
    path: str
    state: State | None = None


class Void(_Line):
    """Withdraws the `Seen` with this time, which was taken while the file was changing."""

    time: int


class Skipped(_Line):
    time: int
    path: str
    count: int
    seq: int
    command: int


class Launcher(_Line):
    """A program that is no package manager has changed a file such as `.venv/bin/activate`."""

    path: str
    exec: int
    command: int


class Opened(_Line):
    """From here on, the session has one more folder than its header names."""

    path: str


class Unchanged(_Line):
    """A copy with this digest was dropped, because its file ended as it began."""

    digest: str


class Temporary(_Line):
    """A file that an undo is about to write, and that is only a copy."""

    path: str


class End(_Line):
    """`cut` means that later changes went unrecorded."""

    cut: bool = False


Line = (
    Header
    | Program
    | Command
    | Ended
    | Turn
    | Background
    | Step
    | Seen
    | Void
    | Skipped
    | Launcher
    | Opened
    | Unchanged
    | Temporary
    | End
)


def escape(path: str) -> str:
    """JSON cannot carry a name that is not UTF-8."""
    return path if path.isascii() and "%" not in path else quote(os.fsencode(path))


def unescape(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(text)) if "%" in text else text


def boot_time() -> int:
    """Add this to a keeper's time to get nanoseconds since 1970."""
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
