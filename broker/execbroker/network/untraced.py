"""Taking connections that no tracer reports, by listening wherever rules say that they may go."""

from __future__ import annotations

import socket
from collections import OrderedDict
from collections.abc import Callable, Iterable

import anyio

from ..policy.hosts.rules import Range
from ..wire.budget import Budget, Share
from ..wire.protocol import Lent
from .routes import add_route
from .sockets import Endpoint, Sockets

MOST_LISTENERS = 192
"""For names. Beyond it, the listener that has gone unused the longest is closed."""
IDLE_SECONDS = 120
"""Longer than clients keep an address. A listener keeps commands from binding its port."""
_FIRST_FREE_PORT = 1024
_IP_FREEBIND = 15


class Untraced:
    def __init__(
        self, sockets: Sockets, budget: Budget, take: Callable[[socket.socket, Endpoint], None]
    ) -> None:
        self._sockets = sockets
        self._take = take
        self._share = Share(budget, 0, 0)
        self._listeners = sockets.listeners
        self._used: OrderedDict[Endpoint, float] = OrderedDict()  # those for names, oldest first
        self._sweeping = False

    async def listen_at(self, address: str, port: int) -> None:
        """Listen for as long as the sandbox lasts."""
        anywhere = "::" if ":" in address else "0.0.0.0"
        if (address, port) in self._listeners or (anywhere, port) in self._listeners:
            return
        self._share.resize(len(self._listeners) + 1, 0)
        sock = await self._sockets.stream(address)
        sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        if ":" in address:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        self._sockets.listen(sock, address, port, self._accept)

    async def listen_in(self, addresses: Range, ports: Iterable[int]) -> None:
        """Listen for literal addresses. A socket is bound to one address, or else to all."""
        with await self._sockets.open(Lent.ROUTES) as kernel:
            add_route(kernel, addresses)
        anywhere = "0.0.0.0" if addresses.version == 4 else "::"
        for port in ports:
            await self.listen_at(
                anywhere if addresses.num_addresses > 1 else str(addresses[0]), port
            )

    async def listen_for_name(self, address: str, port: int) -> None:
        """Listen at a name's made-up address, until that has gone unused for a while."""
        if len(self._used) >= MOST_LISTENERS and (address, port) not in self._used:
            self._drop(next(iter(self._used)))
        await self.listen_at(address, port)
        if (address, port) in self._listeners:
            self._touch((address, port))
        if port >= _FIRST_FREE_PORT and not self._sweeping:
            self._sweeping = True
            self._sockets.start(self._sweep)

    def release(self) -> None:
        """The sandbox's listeners have all been closed."""
        self._used.clear()
        self._share.resize(0, 0)

    def _accept(self, sock: socket.socket) -> None:
        endpoint = sock.getsockname()[:2]
        if endpoint in self._used:
            self._touch(endpoint)
        self._take(sock, endpoint)

    def _touch(self, endpoint: Endpoint) -> None:
        self._used[endpoint] = anyio.current_time()
        self._used.move_to_end(endpoint)

    def _drop(self, endpoint: Endpoint) -> None:
        self._listeners.pop(endpoint).close()
        self._used.pop(endpoint, None)
        self._share.resize(len(self._listeners), 0)

    async def _sweep(self) -> None:
        while oldest := next((at for at in self._used if at[1] >= _FIRST_FREE_PORT), None):
            if (left := self._used[oldest] + IDLE_SECONDS - anyio.current_time()) > 0:
                await anyio.sleep(left)
            else:
                self._drop(oldest)
        self._sweeping = False
