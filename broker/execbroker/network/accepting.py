"""Listening sockets that the broker owns, inside a sandbox or outside it, and their clients."""

from __future__ import annotations

import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from msgspec import Struct

from ..base.tasks import Starter, whenever_readable

_BACKLOG = 4096
_IDLE_SECONDS = 60
_PAUSE = 0.05  # seconds between tries while the broker has no descriptor to accept with

Take = Callable[[socket.socket | Exception], None]
"""Gets the broker's end of a client's connection, which it then owns, or why there is none."""
Work = Callable[[], Awaitable[None]]


def reset(sock: socket.socket) -> None:
    """Close with a reset, so that the peer cannot take it for an empty answer."""
    with sock, suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Listener:
    """Binds `sock`, unless `address` is None, and gives each connection to `take`.

    It owns `sock` even if it raises.
    """

    def __init__(
        self,
        sock: socket.socket,
        address: str | None,
        port: int,
        take: Callable[[socket.socket], None],
        start: Starter,
    ) -> None:
        self._socket = sock
        self._take = take
        self._scope = anyio.CancelScope()
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # A client that has closed looks like one that has half-closed, until it is probed.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)
            if address is not None:
                sock.bind((address, port))
            sock.listen(_BACKLOG)
            self.port: int = sock.getsockname()[1]
            start(self._serve)
        except BaseException:
            sock.close()
            raise

    def accept_waiting(self) -> None:
        """Take the connections that have arrived, without waiting for the loop to notice them."""
        with suppress(OSError):
            while True:
                self._accept()

    def close(self) -> None:
        """The port is free when this returns."""
        self.accept_waiting()
        self._scope.cancel()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        self._take(self._socket.accept()[0])

    def _accept_if_any(self) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            self._accept()

    async def _serve(self) -> None:
        with self._socket, self._scope:
            while True:
                with suppress(OSError):
                    await whenever_readable(self._socket, self._accept_if_any)
                await anyio.sleep(_PAUSE)


class Accepted(Struct):
    """A client that has connected to one of the broker's listeners."""

    sock: socket.socket
    start: Starter
    waits = False

    def fetch(self, take: Take) -> None:
        take(self.sock)

    def defer(self, work: Work) -> None:
        self.start(work)

    def refuse(self, error: int = 0) -> None:
        """It is too late for an errno. The reset of its socket will tell it."""
