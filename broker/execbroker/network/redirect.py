"""Taking a traced program's connection: the keeper steers its `connect` to one listener.

Each connection gets a loopback address of its own there, which tells the broker whose it is.
"""

from __future__ import annotations

import errno
import os
import socket
import time
from collections.abc import Callable

import anyio

from ..keeper.held import HeldCall
from ..wire.protocol import Lent
from .accepting import Listener, reset
from .sockets import Sockets

_FIRST, _COUNT = 0x7F80_0001, 0x7F_FFFE  # the upper half of 127.0.0.0/8
_PATIENCE = 10  # seconds for a steered connection to arrive

Take = Callable[[socket.socket | Exception], None]
"""Gets the broker's end of a client's connection, which it then owns, or why there is none."""


class Steering:
    def __init__(self, sockets: Sockets) -> None:
        self._sockets = sockets
        self._listener: Listener | None = None
        self._lock = anyio.Lock(fast_acquire=True)
        self._next = int.from_bytes(os.urandom(4))
        self._expected: dict[str, tuple[float, Take]] = {}  # The oldest comes first.
        self._sweeping = False

    @property
    def is_ready(self) -> bool:
        return self._listener is not None

    async def prepare(self) -> None:
        async with self._lock:
            if self._listener is None:
                sock = await self._sockets.open(Lent.TCP)
                self._listener = Listener(sock, "0.0.0.0", 0, self._accept, self._sockets.start)
                self._sockets.own.add(("0.0.0.0", self._listener.port))

    def steer(self, call: HeldCall, take: Take) -> None:
        """Let `call` succeed. This must be ready."""
        assert self._listener is not None
        if not self._sweeping:
            self._sockets.start(self._sweep)
            self._sweeping = True
        self._next += 1
        number = _FIRST + self._next % _COUNT
        call.reply(0, number, self._listener.port)
        self._expected[socket.inet_ntoa(number.to_bytes(4))] = time.monotonic() + _PATIENCE, take

    def accept_waiting(self) -> None:
        if self._listener is not None:
            self._listener.accept_waiting()

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _accept(self, sock: socket.socket) -> None:
        if expected := self._expected.pop(sock.getsockname()[0], None):
            expected[1](sock)
        else:
            reset(sock)

    async def _sweep(self) -> None:
        """One task gives up on all that are late, since a timer for each would cost more."""
        try:
            await anyio.sleep(_PATIENCE)
            while self._expected:
                address, (deadline, take) = next(iter(self._expected.items()))
                if (left := deadline - time.monotonic()) > 0:
                    await anyio.sleep(left)
                else:
                    del self._expected[address]
                    take(OSError(errno.ETIMEDOUT, "the program did not complete its connection"))
        finally:
            self._sweeping = False
