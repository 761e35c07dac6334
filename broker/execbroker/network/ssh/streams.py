"""The pipes between git, the broker and ssh."""

from __future__ import annotations

import os
import stat
from contextlib import ExitStack, suppress
from io import FileIO
from typing import NoReturn

import anyio

from ...base import pipes

_CHUNK = 1 << 16
_MOST_KEPT = 1 << 18


def is_pipe(fd: int | None) -> bool:
    return fd is not None and stat.S_ISFIFO(os.fstat(fd).st_mode)


async def splice(source: FileIO, sink: FileIO) -> int:
    """Move some bytes from one pipe to another, and return how many. At the end that is none."""
    while True:
        await anyio.wait_readable(source)
        try:
            return os.splice(source.fileno(), sink.fileno(), _CHUNK, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            await anyio.wait_writable(sink)


class CallersPipe:
    """An end of a pipe that the sandbox may hold too. It could empty or fill the pipe at any time,
    and change its flags, so only `splice` is sure never to block on it. `stack` closes it."""

    def __init__(self, fd: int, stack: ExitStack) -> None:
        self.end = stack.enter_context(FileIO(os.dup(fd)))
        self._reading, self._writing = map(stack.enter_context, pipes.pipe())

    async def read(self) -> bytes:
        return self._reading.read(size) if (size := await splice(self.end, self._writing)) else b""

    async def write(self, data: bytes) -> None:
        """Nothing happens if nobody reads the pipe any more."""
        os.set_blocking(self._writing.fileno(), False)
        rest = memoryview(data)
        with suppress(BrokenPipeError):
            while rest:
                waiting = self._writing.write(rest[:_CHUNK]) or 0
                rest = rest[waiting:]
                while waiting:
                    waiting -= await splice(self._reading, self.end)


class Output:
    """A pipe for a short output of ssh's that only the broker may see. `stack` closes it."""

    def __init__(self, stack: ExitStack) -> None:
        self._reading, self._writing = map(stack.enter_context, pipes.pipe())
        os.set_blocking(self._reading.fileno(), False)
        self._kept = b""

    def fileno(self) -> int:
        """The end for ssh."""
        return self._writing.fileno()

    async def collect(self) -> NoReturn:
        while True:
            await anyio.wait_readable(self._reading)
            self.taken()

    def taken(self) -> bytes:
        """The start of all that has been written so far."""
        self._kept = (self._kept + (self._reading.read(_MOST_KEPT) or b""))[:_MOST_KEPT]
        return self._kept
