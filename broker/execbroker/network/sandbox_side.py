"""The broker's presence in one sandbox's network: its name server and the ways in."""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

import anyio

from ..base.tasks import Starter
from ..decision.connections import ConnectRuling
from ..decision.requests import RequestRuling
from ..keeper.places import Place
from ..keeper.tree import Tree
from ..sandbox.system_files import NAME_SERVER
from ..wire.protocol import Lent
from .caller import Caller
from .sockets import Sockets

if TYPE_CHECKING:
    from .redirect import Steering
    from .untraced import Untraced

_LONGEST_DATAGRAM = 4096
_MOST_TCP_CLIENTS, _IDLE_SECONDS = 64, 10
_QUERIES_IN_A_TURN = 8  # A lookup usually sends two at once.

Answer = Callable[[bytes], Awaitable[bytes | None]]


class Inside:
    def __init__(self, place: Place, start: Starter, notify: Callable[[str], None]) -> None:
        self.place = place
        self.start = start
        self.sockets = Sockets(place.keeper, start)
        self._notify_session = notify
        self._commands: dict[int, Tree] = {}  # the untraced ones that run, by their tree's id
        self._last: Tree | None = None
        self.untraced: Untraced | None = None
        self._scope = anyio.CancelScope()
        self._tcp_clients = anyio.Semaphore(_MOST_TCP_CLIENTS)
        self._waiting: set[anyio.CancelScope] = set()

    async def serve_names(self, answer: Answer) -> None:
        with ExitStack() as undo:
            sock = undo.enter_context(await self.sockets.open(Lent.UDP))
            sock.bind((NAME_SERVER, 53))
            self.start(self._serve_names, sock, answer)
            undo.pop_all()
        take = partial(self.start, self._serve_names_by_tcp, answer)
        self.sockets.listen(await self.sockets.open(Lent.TCP), NAME_SERVER, 53, take)

    async def _serve_names_by_tcp(self, answer: Answer, sock: socket.socket) -> None:
        from .proxies.streams import Stream

        with sock, suppress(OSError, anyio.WouldBlock):
            self._tcp_clients.acquire_nowait()
            try:
                sock.setblocking(False)
                client = Stream(sock)
                while True:
                    with anyio.fail_after(_IDLE_SECONDS):
                        query = await client.exactly(int.from_bytes(await client.exactly(2)))
                        if (reply := await answer(query)) is None:
                            return
                        await client.send(len(reply).to_bytes(2) + reply)
            finally:
                self._tcp_clients.release()

    async def _serve_names(self, sock: socket.socket, answer: Answer) -> None:
        with sock, self._scope:
            while True:
                await anyio.wait_readable(sock)
                with suppress(OSError):
                    for _ in range(_QUERIES_IN_A_TURN):
                        query, client = sock.recvfrom(_LONGEST_DATAGRAM)
                        if reply := await answer(query):
                            sock.sendto(reply, client)

    @cached_property
    def steering(self) -> Steering:
        from .redirect import Steering

        return Steering(self.sockets)

    def begin(self, tree: Tree) -> None:
        """An untraced command starts."""
        self._commands[id(tree)] = tree
        self._last = tree

    def end(self, tree: Tree) -> None:
        self.accept_waiting()
        if self._commands.pop(id(tree), None) and not self._commands:
            for scope in self._waiting:
                scope.cancel()

    def notify(self, notice: str) -> None:
        """Tell every untraced command that runs, since any of them may be the cause."""
        for tree in self._commands.values():
            tree.refusals.hold(notice)
        if not self._commands:
            self._notify_session(notice)

    def _refused(self, ruling: ConnectRuling | RequestRuling) -> None:
        for tree in self._commands.values():
            tree.refusals.denied_connection(ruling)
        if not self._commands:
            self._notify_session(ruling.notice)

    def unknown_caller(self) -> Caller | None:
        """A question about its connection goes to whoever started the newest command."""
        tree = next(reversed(self._commands.values())) if self._commands else self._last
        if tree is None:
            return None
        return Caller(
            grant=self.place.grant,
            app_call=tree.app_call,
            notify=self.notify,
            refused=self._refused,
            while_alive=self._while_any_runs,
        )

    @contextmanager
    def _while_any_runs(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self._waiting.add(scope)
            try:
                yield
            finally:
                self._waiting.discard(scope)

    def accept_waiting(self) -> None:
        for listener in self.sockets.listeners.values():
            listener.accept_waiting()

    def close(self) -> None:
        """Stop listening. Open connections go on until they have delivered their last bytes."""
        self._scope.cancel()
        while self.sockets.listeners:
            self.sockets.listeners.popitem()[1].close()
        if self.untraced is not None:
            self.untraced.release()
