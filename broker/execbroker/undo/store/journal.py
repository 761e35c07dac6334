"""Reading the undo store."""

from __future__ import annotations

import errno
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import BinaryIO

import msgspec

from ...audit.files import in_use
from ...base.identity import identity_of
from ...base.paths import within
from ...base.text import printable
from ...errors import BrokerError
from .. import records
from ..content import HOLE_BLOCK, chunks
from ..records import Command, End, Header, Program, Seen, Skipped, State, Step, Temporary, Void
from .identity import label_of
from .layout import (
    HOLE,
    NAME,
    PART_SHIFT,
    holds_ignored,
    part_path,
    parts_of,
    store_dir,
    workspace_key,
)
from .spool import lost_by, recover

_DECODER: msgspec.json.Decoder[records.Line] = msgspec.json.Decoder(records.Line)
_VERSIONS = (1, records.VERSION)


class _Version(msgspec.Struct):
    version: int


class Journal:
    """What one session or one undo recorded. Only the header is read until more is needed."""

    def __init__(self, path: Path, moved: tuple[str, str] | None = None) -> None:
        """`moved` has the old and the new path of a workspace that has been renamed since."""
        self.path, self._moved = path, moved
        self.session = path.stem.rpartition("-")[2]

    def _decode(self, number: int, text: bytes) -> records.Line:
        try:
            if number == 1 and msgspec.json.decode(text, type=_Version).version not in _VERSIONS:
                raise BrokerError(
                    f"{printable(str(self.path))} needs another version of execbroker"
                )
            line = _DECODER.decode(text)
            if isinstance(line, Header) != (number == 1):
                raise msgspec.DecodeError("the header must come first")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BrokerError(printable(f"{self.path}:{number} is damaged: {error}")) from None
        if isinstance(line, Step):
            line.to = self._now_at(records.unescape(line.to))
        if isinstance(line, Step | Seen | Skipped | Temporary | records.Launcher | records.Opened):
            line.path = self._now_at(records.unescape(line.path))
        elif isinstance(line, Header) and self._moved:
            folders = map(self._now_at, map(records.unescape, line.folders))
            line.folders = list(map(records.escape, folders))
        return line

    def _now_at(self, path: str) -> str:
        if self._moved and within(path, self._moved[0]):
            return self._moved[1] + path[len(self._moved[0]) :]
        return path

    @cached_property
    def header(self) -> Header:
        with self.path.open("rb") as file:
            text = file.readline()
        line = self._decode(1, text) if text.endswith(b"\n") else None
        return line if isinstance(line, Header) else Header(records.VERSION, self.session, [])

    @property
    def family(self) -> str:
        """The session that this is, or that it is an undo of."""
        return self.header.undoes or self.session

    @cached_property
    def lines(self) -> list[records.Line]:
        was_live = self.is_live  # A writer that was gone before the reading has left no more.
        *whole, _torn = self.path.read_bytes().split(b"\n")
        lines = [self._decode(number, text) for number, text in enumerate(whole, 1)]
        if lines and not was_live and not isinstance(lines[-1], End):
            lines += self._spooled(lines)
        self._mark_missing(lines)
        return lines

    def _spooled(self, lines: Sequence[records.Line]) -> list[Step]:
        """The steps that reached a spool, but not the journal, before the broker was killed."""
        steps = [line for line in lines if isinstance(line, Step)]
        known, last = {step.time for step in steps}, {step.command: step for step in steps}
        seq = max([0, *(step.seq for step in steps)])
        folders = list(map(records.unescape, label_of(self.path).folders))
        folders += (line.path for line in lines if isinstance(line, records.Opened))
        found: list[Step] = []
        for path in self.path.parent.glob(f"{self.path.stem}.*.spool"):
            try:
                spooled = recover(path, int(path.suffixes[0][1:]), folders)
            except BlockingIOError:
                raise BrokerError(
                    f"a command of the killed session {self.session} is still running"
                ) from None
            found += (step for step in spooled if step.time not in known)
        commands = {line.command: line.exec for line in lines if isinstance(line, Command)}
        for step in found:
            step.path, step.to = self._now_at(step.path), self._now_at(step.to)
            first = commands.get(step.command, 0)
            step.exec = last[step.command].exec if step.command in last else first
            step.seq = max(seq, first) + 1
        return sorted(found, key=lambda step: step.time)

    def _mark_missing(self, lines: Sequence[records.Line]) -> None:
        """A part can have given way since its steps were written, or not have been needed."""
        unchanged = {line.digest for line in lines if isinstance(line, records.Unchanged)}
        is_missing = cache(lambda number: number and self._part(number) is None)
        for step in lines:
            if isinstance(step, Step) and (state := lost_by(step)[1]) and state.extents:
                if not (missing := list(filter(is_missing, parts_of(state.extents)))):
                    continue
                state.extents = None
                if state.digest not in unchanged:
                    step.unsaved = "ignored" if holds_ignored(missing[0]) else "full"

    def _part(self, number: int) -> Path | None:
        # A part on trial can be renamed to the second of these at any time.
        paths = (part_path(self.path, number, kind) for kind in ("trial", "data", "spool"))
        return next(filter(Path.exists, paths), None)

    def whole(self, state: State) -> Path | None:
        """The part that has this content and nothing else, if there is one."""
        place, *lengths = state.extents or [HOLE]
        number, offset = divmod(place, 1 << PART_SHIFT)
        path = self._part(number) if number > 0 and not offset and len(lengths) == 1 else None
        return path if path and path.stat().st_size == state.size else None

    @cached_property
    def events(self) -> list[Step | Seen]:
        void = {line.time for line in self.lines if isinstance(line, Void)}
        return [
            line
            for line in self.lines
            if isinstance(line, Step) or (isinstance(line, Seen) and line.time not in void)
        ]

    @cached_property
    def texts(self) -> dict[int, str]:
        """The command line of each exec that is named."""
        return {x.exec: x.text for x in self.lines if isinstance(x, Program | Command)}

    @property
    def opened(self) -> list[str]:
        """The folders that the session gained after its header was written."""
        return [line.path for line in self.lines if isinstance(line, records.Opened)]

    @property
    def commands(self) -> list[Command]:
        return [line for line in self.lines if isinstance(line, Command)]

    @property
    def skipped(self) -> list[Skipped]:
        return [line for line in self.lines if isinstance(line, Skipped)]

    @property
    def end(self) -> End | None:
        return self.lines[-1] if self.lines and isinstance(self.lines[-1], End) else None

    @cached_property
    def is_live(self) -> bool:
        """Whether its writer was still running when this was first asked."""
        try:
            with self.path.open("rb") as file:
                return in_use(file.fileno())
        except FileNotFoundError:
            return False

    def read(self, state: State) -> Iterator[bytes]:
        """Saved content. It is checked only at the end, so use none of it before then."""
        digest = hashlib.sha256()
        for block in self._blocks(state.extents or []):
            digest.update(b"".join(key for key, _ in chunks(block)))
            yield block
        if digest.hexdigest()[:32] != state.digest:
            raise OSError(errno.EIO, "its copy in the undo store is damaged")

    def _blocks(self, extents: list[int]) -> Iterator[bytes]:
        block, files = len(HOLE_BLOCK), dict[int, BinaryIO]()
        with ExitStack() as stack:
            for place, length in zip(extents[::2], extents[1::2], strict=False):
                number, start = divmod(place, 1 << PART_SHIFT)
                if place != HOLE and number not in files:
                    if (path := self._part(number)) is None:
                        raise OSError(errno.ENOENT, "its copy in the undo store is gone")
                    files[number] = stack.enter_context(path.open("rb"))
                for at in range(0, length, block):
                    data = HOLE_BLOCK[: min(block, length - at)] if place == HOLE else None
                    if data is None:
                        data = os.pread(files[number].fileno(), min(block, length - at), start + at)
                    yield HOLE_BLOCK if data == HOLE_BLOCK else data


