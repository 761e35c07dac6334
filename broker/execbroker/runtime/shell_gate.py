"""The shell gate: one socket that a whole tree inherits, over which each wrapper sends a line."""

from __future__ import annotations

import fcntl
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from ..base.locations import native
from ..base.tasks import Starter, whenever_readable
from ..errors import BrokerError
from ..wire import protocol
from ..wire.line import Line, close_all, receive_with_fds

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

    async def serve(self, start: Starter, take: Callable[[Line], None]) -> None:
        """Hand each line that arrives to `take`, which then owns it, until cancelled."""

        def accept() -> None:
            if sock := self._accept():
                take(Line(sock, start))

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
