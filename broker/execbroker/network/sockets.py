"""The broker's sockets in a sandbox's network. The sandbox's root keeper makes each of them."""

from __future__ import annotations

import os
import socket
from contextlib import ExitStack, suppress

import anyio

from ..base.tasks import Starter
from ..base.threads import off_loop
from ..keeper.root import RootKeeper
from ..wire.protocol import Lent
from .listening import Endpoint, on_loopback, read_tables


class Sockets:
    def __init__(self, keeper: RootKeeper, start: Starter) -> None:
        self._keeper = keeper
        self.start = start
        self._has_address = False
        self.own: set[Endpoint] = set()
        """Where the broker itself listens in this sandbox."""

    async def open(self, kind: Lent) -> socket.socket:
        """A new non-blocking socket in the sandbox's network."""
        sock = socket.socket(fileno=await self._keeper.borrow(kind))
        sock.setblocking(False)
        return sock

    async def stream(self, address: str) -> socket.socket:
        return await self.open(Lent.TCP6 if ":" in address else Lent.TCP)

    async def add_address(self) -> None:
        """Make the made-up addresses local."""
        from .dns import MADE_UP
        from .routes import add_address

        if not self._has_address:
            with await self.open(Lent.ROUTES) as kernel:
                add_address(kernel, MADE_UP)
            self._has_address = True

    async def listening(self) -> dict[int, str]:
        """The ports on which commands listen, each with a loopback address that reaches it."""
        with ExitStack() as stack:
            tables = []
            for kind in (Lent.TABLE, Lent.TABLE6):
                with suppress(FileNotFoundError):  # The kernel may have no IPv6.
                    tables.append(await self._keeper.borrow(kind))
                    stack.callback(os.close, tables[-1])
            return on_loopback(await off_loop(read_tables, tables), self.own)

    async def connect(self, address: str, port: int) -> socket.socket:
        """Connect to a listener in the sandbox."""
        with ExitStack() as undo:
            sock = undo.enter_context(await self.stream(address))
            with suppress(BlockingIOError):
                sock.connect((address, port))
            await anyio.wait_writable(sock)
            if error := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(error, os.strerror(error))
            undo.pop_all()
        return sock
