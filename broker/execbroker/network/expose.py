"""Exposed ports: each is bound on the machine's loopback while a command listens on it."""

from __future__ import annotations

import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import anyio

from ..escalation.context import Context
from ..wire.budget import OverLimit
from .accepting import Accepted, Listener
from .sandbox_side import Inside

if TYPE_CHECKING:
    from .connections import Connections

LOOK_AGAIN = 0.25
"""Seconds. No event tells that a listener has closed, nor, without the tracer, that one is new."""
ADDRESS = "127.0.0.1"


class Exposed:
    def __init__(
        self, context: Context, inside: Inside, connections: Callable[[], Connections]
    ) -> None:
        self._ports = context.setup.expose
        self._notify = context.setup.notify
        self._recorder = context.recorder
        self._inside = inside
        self._connections = connections
        self.open: dict[int, Listener] = {}
        self._busy: set[int] = set()
        self._targets: dict[int, str] = {}
        self._lock = anyio.Lock()
        self._watching = False

    async def update(self) -> None:
        """Open and close ports, to match what listens in the sandbox now."""
        async with self._lock:
            try:
                listening = await self._inside.sockets.listening()
            except OverLimit:
                listening = self._targets
            except OSError:  # The sandbox has ended.
                listening = {}
            self._targets = {port: listening[port] for port in self._ports if port in listening}
            self._busy &= self._targets.keys()
            for port in self.open.keys() - self._targets.keys():
                self._close(port)
            for port in self._targets.keys() - self.open.keys():
                self._open(port)
        if self._targets:
            self.watch()

    def watch(self) -> None:
        if not self._watching:
            self._watching = True
            self._inside.start(self._watch)

    async def _watch(self) -> None:
        try:
            while self._targets or not self._inside.place.traced:
                await anyio.sleep(LOOK_AGAIN)
                await self.update()
        finally:
            self._watching = False
            for port in list(self.open):
                self._close(port)

    def _open(self, port: int) -> None:
        take = partial(self._accept, port)
        try:
            self.open[port] = Listener(socket.socket(), ADDRESS, port, take, self._inside.start)
        except OSError as error:
            if port not in self._busy:
                self._busy.add(port)
                self._recorder.note("expose", port=port, action="busy")
                self._notify(f"port {port} is not exposed at {ADDRESS}: {error.strerror}")
        else:
            self._busy.discard(port)
            self._recorder.note("expose", port=port, action="open")

    def _close(self, port: int) -> None:
        self.open.pop(port).close()
        self._recorder.note("expose", port=port, action="close")

    def _accept(self, port: int, client: socket.socket) -> None:
        server = partial(self._inside.sockets.connect, self._targets.get(port, ADDRESS), port)
        self._connections().join(Accepted(client, self._inside.start), server)
