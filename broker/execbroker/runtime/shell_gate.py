"""The shell gate: one socket that a whole tree inherits, over which each wrapper sends a line."""

from __future__ import annotations

import fcntl
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

import anyio
from msgspec import Struct

from ..base import linux
from ..base.locations import native
from ..base.tasks import race, whenever_readable
from ..decision.routing import Ruling
from ..errors import BrokerError
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..wire import budget, protocol
from ..wire.budget import OverLimit
from ..wire.line import Line, close_all, receive_with_fds
from ..wire.protocol import Frame, Kind
from .request import RequestPath, WithWrapper
from .workers import Workers

LOWEST_NUMBER = 100  # clear of the numbers that scripts redirect
_HELLO = bytes([protocol.VERSION])


def overlay(number: int) -> dict[str, str]:
    return {"EXEC_WRAPPER": native("execve-wrapper"), "ESCALATE_SOCKET": str(number)}


def _as_stream(fd: int) -> socket.socket | None:
    """Takes `fd` over. Anything but a Unix stream socket could block the broker, or mislead it."""
    try:
        sock = socket.socket(fileno=fd)
    except OSError:
        os.close(fd)
        return None
    if (sock.family, sock.type) == (socket.AF_UNIX, socket.SOCK_STREAM):
        return sock
    sock.close()
    return None


class _Wrapper(Struct):
    """A wrapper that waits for its verdict. This is the shell gate's `Asker`, and owns the line."""

    line: Line
    tree: Tree
    requests: RequestPath
    workers: Workers
    request: ExecRequest | None = None
    deferred: bool = False
    """Whether a worker is watching the line, and so must be the one to close it."""
    then: WithWrapper | None = None

    def take(self) -> None:
        try:
            if frame := self.line.poll(Kind.EXEC):
                self._submit(frame)
            elif self._may_wait():
                self.workers.start(self._await_request)
        except Exception as error:
            self.line.close()
            self.workers.note_fault(error)

    def _submit(self, frame: Frame) -> None:
        self.request = self.tree.read(frame, "shell", self.tree.root)
        peer = linux.peer_pid(self.line.socket)
        self.requests.submit(self.request, self.tree.root, self.tree, self, peer)

    def _may_wait(self) -> bool:
        """Whether the budget lets the line stay open. If not, it is told why and closed."""
        try:
            self.line.charge(self.requests.budget)
        except OverLimit as error:
            with self.line:
                if self.request is None:
                    self.workers.note_fault(error)
                else:
                    self.requests.refuse(self.request, self.tree.root, str(error))
                self.line.send(Kind.DENY, strings=[str(error)])
            return False
        return True

    async def _await_request(self) -> None:
        with ExitStack() as undo:
            undo.enter_context(self.line)
            self._submit(await self._first_frame())
            undo.pop_all()

    async def _first_frame(self) -> Frame:
        try:
            with anyio.move_on_after(budget.FIRST_FRAME):
                return await self.line.receive(Kind.EXEC)
            if frame := self.line.poll(Kind.EXEC):  # It was the application that stood still.
                return frame
            raise OverLimit(f"the request did not arrive within {budget.FIRST_FRAME} s")
        except OverLimit as error:
            self.line.send(Kind.DENY, strings=[str(error)])
            raise

    def defer(self, work: Callable[[], Awaitable[None]]) -> None:
        if self._may_wait():
            self.deferred = True
            self.workers.start(self._attend, work)

    def run(self, ruling: Ruling) -> None:
        self.tree.descend_from(ruling)
        self.line.send(Kind.RUN)
        if not self.deferred:
            self.line.close()

    def divert(self, ruling: Ruling, then: WithWrapper) -> None:
        self.tree.descend_from(ruling)
        self.then = then
        if not self.deferred:
            self.workers.start(self._attend, None)

    async def _attend(self, deciding: Callable[[], Awaitable[None]] | None) -> None:
        with self.line:
            if deciding is not None:
                await race(deciding, self._silence)
            if self.then is not None:
                await self.then(self.line, None)

    async def _silence(self) -> NoReturn:
        """A wrapper that waits has nothing to say, so this ends only by raising."""
        await self.line.receive()
        raise AssertionError("no kind of frame was acceptable")


class ShellGate:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        with theirs:
            try:
                number = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, LOWEST_NUMBER)
            except OSError as error:
                self._socket.close()
                raise BrokerError(
                    f"no descriptor from {LOWEST_NUMBER} up is free: raise `ulimit -n`"
                ) from error
        self.client = socket.socket(fileno=number)
        """The end for the tree to inherit. Close it once the tree has it."""
        self.number = number

    async def serve(self, requests: RequestPath, workers: Workers, tree: Tree) -> None:
        """Take the requests of `tree`, until cancelled."""

        def accept() -> None:
            if sock := self._accept():
                _Wrapper(Line(sock, workers.start), tree, requests, workers).take()

        try:
            await whenever_readable(self._socket, accept)
        finally:
            self.close()

    def _accept(self) -> socket.socket | None:
        with suppress(OSError):
            hello, fds, _ = receive_with_fds(self._socket, 2)
            if hello == _HELLO and len(fds) == 1:
                return _as_stream(fds[0])
            close_all(fds)
        return None

    def close(self) -> None:
        self.client.close()
        self._socket.close()