def journals(root: str | None) -> list[Journal]:
    """Those of the workspace at `root`, or of every workspace, oldest first.

    A workspace is known by its folder's identity, and by its path where that cannot be told.
    """
    names: list[str] = []
    with suppress(FileNotFoundError):
        names = sorted(os.listdir(store_dir()))
    matches = [match for match in map(NAME.fullmatch, names) if match and match[4] == "jsonl"]
    if root is None:
        return [Journal(store_dir() / match[0]) for match in matches]
    found, key, identify = [], workspace_key(root), cache(identity_of)
    for match in matches:
        path = store_dir() / match[0]
        label = label_of(path)
        if match[2] == key:
            if not (label.identity and identify(root)) or label.identity == identify(root):
                found.append(Journal(path))
        elif label.identity and label.identity == identify(root) and label.folders:
            old = records.unescape(label.folders[0])
            # A snapshot has the identity of its original, which is still in place.
            if identify(old) != label.identity or os.path.realpath(old) == root:
                found.append(Journal(path, (old, root)))
    return found


Event = tuple[Journal, Step | Seen]


def merged(family: Sequence[Journal]) -> list[Event]:
    """The events of a session and of its undos, in the order in which they happened."""
    events = [(journal, event) for journal in family for event in journal.events]
    return sorted(events, key=lambda pair: pair[1].time)
