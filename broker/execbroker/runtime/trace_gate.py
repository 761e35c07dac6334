"""The trace gate: what a job keeper reports of its tree, and the verdicts that it waits for.

The keeper numbers a job's execs from 1. Such a ticket names an exec in both directions.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct, field

from ..base.text import printable
from ..decision import describe
from ..decision.recorder import Ruling
from ..keeper.job import KILLED, Ending
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..wire.line import Line
from ..wire.protocol import Frame, Kind, Trouble

if TYPE_CHECKING:
    from .owner import Broker

_WELL = Ending()
_TROUBLES = {
    Trouble.DEBUGGER: "{0} cannot trace anything, because execbroker traces it:"
    ' rule("{0}", watch=False) lets it',
    Trouble.UNREADABLE: "a program that {0} started was killed, because it is not readable and so"
    " cannot be judged",
    Trouble.NO_WRAPPER: "{0} was killed, because it may not run here and execve-wrapper could not"
    " take its place",
}


class _Process(Struct):
    ran: list[Ruling] = field(default_factory=list)
    """Each program that has run in it. They all end when it does."""
    deciding: anyio.CancelScope | None = None
    diverted: Ruling | None = None
    """What its wrapper is to be told, once that calls."""
    on_halt: Callable[[], None] | None = None


class TraceGate:
    KINDS = (
        Kind.EXEC,
        Kind.ENDED,
        Kind.FORGET,
        Kind.CALL,
        Kind.HALTED,
        Kind.DETACHED,
        Kind.TROUBLE,
    )

    def __init__(self, broker: Broker, tree: Tree, line: Line) -> None:
        self._broker = broker
        self._tree = tree
        self._line = line
        self._tickets = 0
        self._rulings: dict[int, Ruling] = {}  # of execs that still have descendants
        if tree.root is not None:  # the moved command has its record, so the keeper does not ask
            self._tickets, self._rulings[1] = 1, tree.root
        self._processes: dict[int, _Process] = {}
        self._debuggers: set[str] = set()

    def take(self, frame: Frame) -> None:
        kind, numbers = frame.kind, frame.numbers
        if kind is Kind.EXEC:
            self._exec(frame)
        elif kind is Kind.ENDED:
            pid, code, signal, nanoseconds, spent = numbers
            self._ended(pid, Ending(code, signal) if code or signal else _WELL, nanoseconds / 1e9)
            self._rulings.pop(spent, None)
        elif kind is Kind.FORGET:
            self._rulings.pop(numbers[0], None)
        elif kind is Kind.CALL:
            self._call(numbers[0], socket.socket(fileno=frame.fds[0]))
        elif kind is Kind.HALTED:
            if (process := self._processes.get(numbers[0])) and process.on_halt:
                process.on_halt()
        elif kind is Kind.DETACHED:
            self._detached(numbers[0], self._rulings.get(numbers[1]))
        else:
            self._trouble(numbers[0], self._rulings.get(numbers[1]), Trouble(numbers[2]))

    def close(self) -> None:
        """The keeper is gone, and has killed whatever it had not reported."""
        for pid in list(self._processes):
            self._ended(pid, KILLED, None)

    def _exec(self, frame: Frame) -> None:
        ticket = self._tickets = self._tickets + 1
        pid, tree = frame.numbers[0], self._tree
        # A child whose parent was killed in mid-fork has no ticket, yet is the moved command's.
        parent = self._rulings.get(frame.numbers[1], tree.root)
        request = describe.from_frame(
            frame, "trace", tree.place.where, parent.request if parent else None, tree.can_write
        )
        process = self._processes.get(pid) or self._processes.setdefault(pid, _Process())
        if ruling := self._broker.rule_at_once(tree, request, parent):
            self._release(process, ticket, ruling)
        else:
            process.deciding = anyio.CancelScope()
            self._broker.start(self._decide, process, ticket, request, parent)

    async def _decide(
        self, process: _Process, ticket: int, request: ExecRequest, parent: Ruling | None
    ) -> None:
        assert process.deciding is not None
        with process.deciding:
            self._release(process, ticket, await self._broker.rule(self._tree, request, parent))

    def _release(self, process: _Process, ticket: int, ruling: Ruling) -> None:
        in_place = ruling.runs_in_place
        self._line.send(Kind.RUN if in_place else Kind.DIVERT, (ruling.request.pid, ticket))
        self._rulings[ticket] = ruling
        if in_place:
            process.ran.append(ruling)
        else:
            process.diverted = ruling

    def _call(self, pid: int, sock: socket.socket) -> None:
        process = self._processes.get(pid)
        if process is None or process.diverted is None:
            sock.close()  # with no verdict, the wrapper denies
            return
        ruling, process.diverted = process.diverted, None
        self._broker.start(self._act, Line(sock, self._broker.start), process, ruling)

    async def _act(self, line: Line, process: _Process, ruling: Ruling) -> None:
        with line:
            await self._broker.act(
                line, ruling, self._tree, lambda halt: setattr(process, "on_halt", halt)
            )

    def _ended(self, pid: int, ending: Ending, when: float | None) -> None:
        if (process := self._processes.pop(pid, None)) is None:
            return
        if process.deciding is not None:
            process.deciding.cancel()
        if process.diverted is not None and process.diverted.route.moved:
            process.ran.append(process.diverted)  # it died before the command could start
        for ruling in reversed(process.ran):
            self._broker.recorder.exit(ruling, ending, when)

    def _detached(self, pid: int, ruling: Ruling | None) -> None:
        """Its end will not be seen."""
        self._broker.recorder.note("detach", exec=ruling.seq if ruling else None, pid=pid)
        self._processes.pop(pid, None)

    def _trouble(self, pid: int, ruling: Ruling | None, trouble: Trouble) -> None:
        name = printable(os.path.basename(ruling.request.path)) if ruling else "the command"
        if trouble is Trouble.DEBUGGER:
            if name in self._debuggers:
                return
            self._debuggers.add(name)
        message = _TROUBLES[trouble].format(name)
        self._broker.recorder.note(
            "fault", exec=ruling.seq if ruling else None, pid=pid, reason=message
        )
        self._tree.notify(message)
