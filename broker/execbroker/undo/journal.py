"""Reading the undo store."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import msgspec

from ..audit.files import in_use
from ..base.text import printable
from ..errors import BrokerError
from . import records
from .content import CHUNK, chunks, digest_of
from .records import Command, End, Header, Program, Seen, Skipped, State, Step, Temporary, Void
from .store import NAME, store_dir, workspace_key

_DECODER: msgspec.json.Decoder[records.Line] = msgspec.json.Decoder(records.Line)


class _Version(msgspec.Struct):
    version: int


class Journal:
    """What one session or one undo recorded. Only the header is read until more is needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.session = path.stem.rpartition("-")[2]

    def _decode(self, number: int, text: bytes) -> records.Line:
        try:
            if number == 1 and msgspec.json.decode(text, type=_Version).version != records.VERSION:
                raise BrokerError(
                    f"{printable(str(self.path))} needs another version of execbroker"
                )
            line = _DECODER.decode(text)
            if isinstance(line, Header) != (number == 1):
                raise msgspec.DecodeError("the header must come first")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BrokerError(printable(f"{self.path}:{number} is damaged: {error}")) from None
        if isinstance(line, Step):
            line.to = records.unescape(line.to)
        if isinstance(line, Step | Seen | Skipped | Temporary):
            line.path = records.unescape(line.path)
        return line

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
        *whole, _torn = self.path.read_bytes().split(b"\n")
        return [self._decode(number, text) for number, text in enumerate(whole, 1)]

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
        extents, hashes = state.extents or [], list[bytes]()
        if extents:
            with self.path.with_suffix(".data").open("rb") as data:
                for start, length in zip(extents[::2], extents[1::2], strict=False):
                    data.seek(start)
                    for at in range(0, length, CHUNK):
                        chunk = data.read(min(CHUNK, length - at))
                        hashes += (key for key, _ in chunks(chunk))
                        yield chunk
        if digest_of(hashes) != state.digest:
            raise OSError(errno.EIO, "its copy in the undo store is damaged")


def journals(root: str | None) -> list[Journal]:
    """Those of the workspace at `root`, or of every workspace, oldest first."""
    try:
        names = sorted(os.listdir(store_dir()))
    except FileNotFoundError:
        return []
    key = root and workspace_key(root)
    return [
        Journal(store_dir() / found[0])
        for found in map(NAME.fullmatch, names)
        if found and found[4] == "jsonl" and key in (None, found[2])
    ]


Event = tuple[Journal, Step | Seen]


def merged(family: Sequence[Journal]) -> list[Event]:
    """The events of a session and of its undos, in the order in which they happened."""
    events = [(journal, event) for journal in family for event in journal.events]
    return sorted(events, key=lambda pair: pair[1].time)
