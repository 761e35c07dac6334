"""Exposed ports: each is held on the machine's loopback while a socket in a sandbox has it.

The machine's kernel decides who gets a port, so sessions need not know of each other. A traced
program waits at `bind` and `listen` until the broker has done the same on the machine. Any other
server is found afterwards, in its sandbox's table of listeners.
"""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct

from ..decision.recorder import Recorder
from ..wire.budget import Budget, OverLimit
from .accepting import Accepted
from .machine_port import MachinePort
from .sandbox_side import Inside

if TYPE_CHECKING:
    from .connections import Connections

TURN = 0.05
"""Seconds. No event tells that a socket has closed, so the broker looks this often."""
_TURNS_FOR_A_TABLE = 5
_TO_LISTEN = 1  # seconds that a socket gets to show in the table


class _Port(Struct, eq=False):
    inside: Inside
    machine: MachinePort
    address: str
    """One at which the sandbox has had it."""
    by_table: bool = False
    """Whether a socket has it that `machine` does not follow."""
    kept_until: float = 0
    """Until then, that socket may have yet to show in the table."""


class Exposed:
    def __init__(
        self,
        ports: Collection[int],
        insides: Collection[Inside],
        recorder: Recorder,
        budget: Budget,
        connections: Callable[[], Connections],
        notify: Callable[[str], None],
    ) -> None:
        """`ports` and `insides` are the session's own, which change."""
        self._wanted, self._insides = ports, insides
        self._recorder, self._budget, self._connections = recorder, budget, connections
        self._notify = notify
        self._held: dict[int, _Port] = {}
        self._refused: set[int] = set()  # The log has these as busy.
        self._waiting: dict[Inside, dict[int, str]] = {}  # servers without their port, and why
        self._lock = anyio.Lock()
        self._late_until = 0.0
        self._watching = False

    @property
    def open(self) -> dict[int, Inside]:
        """The ports at which the machine listens, each with the sandbox that it leads to."""
        return {number: port.inside for number, port in self._held.items() if port.machine.listens}

    @property
    def unreachable(self) -> dict[int, str]:
        """The ports at which a server listens in vain, each with the cause."""
        return {number: why for each in self._waiting.values() for number, why in each.items()}

    async def take(
        self, inside: Inside, number: int, address: str, inode: int, handle: int, listen: bool
    ) -> None:
        """A socket is about to bind or to listen. Raises the `OSError` that it is to fail with."""
        self._sweep()
        try:
            port = self._hold(inside, number, address, listen)
        except OSError:
            await anyio.sleep(3 * TURN)  # Another session may be about to give the port back.
            self._sweep()
            try:
                port = self._hold(inside, number, address, listen)
            except OSError:
                self._note_busy(number)
                raise
        if not port.machine.add_holder(inode, handle, address):
            port.by_table, port.kept_until = True, anyio.current_time() + _TO_LISTEN

    def give_back(self, inside: Inside, number: int, inode: int) -> None:
        """That socket did not bind after all."""
        if (port := self._held.get(number)) and port.inside is inside:
            port.machine.drop_holder(inode)
            self._sweep()

    async def catch_up(self) -> None:
        """More ports are wanted. A socket may have one already, and may have yet to listen."""
        self._late_until = anyio.current_time() + 5 * _TO_LISTEN
        for inside in list(self._insides):
            self.watch(inside)
            await self._read_table(inside)

    async def _read_table(self, inside: Inside) -> None:
        """Open the ports of the servers that no stop has told of."""
        async with self._lock:
            began = anyio.current_time()
            try:
                listening = await inside.sockets.listening()
            except OverLimit:
                return
            except OSError:  # The sandbox has ended.
                listening = {}
        for number, port in self._held.items():
            if port.inside is inside and number not in listening and began > port.kept_until:
                port.by_table = False
        waiting, opened = {}, self.open
        for number, address in listening.items() if inside in self._insides else ():
            if number in self._wanted and opened.get(number) is not inside:
                try:
                    port = self._hold(inside, number, address, listen=True)
                    port.by_table = True
                except OSError as error:
                    waiting[number] = error.strerror or str(error)
                    self._note_busy(number)
        for number in waiting.keys() - self._waiting.pop(inside, {}).keys():
            self._notify(
                f"port {number} is not exposed ({waiting[number]}), so localhost:{number} on this"
                " machine does not lead to the server in the sandbox: choose another port"
            )
        if waiting:
            self._waiting[inside] = waiting
            self.watch(inside)

    def job_ended(self) -> None:
        """So that a port is free by the time that its command is known to have ended."""
        self._sweep()

    def watch(self, inside: Inside) -> None:
        if not self._watching:
            inside.start(self._watch)
            self._watching = True

    def _hold(self, inside: Inside, number: int, address: str, listen: bool) -> _Port:
        if (port := self._held.get(number)) is None:
            self.watch(inside)
            try:
                machine = MachinePort(number, self._budget)
            except OverLimit as error:
                raise OSError(errno.ENOBUFS, str(error)) from None
            port = self._held[number] = _Port(inside, machine, address)
        elif port.inside is not inside:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        if listen:
            port.address = address
        if listen and not port.machine.listens:
            try:
                port.machine.listen(partial(self._accept, number, port), inside.start)
            except OSError:
                self._release(number)
                raise
            self._refused.discard(number)
            self._recorder.note("expose", port=number, action="open")
        return port

    def _note_busy(self, number: int) -> None:
        if number not in self._refused:
            self._refused.add(number)
            self._recorder.note("expose", port=number, action="busy")

    def _release(self, number: int) -> None:
        machine = self._held.pop(number).machine
        machine.close()
        if machine.listens:
            self._recorder.note("expose", port=number, action="close")

    def _sweep(self) -> None:
        for number, port in list(self._held.items()):
            is_used = port.machine.addresses() or port.by_table
            if not is_used or port.inside not in self._insides:
                self._release(number)

    def _unsure(self) -> set[Inside]:
        """The sandboxes whose tables may hold news."""
        if anyio.current_time() < self._late_until:
            return {*self._insides, *self._waiting}
        ports = (each for each in self._held.values() if each.by_table or not each.machine.listens)
        untraced = (inside for inside in self._insides if not inside.place.traced)
        return {*(port.inside for port in ports), *untraced, *self._waiting}

    async def _watch(self) -> None:
        try:
            for turn in count(1):
                if not (self._held or self._unsure()):
                    return
                await anyio.sleep(TURN)
                for inside in () if turn % _TURNS_FOR_A_TABLE else self._unsure():
                    await self._read_table(inside)
                self._sweep()
        finally:
            self._watching = False
            for number in list(self._held):
                self._release(number)

    def _accept(self, number: int, port: _Port, client: socket.socket) -> None:
        server = partial(self._connect, number, port, client.family == socket.AF_INET6)
        self._connections().join(Accepted(client, port.inside.start), server)

    async def _connect(self, number: int, port: _Port, by_ipv6: bool) -> socket.socket:
        """The machine listens a moment before the server does. Each family may have its own."""
        deadline = anyio.current_time() + _TO_LISTEN
        while True:
            addresses = dict.fromkeys((*port.machine.addresses(), port.address))
            for address in sorted(addresses, key=lambda each: (":" in each) != by_ipv6):
                with suppress(ConnectionRefusedError):
                    return await port.inside.sockets.connect(address, number)
            if self._held.get(number) is not port or anyio.current_time() > deadline:
                raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
            await anyio.sleep(TURN / 5)
