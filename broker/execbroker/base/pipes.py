"""Feeding a command its input, and keeping the head and tail of its output."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from io import FileIO

import anyio

_CHUNK = 1 << 16
_MOST_IN_A_PIPE = 1 << 20  # bounds a drain that a background writer keeps refilling


class Capped:
    """Keeps at most `limit` bytes: the first half and the last."""

    def __init__(self, limit: int) -> None:
        self._head_room = limit // 2
        self._tail_room = limit - self._head_room
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        room = self._head_room - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._tail_room) > 0:
            del self._tail[:excess]
            self.dropped += excess

    def __bytes__(self) -> bytes:
        gap = b"\n[... %d bytes left out ...]\n" % self.dropped if self.dropped else b""
        return b"".join((self._head, gap, self._tail))


def pipe() -> tuple[FileIO, FileIO]:
    read, write = os.pipe()
    return FileIO(read, "r"), FileIO(write, "w")


class Collector:
    """Owns the reading end of a pipe, once `run` has been started.

    `room` is awaited before each read, so a writer blocks for as long as that takes.
    """

    def __init__(
        self,
        source: FileIO,
        *sinks: Callable[[bytes], None],
        room: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._room = room
        os.set_blocking(source.fileno(), False)
        self._source = source
        self._sinks = sinks
        self.ended = anyio.Event()
        """Set once every writer has closed the pipe, and all of its content is collected."""

    async def run(self) -> None:
        with self._source:
            while True:
                await anyio.wait_readable(self._source)
                if self._room is not None:
                    await self._room()
                if self._take() == b"":
                    self.ended.set()
                    return

    def _take(self) -> bytes | None:
        if data := self._source.read(_CHUNK):
            for sink in self._sinks:
                sink(data)
        return data

    def finish(self) -> None:
        """Collect the output that is in the pipe now.

        Later output is read and dropped, so that a background writer does not block or get SIGPIPE.
        """
        left = _MOST_IN_A_PIPE
        while left > 0 and not self._source.closed and (data := self._take()):
            left -= len(data)
        self._sinks = ()


async def write_all(sink: FileIO, data: bytes) -> None:
    """Write all of `data` to `sink`, which must be non-blocking."""
    rest = memoryview(data)
    while rest:
        await anyio.wait_writable(sink)
        rest = rest[sink.write(rest) or 0 :]


async def feed(sink: FileIO, data: bytes) -> None:
    with sink, suppress(BrokenPipeError):
        os.set_blocking(sink.fileno(), False)
        await write_all(sink, data)
