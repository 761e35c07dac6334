"""Writing to the undo store, and keeping it within its limit.

Sessions that run side by side can each pass the limit by one stride. In a full store, a journal
may take one more stride, or 1 MiB if that is more, and then ends.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec

from ..audit.files import in_use
from ..base import locations
from .content import Beneath, chunks, digest_of, noting_index
from .records import End, Header, Line, State

NAME = re.compile(r"(\d{20})-([0-9a-f]{16})-([0-9a-f]+)\.(jsonl|data)")
MOST_JOURNALS = 1000
_STRIDES = 16  # The store is measured afresh each time a journal has used such a fraction of it.
_MOST_BUFFERS = 1024  # Linux takes this many in one write.
_CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | os.O_NOFOLLOW
_ENCODER = msgspec.json.Encoder()


def store_dir() -> Path:
    return locations.state_dir() / "undo"


def workspace_key(root: str) -> str:
    return locations.path_key(root, 16)


def largest_file(megabytes: float) -> int:
    return int(megabytes * 1e6)


def _free(limit: int, wanted: int, spared: frozenset[str]) -> int:
    """Remove the oldest journals until `wanted` bytes are free. Returns how many are."""
    sizes: dict[str, int] = {}
    folder = store_dir()
    with os.scandir(folder) as entries:
        for entry in entries:
            if NAME.fullmatch(entry.name):
                stem = entry.name.rpartition(".")[0]
                with suppress(FileNotFoundError):
                    sizes[stem] = sizes.get(stem, 0) + entry.stat().st_size
    free, count = limit - sum(sizes.values()), len(sizes)
    for stem in sorted(sizes.keys() - spared):
        if free >= wanted and count <= MOST_JOURNALS:
            break
        with suppress(FileNotFoundError), open(folder / f"{stem}.jsonl", "rb") as journal:
            if in_use(journal.fileno()):
                continue
            os.unlink(folder / f"{stem}.jsonl")
        (folder / f"{stem}.data").unlink(missing_ok=True)
        free, count = free + sizes[stem], count - 1
    return free


class JournalWriter:
    """The journal and the data file of one session, or of one undo. Threads may share `save`.

    `spared` names the journals that must not be removed to make room.
    """

    def __init__(
        self, root: str, header: Header, megabytes: float, spared: Iterable[str] = ()
    ) -> None:
        self._limit, self._largest = int(megabytes * 1e6), largest_file(megabytes)
        self._spared = frozenset(spared)
        self._lock = threading.Lock()
        self._chunks: dict[bytes, tuple[int, int]] = {}  # the place and size of each, by its hash
        self._size = 0
        self._allowed = 0  # These are the bytes that may be written before the next measurement.
        self._full_until = 0.0
        self._overdrawn = 0
        self._data = -1
        store_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        self._stem = store_dir() / f"{time.time_ns():020}-{workspace_key(root)}-{header.session}"
        self._journal = os.open(f"{self._stem}.jsonl", _CREATING, 0o600)
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX)  # It tells others that this one is live.
            self.write(header)
        except BaseException:
            self.close()
            raise

    def _take(self, size: int) -> bool:
        if size > self._allowed and time.monotonic() >= self._full_until:
            stride = size + self._limit // _STRIDES
            self._allowed = min(_free(self._limit, size, self._spared), stride)
            if size > self._allowed:
                self._full_until = time.monotonic() + 1
        if size > self._allowed:
            return False
        self._allowed -= size
        return True

    def write(self, *lines: Line) -> None:
        """Raises `OSError` if the lines are not all in the journal. It must then be closed."""
        data = _ENCODER.encode_lines(lines)
        with self._lock:
            # A full store still takes some lines, since they say what cannot be undone.
            if not self._take(len(data)):
                self._overdrawn += len(data)
        if self._overdrawn > max(self._limit // _STRIDES, 1 << 20):
            os.write(self._journal, _ENCODER.encode_lines([End(cut=True)]))
            raise OSError(errno.ENOSPC, "the undo store is full")
        if os.write(self._journal, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def keep(self, beneath: Beneath, path: str, state: State) -> str:
        """As `save`, for a file that is about to lose its name. It may need no copy."""
        return self.save(path, state, beneath.read(path, state))

    def save(self, path: str, state: State, blocks: Iterable[bytes]) -> str:
        """Keep the content, and fill in `state`. Returns a key of `UNSAVED`, or "" for success."""
        if state.size > self._largest:
            return "large"
        keys: list[bytes] = []
        try:
            for block in noting_index(path, state, blocks):
                pieces = chunks(block)
                if not self._keep(dict(pieces)):
                    return "full"
                keys += (key for key, _ in pieces)
        except OSError:
            return "unreadable"
        if sum(self._chunks[key][1] for key in keys) != state.size:
            return "unreadable"
        self._fill_in(state, keys)
        return ""

    def save_all(self, files: Sequence[tuple[State, bytes]]) -> bool:
        """As `save` with one write, for whole contents that are not git's index. All or none."""
        pieces = [chunks(content) for _, content in files]
        largest = max(state.size for state, _ in files)
        if largest > self._largest or not self._keep(dict(chain.from_iterable(pieces))):
            return False
        for (state, _), own in zip(files, pieces, strict=True):
            self._fill_in(state, [key for key, _ in own])
        return True

    def _fill_in(self, state: State, keys: list[bytes]) -> None:
        extents: list[int] = []
        for key in keys:
            at, size = self._chunks[key]
            if extents and extents[-2] + extents[-1] == at:
                extents[-1] += size
            else:
                extents += at, size
        state.digest, state.extents = digest_of(keys), extents

    def _keep(self, pieces: Mapping[bytes, memoryview]) -> bool:
        """A chunk is stored once, so a log that grows a line at a time takes little room."""
        with self._lock:
            if not (new := [key for key in pieces if key not in self._chunks]):
                return True
            data, at = [pieces[key] for key in new], self._size
            size = sum(map(len, data))
            try:
                if self._journal < 0 or not self._take(size):
                    return False
                if self._data < 0:
                    self._data = os.open(f"{self._stem}.data", _CREATING, 0o600)
                for first in range(0, len(data), _MOST_BUFFERS):
                    self._size += os.writev(self._data, data[first : first + _MOST_BUFFERS])
            except OSError:
                return False
            if self._size < at + size:
                return False
            for key in new:
                self._chunks[key] = at, len(pieces[key])
                at += len(pieces[key])
        return True

    def sync(self) -> None:
        for fd in (self._data, self._journal):
            if fd >= 0:
                os.fsync(fd)

    def close(self) -> None:
        with self._lock:
            for fd in (self._data, self._journal):
                if fd >= 0:
                    os.close(fd)
            self._data = self._journal = -1
