"""The trace gate: what a job keeper reports of its tree, and the verdicts that it waits for.

The keeper numbers a job's execs from 1. Such a ticket names an exec in both directions.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Awaitable, Callable, Collection, Iterator

import anyio
from msgspec import Struct, field

from ..base.ending import KILLED, Ending
from ..base.tasks import Starter
from ..base.text import printable
from ..decision.routing import Ruling
from ..escalation.context import Context
from ..keeper.held import Handlers, HeldCalls
from ..keeper.job import Job
from ..keeper.tree import Tree
from ..wire.line import Line, Takers, close_all
from ..wire.protocol import Frame, Kind, Trouble
from .request import RequestPath, WithWrapper

_WELL = Ending()
_TROUBLES = {
    Trouble.DEBUGGER: "{0} cannot trace in this way, because execbroker traces it:"
    ' rule("{0}", watch=False) lets it',
    Trouble.STRANGER: "{0} can attach only to a traced process of its own sandbox: start the"
    " program in this session with no grant",
    Trouble.UNREADABLE: "a program that {0} started was killed, because it is not readable and so"
    " cannot be judged",
    Trouble.NO_WRAPPER: "{0} was killed, because it may not run here and execve-wrapper could not"
    " take its place",
}


class _Process(Struct):
    ran: list[Ruling] = field(default_factory=list)
    """Each program that has run in it. They all end when it does."""
    deciding: anyio.CancelScope | None = None
    diverted: tuple[Ruling, WithWrapper] | None = None
    """What is to be done once its wrapper calls."""
    on_halt: Callable[[], None] | None = None


class _Stop(Struct):
    """A process that the keeper holds at an exec. This is the trace gate's `Asker`."""

    process: _Process
    ticket: int
    line: Line
    rulings: dict[int, Ruling]
    start: Starter
    tree: Tree

    def defer(self, work: Callable[[], Awaitable[None]]) -> None:
        scope = self.process.deciding = anyio.CancelScope()

        async def while_it_lives() -> None:
            with scope:
                await work()

        self.start(while_it_lives)

    def run(self, ruling: Ruling) -> None:
        self.line.send(Kind.RUN, (ruling.request.pid, self.ticket))
        self.rulings[self.ticket] = ruling
        self.process.ran.append(ruling)
        self.tree.leader = self.tree.leader or ruling

    def divert(self, ruling: Ruling, then: WithWrapper) -> None:
        self.line.send(Kind.DIVERT, (ruling.request.pid, self.ticket))
        self.rulings[self.ticket] = ruling
        self.process.diverted = ruling, then
        self.tree.leader = self.tree.leader or ruling


class TraceGate:
    def __init__(
        self,
        context: Context,
        requests: RequestPath,
        tree: Tree,
        line: Line,
        handlers: Handlers,
        on_failure: Callable[[Ruling, Tree], None],
        jobs: Collection[Job],
    ) -> None:
        self._on_failure = on_failure
        self._jobs = jobs
        self._requests = requests
        self._recorder = context.recorder
        self._start = context.start
        self._tree = tree
        self._line = line
        self._held = HeldCalls(line, context.start, handlers)
        self._tickets = 0
        self._rulings: dict[int, Ruling] = {}  # These are the execs that still have descendants.
        if tree.root is not None:  # the moved command has its record, so the keeper does not ask
            self._tickets, self._rulings[1] = 1, tree.root
        self._processes: dict[int, _Process] = {}
        self._told: set[str] = set()

    def takers(self) -> Takers:
        return {
            Kind.EXEC: self._exec,
            Kind.ENDED: self._exited,
            Kind.FORGET: lambda frame: self._rulings.pop(frame.numbers[0], None),
            Kind.CALL: lambda frame: self._call(*frame.numbers, *frame.fds),
            Kind.HALTED: lambda frame: self._halted(*frame.numbers),
            Kind.DEBUG: self._pass_link,
            Kind.TROUBLE: lambda frame: self._trouble(*frame.numbers),
            **self._held.takers(lambda ticket: self._rulings.get(ticket, self._tree.root)),
        }

    def running(self) -> Iterator[Ruling]:
        return (ruling for process in self._processes.values() for ruling in process.ran)

    def close(self) -> None:
        """The keeper is gone, and has killed whatever it had not reported."""
        self._held.close()
        for pid in list(self._processes):
            self._ended(pid, KILLED, None)

    def _exec(self, frame: Frame) -> None:
        ticket = self._tickets = self._tickets + 1
        pid, tree = frame.numbers[0], self._tree
        # A child whose parent was killed in mid-fork has no ticket, yet is the moved command's.
        parent = self._rulings.get(frame.numbers[1], tree.root)
        request = tree.read(frame, "trace", parent)
        process = self._processes.get(pid) or self._processes.setdefault(pid, _Process())
        stop = _Stop(process, ticket, self._line, self._rulings, self._start, tree)
        self._requests.submit(request, parent, tree, stop)

    def _call(self, pid: int, fd: int) -> None:
        sock, process = socket.socket(fileno=fd), self._processes.get(pid)
        if process is None or process.diverted is None:
            sock.close()  # With no verdict, the wrapper denies.
            return
        (_, then), process.diverted = process.diverted, None
        self._start(self._serve_wrapper, Line(sock, self._start), process, then)

    async def _serve_wrapper(self, line: Line, process: _Process, then: WithWrapper) -> None:
        with line:
            await then(line, lambda halt: setattr(process, "on_halt", halt))

    def _halted(self, pid: int) -> None:
        if (process := self._processes.get(pid)) and process.on_halt:
            process.on_halt()

    def _exited(self, frame: Frame) -> None:
        pid, code, signal, nanoseconds, spent = frame.numbers
        self._ended(pid, Ending(code, signal) if code or signal else _WELL, nanoseconds / 1e9)
        self._rulings.pop(spent, None)

    def _ended(self, pid: int, ending: Ending, when: float | None) -> None:
        if (process := self._processes.pop(pid, None)) is None:
            return
        self._held.ended(pid)
        if process.deciding is not None:
            process.deciding.cancel()
        if process.diverted is not None and process.diverted[0].route.moved:
            process.ran.append(process.diverted[0])  # it died before the command could start
        for ruling in reversed(process.ran):
            self._recorder.exit(ruling, ending, when)
        if ending.code and process.ran:
            self._on_failure(process.ran[-1], self._tree)
        if not self._tree.above:  # Another tree may number its processes differently.
            self._tree.refusals.process_ended(pid, failed=ending.status != 0)

    def _pass_link(self, frame: Frame) -> None:
        """A debugger wants a process of another job. Only that job's keeper keeps the link, and
        no keeper in another place is offered it."""
        try:
            for job in self._jobs:
                if job.is_traced and job.tree.place is self._tree.place:
                    job.line.send(Kind.DEBUG, frame.numbers, fds=frame.fds)
        finally:
            close_all(frame.fds)

    def _trouble(self, pid: int, ticket: int, number: int) -> None:
        ruling, trouble = self._rulings.get(ticket), Trouble(number)
        name = printable(os.path.basename(ruling.request.path)) if ruling else "the command"
        message = _TROUBLES[trouble].format(name)
        if trouble is Trouble.DEBUGGER and ruling and ruling.request.writable:
            message += ", once you install it on PATH where the sandbox cannot write"
        if trouble in (Trouble.DEBUGGER, Trouble.STRANGER):
            if message in self._told:
                return
            self._told.add(message)
        self._recorder.note("fault", exec=ruling.seq if ruling else None, pid=pid, reason=message)
        self._tree.notify(message)
