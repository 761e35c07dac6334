"""A command on a pty that the application reads, writes and resizes."""

from __future__ import annotations

import signal
import termios
from collections.abc import Awaitable, Callable
from contextlib import suppress
from io import FileIO
from typing import Self

import anyio

from .base.tasks import Starter, race
from .errors import BrokerError
from .keeper.job import GRACE, Job
from .process import SandboxProcess

_CHUNK = 1 << 16
_MOST_IN_A_PTY = 1 << 18  # bounds a drain that a background writer keeps refilling
_HANG_UP_GRACE = 1  # seconds for a shell to save its history


def check_size(rows: int, columns: int) -> None:
    if not all(isinstance(count, int) and 0 < count < 2**16 for count in (rows, columns)):
        raise BrokerError(f"a terminal cannot have {rows!r} rows and {columns!r} columns")


class Terminal(SandboxProcess):
    """Made by `EscalationSession.open_terminal`."""

    def __init__(self, job: Job, master: FileIO, start: Starter) -> None:
        super().__init__(job)
        self._master = master
        self._over = anyio.Event()  # set once no more output is expected
        self._closed = anyio.Event()
        self._left = _MOST_IN_A_PTY
        self._reading, self._writing = anyio.Lock(), anyio.Lock()
        start(self._attend)

    async def _attend(self) -> None:
        """Runs as a task of the session, so that the pty's master is closed when that ends."""
        try:
            await self._job.wait()
            with anyio.move_on_after(GRACE):
                await self._job.gone.wait()
            self._over.set()
            await self._closed.wait()
        finally:
            self._close_master()

    def _close_master(self) -> None:
        self._over.set()
        self._closed.set()
        if not self._master.closed:
            anyio.notify_closing(self._master)
            self._master.close()

    async def _until(self, ready: Callable[[FileIO], Awaitable[None]]) -> None:
        async def wait() -> None:
            if not self._master.closed:
                with suppress(anyio.ClosedResourceError):
                    await ready(self._master)

        await race(wait, self._over.wait)

    async def read(self) -> bytes:
        """The next output, echo included. Empty once the command has ended and all is read."""
        async with self._reading:
            while not self._master.closed and self._left > 0:
                try:
                    data = self._master.read(_CHUNK)
                except OSError:  # EIO: every holder of the slave is gone
                    break
                if self._over.is_set():
                    self._left = self._left - len(data) if data else 0
                if data:
                    return data
                await self._until(anyio.wait_readable)
            return b""

    async def write(self, data: bytes) -> None:
        """Type `data`. Waits while the command's input is full."""
        if not isinstance(data, bytes | bytearray):
            raise BrokerError(f"a terminal takes bytes, not {type(data).__name__}")
        rest = bytes(data)
        async with self._writing:
            while rest:
                if self._master.closed or self._over.is_set() or self._job.ending is not None:
                    raise BrokerError("the terminal's command has ended")
                try:
                    rest = rest[self._master.write(rest) or 0 :]
                except OSError as error:
                    raise BrokerError(f"cannot write to the terminal: {error.strerror}") from None
                if rest:
                    await self._until(anyio.wait_writable)

    def resize(self, rows: int, columns: int) -> None:
        """Set the size, which sends SIGWINCH. Once the terminal is closed, this does nothing."""
        check_size(rows, columns)
        if not self._master.closed:
            termios.tcsetwinsize(self._master, (rows, columns))

    async def aclose(self) -> None:
        """Hang up, and end whatever of the command's tree is left a second later."""
        try:
            # The kernel's own SIGHUP goes to the keeper, which leads the pty's session.
            self.send_signal(signal.SIGHUP)
            self.send_signal(signal.SIGCONT)
            self._close_master()
            with anyio.move_on_after(_HANG_UP_GRACE):
                await self._job.gone.wait()
        finally:
            self.kill()
            with anyio.CancelScope(shield=True):
                await self._job.gone.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
