"""Taking a traced program's connection: the keeper steers its `connect` to one listener.

Each connection gets a loopback address of its own there, which tells the broker whose it is.
"""

from __future__ import annotations

import errno
import os
import socket

import anyio

from ..keeper.held import HeldCall
from ..wire.protocol import Lent
from .accepting import Listener, reset
from .sockets import Sockets

_FIRST, _COUNT = 0x7F80_0001, 0x7F_FFFE  # the upper half of 127.0.0.0/8
_PATIENCE = 10  # seconds for a steered connection to arrive


class Steering:
    def __init__(self, sockets: Sockets) -> None:
        self._sockets = sockets
        self._listener: Listener | None = None
        self._lock = anyio.Lock(fast_acquire=True)
        self._next = int.from_bytes(os.urandom(4))
        self._expected: dict[str, anyio.Event] = {}
        self._arrived: dict[str, socket.socket] = {}

    async def take(self, call: HeldCall) -> socket.socket:
        """Let `call` succeed, and return the other end of its connection."""
        port = (self._listener or await self._listen()).port
        self._next += 1
        number = _FIRST + self._next % _COUNT
        address = socket.inet_ntoa(number.to_bytes(4))
        arrived = self._expected[address] = anyio.Event()
        try:
            call.reply(0, number, port)
            with anyio.move_on_after(_PATIENCE):
                await arrived.wait()
            if address not in self._arrived:
                raise OSError(errno.ETIMEDOUT, "the program did not complete its connection")
            return self._arrived.pop(address)
        finally:
            self._expected.pop(address, None)
            if unwanted := self._arrived.pop(address, None):
                reset(unwanted)

    def accept_waiting(self) -> None:
        if self._listener is not None:
            self._listener.accept_waiting()

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    async def _listen(self) -> Listener:
        async with self._lock:
            if self._listener is None:
                sock = await self._sockets.open(Lent.TCP)
                self._listener = Listener(sock, "0.0.0.0", 0, self._accept, self._sockets.start)
                self._sockets.own.add(("0.0.0.0", self._listener.port))
        return self._listener

    def _accept(self, sock: socket.socket) -> None:
        address = sock.getsockname()[0]
        if arrived := self._expected.pop(address, None):
            self._arrived[address] = sock
            arrived.set()
        else:
            reset(sock)
