"""The descriptors of a command that returns to the sandbox.

No file or socket from outside may go with it, because the command could reopen a file for writing,
and could pass descriptors over a socket.
"""

from __future__ import annotations

import fcntl
import os
import socket
import stat
import sys
import termios
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from io import FileIO

import anyio

from ..base import pipes
from ..base.tasks import Starter

_CHUNK = 1 << 16


@cache
def _pipe_device() -> int:
    reading, writing = pipes.pipe()
    with reading, writing:
        return os.fstat(reading.fileno()).st_dev


def _is_pipe(status: os.stat_result) -> bool:
    """Whether this is an unnamed pipe. A FIFO with a name counts as a file outside the sandbox."""
    return stat.S_ISFIFO(status.st_mode) and status.st_dev == _pipe_device()


def _unread(pipe: FileIO) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


class _Outside:
    """A copy of a descriptor from outside. Others share its flags, so they must not change."""

    def __init__(self, fd: int) -> None:
        self._fd = os.dup(fd)
        self._socket = None
        mode = os.fstat(fd).st_mode
        if stat.S_ISSOCK(mode):
            # Told that it is non-blocking, Python leaves the flag alone whatever its default is.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            self._socket = socket.socket(socket.AF_UNIX, kind, 0, self._fd)
        self._waits = self._socket is not None or stat.S_ISFIFO(mode) or os.isatty(fd)

    def close(self) -> None:
        if self._socket is None:
            os.close(self._fd)
        else:
            self._socket.close()

    async def read(self) -> bytes:
        while True:
            await (anyio.wait_readable(self._fd) if self._waits else anyio.lowlevel.checkpoint())
            with suppress(BlockingIOError):
                if self._socket is None:
                    return os.read(self._fd, _CHUNK)
                return self._socket.recv(_CHUNK, socket.MSG_DONTWAIT)

    async def write(self, data: bytes) -> None:
        while data:
            await (anyio.wait_writable(self._fd) if self._waits else anyio.lowlevel.checkpoint())
            with suppress(BlockingIOError):
                if self._socket is None:  # a writable terminal or FIFO has room for a little
                    sent = os.write(self._fd, data[:256] if self._waits else data)
                else:
                    sent = self._socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                data = data[sent:]


class _Outlet:
    def __init__(self, pipe: FileIO, outside: _Outside) -> None:
        os.set_blocking(pipe.fileno(), False)
        self._pipe = pipe
        self._outside = outside
        self._read = self._written = 0

    async def run(self) -> None:
        try:
            with self._pipe, suppress(OSError):
                while True:
                    await anyio.wait_readable(self._pipe)
                    if (data := self._pipe.read(_CHUNK)) == b"":
                        return
                    self._read += len(data or b"")
                    await self._outside.write(data or b"")
                    self._written = self._read
        finally:
            self._outside.close()

    async def flush(self) -> None:
        """Wait until what the pipe holds now has been passed on."""
        target = self._read + (0 if self._pipe.closed else _unread(self._pipe))
        while self._written < target and not self._pipe.closed:
            await anyio.sleep(0.001)


class _FileFeed:
    """A file's offset moves only by what the command reads, or `while read` would lose lines."""

    def __init__(self, fd: int, reading: FileIO) -> None:
        self._start = os.lseek(fd, 0, os.SEEK_CUR)
        self._sent = 0
        self._file = FileIO(os.dup(fd))
        self._reading = FileIO(os.dup(reading.fileno()))

    async def run(self, pipe: FileIO, scope: anyio.CancelScope) -> None:
        with pipe, scope, suppress(OSError):
            os.set_blocking(pipe.fileno(), False)
            while True:
                await anyio.wait_writable(pipe)
                if self._file.closed:
                    return
                if not (data := os.pread(self._file.fileno(), _CHUNK, self._start + self._sent)):
                    return
                self._sent += pipe.write(data) or 0

    def close(self) -> None:
        with self._file, self._reading, suppress(OSError):
            if (taken := self._sent - _unread(self._reading)) > 0:
                self._file.seek(self._start + taken)


class DescriptorFilter:
    """Pipes pass. Standard streams of any other kind are relayed, and the rest are closed."""

    def __init__(self, start: Starter) -> None:
        self._start = start
        self._outlets: list[_Outlet] = []
        self._file_feed: _FileFeed | None = None
        self._feeding = anyio.CancelScope()
        self.is_used = False

    def apply(
        self, fds: Mapping[int, int], terminal: os.stat_result | None, stack: ExitStack
    ) -> dict[int, int]:
        """`terminal` is the command's own pty. `stack` closes the new descriptors returned."""
        self.is_used = True
        safe: dict[int, int] = {}
        for number, fd in sorted(fds.items()):
            status = os.fstat(fd)
            if _is_pipe(status) or (terminal and os.path.samestat(status, terminal)):
                safe[number] = fd
            elif number == 2 and 1 in fds and os.path.sameopenfile(fd, fds[1]):
                safe[2] = safe[1]  # one pipe, so that their order holds
            elif number <= 2:
                reading, writing = pipes.pipe()
                safe[number] = stack.enter_context(writing if number else reading).fileno()
                if number:
                    self._outlets.append(_Outlet(reading, _Outside(fd)))
                    self._start(self._outlets[-1].run)
                elif stat.S_ISREG(status.st_mode):
                    self._file_feed = _FileFeed(fd, reading)
                    self._start(self._file_feed.run, writing, self._feeding)
                else:
                    self._start(self._feed, _Outside(fd), writing)
        return safe

    async def _feed(self, outside: _Outside, pipe: FileIO) -> None:
        try:
            with pipe, self._feeding, suppress(OSError):
                os.set_blocking(pipe.fileno(), False)
                while data := await outside.read():
                    await pipes.write_all(pipe, data)
        finally:
            outside.close()

    def stop_feeding(self) -> None:
        self._feeding.cancel()
        if self._file_feed is not None:
            self._file_feed.close()

    async def flush(self) -> None:
        for outlet in self._outlets:
            await outlet.flush()
