"""The descriptors of a command that returns to the sandbox. No file or socket of the host's may
go with it: it could reopen the one for writing, and pass descriptors over the other."""

from __future__ import annotations

import array
import fcntl
import os
import socket
import stat
import termios
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from io import FileIO

import anyio

from . import output
from .tasks import Starter

_CHUNK = 1 << 16


class _Outside:
    """A copy of one of the host's descriptors. It is shared, so its flags must not change."""

    def __init__(self, fd: int) -> None:
        self._fd = os.dup(fd)
        self._socket = None
        if stat.S_ISSOCK(os.fstat(fd).st_mode):
            # Told that it is non-blocking, Python leaves the flag alone whatever its default is.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            self._socket = socket.socket(socket.AF_UNIX, kind, 0, self._fd)
        self._waits = self._socket is not None or os.isatty(fd)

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
                if self._socket is None:  # a terminal that is writable has room for a little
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
        waiting = array.array("i", [0])
        if not self._pipe.closed:
            fcntl.ioctl(self._pipe, termios.FIONREAD, waiting)
        target = self._read + waiting[0]
        while self._written < target and not self._pipe.closed:
            await anyio.sleep(0.001)


class Screen:
    """Pipes pass. Standard streams of any other kind are relayed, and the rest are closed."""

    def __init__(self, start: Starter) -> None:
        self._start = start
        self._outlets: list[_Outlet] = []
        self._feeding = anyio.CancelScope()

    def apply(
        self, fds: Mapping[int, int], terminal: os.stat_result | None, stack: ExitStack
    ) -> dict[int, int]:
        """`terminal` is the command's own pty. `stack` closes the new descriptors returned."""
        safe: dict[int, int] = {}
        for number, fd in sorted(fds.items()):
            status = os.fstat(fd)
            if stat.S_ISFIFO(status.st_mode) or (terminal and os.path.samestat(status, terminal)):
                safe[number] = fd
            elif number == 2 and 1 in fds and os.path.sameopenfile(fd, fds[1]):
                safe[2] = safe[1]  # one pipe, so that their order holds
            elif number <= 2:
                reading, writing = output.pipe()
                safe[number] = stack.enter_context(writing if number else reading).fileno()
                if number:
                    self._outlets.append(_Outlet(reading, _Outside(fd)))
                    self._start(self._outlets[-1].run)
                else:
                    self._start(self._feed, _Outside(fd), writing)
        return safe

    async def _feed(self, outside: _Outside, pipe: FileIO) -> None:
        try:
            with pipe, self._feeding, suppress(OSError):
                os.set_blocking(pipe.fileno(), False)
                while data := await outside.read():
                    await output.write_all(pipe, data)
        finally:
            outside.close()

    def stop_feeding(self) -> None:
        self._feeding.cancel()

    async def flush(self) -> None:
        for outlet in self._outlets:
            await outlet.flush()
