"""Taking a traced program's connection: the keeper steers its `connect` to one listener.

Each connection gets a loopback address of its own there, which tells the broker whose it is.
"""

from __future__ import annotations

import errno
import os
import socket
import time
from functools import partial

import anyio
from msgspec import Struct

from ..errors import BrokerError
from ..keeper.held import HeldCall
from ..wire.protocol import Lent
from .accepting import Take, Work, reset
from .sockets import Sockets

_FIRST, _COUNT = 0x7F80_0001, 0x7F_FFFE  # the upper half of 127.0.0.0/8
_PATIENCE = 10  # seconds for a steered connection to arrive
GIVEN_UP = "it was given up before it was made"


class Steering:
    def __init__(self, sockets: Sockets) -> None:
        self._sockets = sockets
        self._port = 0
        self._lock = anyio.Lock(fast_acquire=True)
        self._next = int.from_bytes(os.urandom(4))
        self._expected: dict[str, tuple[float, Take]] = {}  # The oldest comes first.
        self._sweeping = False

    @property
    def is_ready(self) -> bool:
        return bool(self._port)

    async def prepare(self) -> None:
        async with self._lock:
            if not self._port:
                sock = await self._sockets.open(Lent.TCP)
                self._port = self._sockets.listen(sock, "0.0.0.0", 0, self._accept)

    def steer(self, call: HeldCall, take: Take) -> None:
        """Let `call` succeed. This must be ready."""
        assert self._port
        if not self._sweeping:
            self._sockets.start(self._sweep)
            self._sweeping = True
        self._next += 1
        number = _FIRST + self._next % _COUNT
        call.reply(0, number, self._port)
        self._expected[socket.inet_ntoa(number.to_bytes(4))] = time.monotonic() + _PATIENCE, take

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


class Held(Struct):
    """A client that the keeper holds at its `connect`."""

    call: HeldCall
    steering: Steering
    refusal: int
    """The errno that it gets if there is no better one."""
    waits: bool
    """Whether it stays held until the server has answered. If not, a failure is a reset."""

    def fetch(self, take: Take) -> None:
        if self.steering.is_ready:
            self.steering.steer(self.call, take)
        else:
            self.defer(partial(self._fetch_first, take))

    def defer(self, work: Work) -> None:
        """Do `work` in a worker, which is cancelled if the client stops waiting."""
        self.call.defer(work, self.refusal)

    def refuse(self, error: int = 0) -> None:
        self.call.reply(error or self.refusal)

    async def _fetch_first(self, take: Take) -> None:
        try:
            await self.steering.prepare()
            self.steering.steer(self.call, take)
        except (OSError, BrokerError) as error:
            take(error)
        except BaseException:
            take(OSError(errno.ECONNABORTED, GIVEN_UP))
            raise
