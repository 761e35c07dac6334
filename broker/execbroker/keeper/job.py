"""The broker's end of a job keeper: one command, and all that it starts."""

from __future__ import annotations

import errno
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol

import anyio

from ..base.ending import KILLED, Ending
from ..base.tasks import race
from ..base.text import ask_to_run, printable
from ..decision.routing import Ruling
from ..errors import BrokerError, ExpiredError
from ..model import Command
from ..wire.line import Line, LineClosed, Takers
from ..wire.protocol import Frame, Kind, ProtocolError, Step
from .root import PATIENCE
from .tree import Tree

TIMED_OUT = 124
GRACE = 0.2  # seconds for what the command left behind, as in `prog > >(tee log)`, to finish
STOPPED = 128 + signal.SIGTERM
STOP_GRACE = 5.0  # seconds that a command has to end by itself after `execbroker stop`
WAS_STOPPED = "the session was ended with `execbroker stop`"

_LOST = KILLED._replace(failure="the keeper died, and the command was ended with it", lost=True)


def _failure(command: Command, tree: Tree, step: int, number: int) -> Ending:
    cause = os.strerror(number)
    if step == Step.EXEC:
        code = 127 if number == errno.ENOENT else 126
        return Ending(code, failure=f"{printable(command.program)}: {cause}")
    if step == Step.DIRECTORY:
        if number == errno.EACCES and os.access(command.cwd, os.X_OK):
            offered = tree.refusals.offer_path("read", os.path.realpath(command.cwd), None)
            remedy = ask_to_run(offered) if offered else "open it with --read"
            cause += f", as the sandbox has it closed: start in the workspace, or {remedy}"
        return Ending(126, failure=f"cannot enter {printable(command.cwd)}: {cause}")
    if step == Step.TRACE:
        return Ending(126, failure=f"cannot trace here ({cause}): try --gate shell", lost=True)
    return Ending(126, failure=f"cannot start {printable(command.program)}: {cause}")


class Gate(Protocol):
    """Takes the frames of a traced job that concern its execs."""

    def takers(self) -> Takers: ...

    def running(self) -> Iterator[Ruling]:
        """The execs whose processes still live."""

    def close(self) -> None:
        """The keeper is gone."""


class Job:
    """`attend` must run as a worker: it owns the line, and the tree ends when it does."""

    def __init__(
        self,
        line: Line,
        command: Command,
        tree: Tree,
        gate: Gate | None,
        explain: Callable[[Ending], Ending],
    ) -> None:
        self.line = line
        self.tree = tree
        self._gate = gate
        self.is_traced = gate is not None
        self._command = command
        self.argv: Sequence[str] = command.argv
        self.began = time.monotonic()
        self.explain = explain
        self._killed = False
        self._line_ended = False
        self._patience = anyio.CancelScope()
        self._ended = anyio.Event()
        self.ending: Ending | None = None
        self.timed_out = False
        self.stopped = False
        """Whether `execbroker stop` cut it short."""
        self.gone = anyio.Event()
        """Set once no process of the tree is left."""
        self.survivors = 0
        """Children that now run as another user, and could not be killed."""
        self.on_stop: Callable[[int, int], None] = lambda _signal, _continues: None
        self.on_usage: Callable[[int, int], None] = lambda _processes, _memory: None
        self.on_end: list[Callable[[Ending], None]] = []
        """Called in order."""
        for moved in tree.above:
            moved.add(self._hang_up)

    async def wait(self) -> Ending:
        """Until the command itself ends. What it left in the background may go on."""
        await self._ended.wait()
        assert self.ending is not None
        return self.ending

    async def status(self, end_of_output: Callable[[], Awaitable[None]] | None = None) -> int:
        """Wait for the command, and briefly for what it left behind. Raises if it was lost.

        The brief wait ends early when `end_of_output` returns.
        """
        ending = await self.wait()
        with anyio.move_on_after(GRACE):
            if end_of_output is None or self.timed_out:
                await self.gone.wait()
            else:
                await race(self.gone.wait, end_of_output)
        if ending.lost:
            raise (ExpiredError if ending.expired else BrokerError)(ending.failure)
        return TIMED_OUT if self.timed_out else STOPPED if self.stopped else ending.status

    def running(self) -> Iterator[Ruling]:
        """The execs whose processes still live, as far as the gate sees them."""
        return self._gate.running() if self._gate else iter(())

    @property
    def failure(self) -> str | None:
        """Why the command could not be started, or which limit ended it."""
        return (self.ending and self.ending.failure) or None

    async def enforce_timeout(self, limit: anyio.CancelScope) -> None:
        """Kill the tree if `limit` is cancelled before the command ends."""
        with limit:
            await self.wait()
            return
        self.timed_out = True
        self.kill()

    def signal(self, number: int, to_group: bool) -> None:
        self.line.send(Kind.SIGNAL, (number, to_group))

    def bring_to_foreground(self) -> None:
        """Give the command its pty, if it was started in the background of that."""
        self.line.send(Kind.FOREGROUND)

    def kill(self) -> None:
        """End the tree and the commands that it escalated, with any daemons that those left."""
        for hang_up in (self._hang_up, *self.tree.moved):
            hang_up()

    def _hang_up(self) -> None:
        if not self._killed and not self._line_ended and not self.gone.is_set():
            # A keeper that never answers must not turn a timeout into a hang.
            self._patience.deadline = anyio.current_time() + PATIENCE
        self._killed = True
        self.line.hang_up()

    async def attend(self) -> None:
        try:
            with self._patience:
                await self._follow()
            self._end(KILLED if self._killed else _LOST)
        finally:
            self._hang_up()
            try:
                with self.line:
                    if not self._line_ended:
                        with anyio.CancelScope(deadline=self._patience.deadline, shield=True):
                            await self._follow()
            finally:  # asyncio's own cancel gets through the shield
                if self._gate is not None:
                    self._gate.close()
                self._end(KILLED)
                self.gone.set()
                for moved in self.tree.above:
                    moved.discard(self._hang_up)

    async def _follow(self) -> None:
        takers: Takers = {
            **(self._gate.takers() if self._gate else {}),
            Kind.EXITED: lambda frame: self._end(Ending(frame.numbers[0], frame.numbers[1])),
            Kind.FAILED: lambda frame: self._end(
                _failure(self._command, self.tree, *frame.numbers)
            ),
            Kind.STOPPED: lambda frame: self.on_stop(*frame.numbers),
            Kind.USAGE: lambda frame: self.on_usage(*frame.numbers),
            Kind.SURVIVORS: self._count_survivors,
        }
        with suppress(ProtocolError):
            try:
                await self.line.pump(takers)
            except LineClosed:
                self._line_ended = True

    def _count_survivors(self, frame: Frame) -> None:
        self.survivors = frame.numbers[0]

    def _end(self, ending: Ending) -> None:
        if self.ending is None:
            ending = self.explain(ending)
            self.ending = ending._replace(failure=WAS_STOPPED) if self.stopped else ending
            self._ended.set()
            for tell in self.on_end:
                tell(self.ending)
