"""The file to which a job keeper writes each change, and its small contents, before the call.

If the keeper is killed, the broker finishes reading it. If the broker is, each reader of the
journal does. The keeper runs in the sandbox, so nothing here trusts what it wrote. The format is in
docs/internals/undo-store.md.
"""

from __future__ import annotations

import fcntl
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ...base.locks import lock
from ...base.paths import within_any
from ...filestops.change import Action
from ...wire.protocol import CHANGE_NUMBERS
from ..content import identify
from ..records import State, Step
from .layout import PART_SHIFT

SIZE = 4 << 20  # The keeper asks for the spool afresh once it has written this much,
LARGEST = SIZE + (1 << 20)  # so it never grows past this.
SAVED, SKIPPED = 1, 2  # These are from `enum zone` in csrc/keeper/files/files.h.
EXCHANGE = 2  # This is a flag of renameat2.
_PATIENCE = 5  # A keeper ends within this many seconds of its broker.
_HEAD = struct.Struct("=3q")  # the mark, the time of boot, the command
_ENTRY = struct.Struct(f"={3 + CHANGE_NUMBERS}q")  # the mark, two sizes, the change
_MARK = struct.Struct("=q")
_WRITE, _RENAME, _CHMOD = Action.WRITE, Action.RENAME, Action.CHMOD  # An enum is slow to look in.
_MAKERS = frozenset(Action) - {_RENAME, _CHMOD, Action.UNLINK, Action.RMDIR}
_ACTIONS = frozenset(Action)

Row = tuple[Sequence[int], str, str]
"""The numbers and the paths of one change, as in a CHANGE frame."""


def step_for(
    when: int, action: int, flags: int, path: str, before: State | None, to: str, old: State | None
) -> Step | None:
    """None if the call will do nothing."""
    # For a protected file, the broker may write a file in place of a link.
    if action == _WRITE and (before is None or stat.S_ISREG(before.mode)):
        return Step(when, "write", "modify" if before else "create", path, before)
    if action in _MAKERS:
        return Step(when, "put", "modify" if before else "create", path, before)
    if before is None or (old is not None and old.inode == before.inode):
        return None
    if action == _RENAME:
        return Step(
            when, "exchange" if flags & EXCHANGE else "rename", "rename", path, before, to, old
        )
    if action == _CHMOD:
        return Step(when, "mode", "mode", path, before)
    return Step(when, "put", "delete", path, before)


def step_of(boot: int, row: Sequence[int], path: str, to: str) -> Step | None:
    before = State(row[5], row[6], row[7], row[8], row[9]) if row[5] else None
    replaced = State(row[12], row[13], row[14], row[15], row[16]) if row[12] else None
    return step_for(boot + row[0], row[1], row[2], path, before, to, replaced)


def offset_of(row: Sequence[int], to: str) -> int:
    """Where the spool has what the change destroys, or -1."""
    return row[17 if to else 10]


def lost_by(step: Step) -> tuple[str, State | None]:
    """What the step destroys, and where that is."""
    if step.operation == "rename":
        return step.to, step.replaced
    return step.path, step.before if step.operation in ("write", "put") else None


def is_special(state: State) -> bool:
    return not (state.has_content or state.is_folder or stat.S_ISFIFO(state.mode))


class Spool:
    """The broker's end. The keeper's descriptor shares its lock, which so lasts as long as both."""

    def __init__(self, path: Path, boot: int) -> None:
        self._path, self._boot = path, boot
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, 0o600)
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        self._mark = self._command = 0
        self.given = 0
        """How many times the keeper has been given it."""
        self.taken = 0
        """The keeper's time of the last change that the broker has dealt with."""
        self.is_drained = False
        """Whether the keeper has said that no change can follow."""

    def renew(self, command: int) -> tuple[tuple[int, ...], int]:
        """Withdraw all entries. Returns the numbers and the descriptor of a SPOOL frame."""
        self._mark = _MARK.unpack(os.urandom(8))[0]
        self._write_head(command)
        self.given += 1
        return (self._mark, _HEAD.size, SIZE), self._fd

    def belongs_to(self, command: int) -> None:
        if command != self._command:
            with suppress(OSError):
                self._write_head(command)

    def _write_head(self, command: int) -> None:
        os.pwrite(self._fd, _HEAD.pack(self._mark, self._boot, command), 0)
        self._command = command

    def content(self, at: int, size: int) -> bytes:
        try:
            return os.pread(self._fd, size, at) if at >= 0 and 0 < size <= LARGEST - at else b""
        except OSError:
            return b""

    def untaken(self, folders: Sequence[str]) -> list[Row]:
        """The changes of which a killed keeper sent no word."""
        data = b"" if self.is_drained else self.content(0, LARGEST)
        return [row for row in _rows(data, folders) if row[0][0] > self.taken]

    def remove(self) -> None:
        if self._fd >= 0:
            with suppress(OSError):
                self._path.unlink()
            os.close(self._fd)
        self._fd = -1


def _rows(data: bytes, folders: Sequence[str]) -> Iterator[Row]:
    """The entries up to the first that is torn, stale or malformed."""
    mark, at = data[: _MARK.size], _HEAD.size
    while at + _ENTRY.size <= len(data) and data.startswith(mark, at):
        _, content, text, *row = _ENTRY.unpack_from(data, at)
        start = at + _ENTRY.size + content
        at = start + text + _MARK.size
        if content < 0 or text < 0 or at > len(data) or not data.startswith(mark, start + text):
            return
        paths = os.fsdecode(data[start : start + text]).split("\0")
        # Each content lies in its own entry, which bounds the work of reading them all.
        own = range(start - content, start + 1)
        places = [(row[n], row[n] + row[n - 2]) for n in (10, 17) if row[n] != -1]
        if not all(first in own and last in own for first, last in places):
            return
        if len(paths) != 3 or not _is_sound(row, paths[0], paths[1], folders):
            return
        yield row, paths[0], paths[1]


def _is_sound(row: Sequence[int], path: str, to: str, folders: Sequence[str]) -> bool:
    for each in (path, to) if to else (path,):
        if not within_any(each, folders) or {"", ".", ".."} & {*each.split("/")[1:]}:
            return False
    modes_fit = all(0 <= row[at] < 1 << 16 and row[at + 3] >= 0 for at in (5, 12))
    return modes_fit and row[1] in _ACTIONS and (row[1] == _RENAME) == bool(to) and row[0] > 0


def recover(path: Path, number: int, folders: Sequence[str]) -> list[Step]:
    """The steps in the spool that is part `number` of a killed session. Their contents stay there.

    This writes nothing, so it works on a full disk and can be done any number of times.
    """
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        lock(file.fileno(), _PATIENCE)
        data = file.read(LARGEST)
    if len(data) < _HEAD.size:
        return []
    _, boot, command = _HEAD.unpack_from(data)
    steps = []
    for row, first, to in _rows(data, folders):
        if (step := step_of(boot, row, first, to)) is None:
            continue
        step.command = command
        steps.append(step)
        (where, lost), at = lost_by(step), offset_of(row, to)
        if lost is None or not lost.has_content:
            step.unsaved = "special" if lost and is_special(lost) else ""
        elif at < 0:
            step.unsaved = "unreadable"
        else:
            identify(where, lost, [data[at : at + lost.size]])
            lost.extents = [(number << PART_SHIFT) + at, lost.size] if lost.size else []
    return steps
