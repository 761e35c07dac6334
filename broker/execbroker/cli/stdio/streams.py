"""The standard streams of `run`. The end of stderr is kept, to explain a failure with a hint."""

from __future__ import annotations

import fcntl
import os
import select
import stat
import termios
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Self

import anyio

from ...base.text import say, say_without_waiting
from ...sandbox.hints import TAIL
from .tty import may_recolour, streams_on_terminal

if TYPE_CHECKING:
    from .relay import Relay


def write_fully(fd: int, data: bytes) -> None:
    """Write all of `data`, even if another process has made `fd` non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


class _Pipe:
    """Copies to the pipe `target` what the command writes to `inlet`."""

    def __init__(self, target: int) -> None:
        self.tail = b""
        self.recoloured = False
        self.flowing = threading.Event()
        self.flowing.set()
        self._target = target
        self._writing = False
        source, self.inlet = os.pipe()
        self.thread = threading.Thread(target=self._copy, args=[source], daemon=True)
        self.thread.start()

    def _copy(self, source: int) -> None:
        # If the target fails, closing the pipe passes that on to the command.
        with open(source, "rb", buffering=0) as pipe, suppress(OSError):
            while data := pipe.read(1 << 16):
                self.flowing.wait()
                self._writing = True
                self.tail = (self.tail + data)[-TAIL:]
                self.recoloured = self.recoloured or may_recolour(data)
                write_fully(self._target, data)
                self._writing = False

    def unread(self) -> bool:
        with suppress(OSError):
            return self._writing or any(fcntl.ioctl(self._target, termios.FIONREAD, bytes(4)))
        return False


class Streams:
    """The descriptors that the command gets as its standard streams.

    A file is passed on as it is, and its end is read afterwards. A pipe on stderr is relayed
    through a second pipe, and a terminal is relayed through a pty.
    """

    def __init__(self) -> None:
        self.fds: dict[int, int] = {}
        self.terminal: Relay | None = None
        self._start: int | None = None
        self._pipes: dict[int, _Pipe] = {}
        self._inlets: list[int] = []
        self._notices: dict[str, None] = {}

    def __enter__(self) -> Self:
        for fd in (0, 1, 2):
            try:
                os.fstat(fd)
                self.fds[fd] = fd
            except OSError:
                # The command gets this stream closed, but the audit log must not take its number.
                os.open(os.devnull, os.O_RDWR)
        if numbers := streams_on_terminal():
            from .relay import Relay

            self.terminal = Relay(numbers)
            self.fds = {fd: fd for fd in self.fds if fd not in numbers}
        if 2 in self.fds:
            status = os.fstat(2)
            if stat.S_ISREG(status.st_mode):
                self._start = status.st_size
            elif stat.S_ISFIFO(status.st_mode):
                self._relay_pipe(2)
        return self

    def _relay_pipe(self, number: int) -> None:
        pipe = self._pipes[number] = _Pipe(number)
        self._inlets.append(pipe.inlet)
        for fd in (1, 2):
            if self.fds.get(fd) == fd and os.path.sameopenfile(fd, number):
                self.fds[fd] = pipe.inlet  # one pipe for both, so that their order holds

    def prepare_to_hold(self) -> None:
        """Relay every output pipe, so that `held` can pause it.

        Its reader may copy to the terminal, as in `run … | cat`.
        """
        for fd in (2, 1):
            if self.fds.get(fd) == fd and stat.S_ISFIFO(os.fstat(fd).st_mode):
                self._relay_pipe(fd)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[tuple[bool, bool]]:
        """Keep the command off the terminal, as `TerminalApprover` needs."""
        pipes = list(self._pipes.values())
        for pipe in pipes:
            pipe.flowing.clear()
        try:
            async with (
                self.terminal.paused() if self.terminal else nullcontext(False) as own_screen
            ):
                with anyio.move_on_after(1 if pipes else 0):  # a reader may never catch up
                    while any(pipe.unread() for pipe in pipes):
                        await anyio.sleep(0.01)
                    await anyio.sleep(0.1)  # for the reader to show what it has read
                on_terminal = self.terminal is not None and self.terminal.recoloured
                yield on_terminal or any(pipe.recoloured for pipe in pipes), own_screen
        finally:
            for pipe in pipes:
                pipe.flowing.set()

    def notify(self, message: str) -> None:
        """Say this now, or at the end if it would land in the command's own screen."""
        if self.terminal is not None and 2 not in self.fds and self.terminal.draws:
            self._notices[message] = None
        else:
            say_without_waiting(message)

    def handed_over(self) -> None:
        while self._inlets:
            os.close(self._inlets.pop())

    def __exit__(self, *_: object) -> None:
        self.handed_over()
        if self.terminal is not None:
            self.terminal.close()
        for pipe in self._pipes.values():
            pipe.thread.join()
        for message in self._notices:
            say(message)

    def errors(self) -> bytes:
        """The end of what the command wrote to stderr, as far as that can be seen."""
        if self._start is not None:
            with suppress(OSError), open("/dev/stderr", "rb") as file:
                file.seek(max(self._start, os.fstat(2).st_size - TAIL))
                return file.read(TAIL)
        if self.terminal is not None and 2 not in self.fds:
            return self.terminal.tail
        return self._pipes[2].tail if 2 in self._pipes else b""
