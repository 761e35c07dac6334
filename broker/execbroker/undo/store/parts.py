"""Writing contents to a journal's parts. Threads may share a `Parts`.

Small files go one after another into a shared part. A large file gets a part of its own, which can
be a reflink or a hard link, and can be removed alone.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import itertools
import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ..content import CHUNK, HOLE_BLOCK, HOLE_KEY, chunks
from ..records import State
from .layout import HOLE, PART_SHIFT, holds_ignored, part_path
from .room import Room

_CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_CLONE = 0x40049409  # This is FICLONE.
_MOST_BUFFERS = 1024  # Linux takes this many in one write.
_SHARED_IGNORED = 8 << 20  # Small ignored files give way in portions of this size.


class Full(Exception):
    """The store or its disk has no room."""


class Part:
    def __init__(self, journal: Path, number: int, kind: str) -> None:
        self.number, self.kind, self._journal = number, kind, journal
        self.ignored = holds_ignored(number)
        self.fd, self.size = -1, 0
        self.paid = 0
        """How many more bytes it has been given room for."""

    @property
    def path(self) -> Path:
        return part_path(self._journal, self.number, self.kind)

    def open(self) -> int:
        if self.fd < 0:
            self.fd = os.open(self.path, _CREATING, 0o600)
        return self.fd

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1


class Parts:
    def __init__(self, journal: Path, room: Room) -> None:
        self._journal, self._room = journal, room
        self.lock = threading.RLock()
        self._numbers = itertools.count(2, 2)
        self._chunks: dict[bytes, int] = {}  # the place of each, by its hash
        self._parts = {0: Part(journal, 0, "data")}
        self._shared = {False: self._parts[0]}
        self._is_closed = False

    def new(self, kind: str, *, ignored: bool = False) -> Part:
        with self.lock:
            part = Part(self._journal, next(self._numbers) + ignored, kind)
            if kind != "spool":
                self._parts[part.number] = part
        return part

    def shared(self, *, ignored: bool) -> Part:
        with self.lock:
            part = self._shared.get(ignored)
            if ignored and part and part.fd >= 0:
                has_given_way = not os.fstat(part.fd).st_nlink
                if has_given_way or part.size > _SHARED_IGNORED:
                    part.close()
                    part = None
            if part is None:
                part = self._shared[ignored] = self.new("data", ignored=True)
            return part

    def pay(self, part: Part, size: int) -> None:
        """Get room for `size` more bytes. A part on trial pushes nothing out of the store."""
        with self.lock:
            if self._is_closed:
                raise Full
            if part.kind == "trial":
                if self._room.disk_lacks(size) and not self._room.take(size):
                    raise Full
            elif size > part.paid:
                if not self._room.take(size - part.paid, ignored=part.ignored):
                    raise Full
                part.paid = size

    def add(self, part: Part, pieces: Mapping[bytes, memoryview]) -> dict[bytes, int]:
        """The place of each chunk. One that the journal has is not written again."""
        with self.lock:
            known = pieces.keys() & self._chunks.keys()
            places = {key: at for key in known if (at := self._find(key, part)) is not None}
            if new := [key for key in pieces if key not in places]:
                data = [pieces[key] for key in new]
                self._append(part, data)
                start = (part.number << PART_SHIFT) + part.size
                starts = itertools.accumulate(map(len, data), initial=start)
                places.update(zip(new, starts, strict=False))
                self._chunks.update(places)
                part.size += sum(map(len, data))
            return places

    def _find(self, key: bytes, asker: Part) -> int | None:
        """No content may depend on a part that could go before its own."""
        place = self._chunks.get(key)
        if place is None or (holder := self._parts.get(place >> PART_SHIFT)) is None:
            return None
        if holder is asker:
            return place
        if holder.kind == "trial" and asker.kind != "trial":
            return None
        return None if holder.ignored and not (asker.ignored and holder.path.exists()) else place

    def _append(self, part: Part, data: list[memoryview]) -> None:
        size, done = sum(map(len, data)), 0
        self.pay(part, size)
        part.paid = max(0, part.paid - size)
        with suppress(OSError):
            for first in range(0, len(data), _MOST_BUFFERS):
                done += os.pwritev(
                    part.open(), data[first : first + _MOST_BUFFERS], part.size + done
                )
        if done < size:
            raise Full

    def copy(self, part: Part, state: State, blocks: Iterable[bytes]) -> None:
        """Keep the content, and fill in `state`."""
        digest, extents = hashlib.sha256(), list[int]()
        for block in blocks:
            if block is HOLE_BLOCK:
                digest.update(HOLE_KEY * (len(block) // CHUNK))
                extend(extents, HOLE, len(block))
                continue
            pieces = chunks(block)
            wanted = {key: data for key, data in pieces if key != HOLE_KEY or not state.sparse}
            places = self.add(part, wanted)
            for key, data in pieces:
                digest.update(key)
                extend(extents, places.get(key, HOLE), len(data))
        if sum(extents[1::2]) != state.size:
            raise OSError(errno.ESTALE, "it changed while it was read")
        state.digest, state.extents = digest.hexdigest()[:32], extents

    def clone(self, part: Part, fd: int, size: int) -> bool:
        """Make the part share the open file's blocks, or remove it if that cannot be done."""
        try:
            self.pay(part, size)  # A write to the file will take this much.
            fcntl.ioctl(part.open(), _CLONE, fd)
        except (Full, OSError):
            self.remove(part.number)
            return False
        part.close()
        part.size = size
        return True

    def adopt(self, part: Part, keys: Iterable[bytes]) -> None:
        """Let later contents use the chunks of a clone."""
        with self.lock:
            self._chunks.update(zip(keys, itertools.count(part.number << PART_SHIFT, CHUNK)))

    def confirm(self, number: int) -> bool:
        """Keep a part that is on trial if there is room, and otherwise remove it."""
        with self.lock:
            if (part := self._parts.get(number)) is None or part.kind != "trial":
                return part is not None
            with suppress(OSError):
                if self._room.take(part.size, ignored=part.ignored, written=False):
                    os.rename(part.path, part_path(self._journal, number))
                    part.kind = "data"
                    return True
            self.remove(number)
            return False

    def is_on_trial(self, number: int) -> bool:
        return number in self._parts and self._parts[number].kind == "trial"

    def remove(self, number: int) -> None:
        with self.lock:
            if part := self._parts.pop(number, None):
                part.close()
                with suppress(OSError):
                    part.path.unlink()

    def sync(self) -> None:
        for part in self._parts.values():
            with suppress(FileNotFoundError, PermissionError), part.path.open("rb") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            for part in self._parts.values():
                part.close()


def extend(extents: list[int], place: int, size: int) -> None:
    if extents and place == (HOLE if extents[-2] == HOLE else extents[-2] + extents[-1]):
        extents[-1] += size
    else:
        extents += place, size
