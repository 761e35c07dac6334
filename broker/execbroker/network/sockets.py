"""The broker's sockets in a sandbox's network, which its root keeper makes, and who listens."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO

import anyio

from ..base.tasks import Starter
from ..base.threads import off_loop
from ..keeper.root import RootKeeper
from ..wire.protocol import Lent
from .accepting import Listener

Endpoint = tuple[str, int]

_LISTEN = b"0A"
_ON_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Sockets:
    def __init__(self, keeper: RootKeeper, start: Starter) -> None:
        self._keeper = keeper
        self.start = start
        self._has_address = False
        self.listeners: dict[Endpoint, Listener] = {}
        """Where the broker itself listens in this sandbox."""

    async def open(self, kind: Lent) -> socket.socket:
        """A new non-blocking socket in the sandbox's network."""
        sock = socket.socket(fileno=await self._keeper.borrow(kind))
        sock.setblocking(False)
        return sock

    async def stream(self, address: str) -> socket.socket:
        return await self.open(Lent.TCP6 if ":" in address else Lent.TCP)

    def listen(
        self, sock: socket.socket, address: str, port: int, take: Callable[[socket.socket], None]
    ) -> int:
        """Make `sock` one of the `listeners`, and return its port."""
        listener = Listener(sock, address, port, take, self.start)
        self.listeners[address, listener.port] = listener
        return listener.port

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
                    tables.append(stack.enter_context(open(await self._keeper.borrow(kind), "rb")))
            found = await off_loop(lambda: [each for table in tables for each in _listeners(table)])
        return _on_loopback(found, self.listeners)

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


def listening_on_machine() -> dict[int, str]:
    """As `Sockets.listening`, outside the sandbox. Call it off the loop."""
    found: list[Endpoint] = []
    for name in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/self/net/{name}", "rb") as table:
            found += _listeners(table)
    return _on_loopback(found)


def _listeners(table: BinaryIO) -> Iterator[Endpoint]:
    """Those in one of the kernel's tables in /proc/net. Reading it can take milliseconds."""
    table.readline()
    for row in table:
        _, local, _, state, *_ = row.split()
        if state != _LISTEN:
            return  # The kernel lists listeners first.
        address, port = local.split(b":")
        words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
        family = socket.AF_INET if len(words) == 1 else socket.AF_INET6
        yield socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words)), int(port, 16)


def _on_loopback(listeners: list[Endpoint], without: Collection[Endpoint] = ()) -> dict[int, str]:
    """For each port with a listener that loopback reaches, an address at which it does."""
    found: dict[int, str] = {}
    for bound, port in listeners:
        address = _ON_LOOPBACK.get(bound, bound.removeprefix("::ffff:"))
        if is_loopback(address) and (bound, port) not in without:
            found.setdefault(port, address)
    return found


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"
