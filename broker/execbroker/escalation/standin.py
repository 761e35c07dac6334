"""The broker's end of a stand-in: a process that lends its context to a command which runs
elsewhere, passes signals on to it, and ends as it ends."""

from __future__ import annotations

import os
import signal
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from functools import partial
from typing import NoReturn

import anyio

from ..base import linux
from ..base.ending import KILLED, Ending
from ..base.tasks import race
from ..base.text import printable
from ..errors import BrokerError
from ..keeper.job import Job
from ..keeper.places import Place
from ..keeper.root import open_pty
from ..wire import protocol
from ..wire.line import Line, close_all
from ..wire.protocol import Frame, Kind, ProtocolError
from .context import Context, WatchHalts
from .descriptors import DescriptorFilter

_STOP_POLL = 0.05  # seconds


class StandIn(ABC):
    def __init__(self, context: Context, wrapper: Line) -> None:
        self._context = context
        self._wrapper = wrapper
        self._filter = DescriptorFilter(context.start)
        self._terminal: os.stat_result | None = None
        self._told = False

    @abstractmethod
    async def _place(self) -> Place:
        """Where the command is to run. A sandbox is prepared first."""

    @abstractmethod
    async def _spawn(self, place: Place, line: Line, frame: Frame) -> Job:
        """Start the command, and close the descriptors of its CONTEXT `frame`."""

    @abstractmethod
    def _failure(self, cause: str) -> Ending: ...

    def _never_started(self, ending: Ending) -> None:
        return

    def _notify(self, message: str) -> None:
        self._wrapper.send(Kind.NOTICE, strings=[message])

    def _is_for_group(self) -> bool:
        """Whether a signal that some process sent is for the command's whole group."""
        return False

    async def run(self, watch_halts: WatchHalts | None = None) -> None:
        job = None
        ending = KILLED
        try:
            job = await self._start()
            job.on_stop = lambda *numbers: self._wrapper.send(Kind.STOPPED, numbers)
            ending = await self._stand_in(job, watch_halts)
        except (BrokerError, OSError, ValueError) as error:
            ending = self._failure(printable(str(error)))
        finally:
            self._filter.stop_feeding()
            if job is None:
                self._never_started(ending)
            elif job.ending is None:
                job.kill()
            self._tell(ending)

    def _tell(self, ending: Ending) -> None:
        """Let the wrapper end."""
        if not self._told:
            self._told = True
            if ending.failure:
                self._notify(ending.failure)
            self._wrapper.send(Kind.EXITED, (ending.code, ending.signal))

    async def _stand_in(self, job: Job, watch_halts: WatchHalts | None) -> Ending:
        if self._filter.is_used:  # Most commands need none, and so need no tasks to flush it.
            return await race(partial(self._finish, job), partial(self._relay, job, watch_halts))
        if job.ending is not None:
            return await self._finish(job)

        def end_at_once(ending: Ending) -> None:
            """The caller need not wait for this task's turn."""
            try:
                if not self._context.places.upkeep.is_due():
                    self._tell(ending)
            finally:
                relay.cancel()

        with anyio.CancelScope() as relay:
            job.on_end.append(end_at_once)
            await self._relay(job, watch_halts)
        assert job.ending is not None
        return job.ending if self._told else await self._finish(job)

    async def _finish(self, job: Job) -> Ending:
        ending = job.ending or await job.wait()
        await self._context.places.upkeep.run()  # The command may have replaced a protected file.
        await self._filter.flush()
        return ending

    async def _start(self) -> Job:
        async with AsyncExitStack() as undo:
            place = await self._place()
            undo.push_async_callback(self._context.places.release, place)
            line = undo.enter_context(await place.keeper.open_job())
            frame = await self._wrapper.receive(Kind.CONTEXT, Kind.TERMINAL)
            if frame.kind is Kind.TERMINAL:
                ends = await open_pty(line, bool(frame.numbers[0]))
                self._wrapper.send(Kind.PTY, fds=ends)
                self._terminal = os.fstat(ends[1])
                close_all(ends)
                frame = await self._wrapper.receive(Kind.CONTEXT)
            job = await self._spawn(place, line, frame)
            undo.pop_all()
        return job

    async def _relay(self, job: Job, watch_halts: WatchHalts | None) -> NoReturn:
        """Until the wrapper is gone. It cannot catch SIGSTOP: a tracer reports that, or we poll."""
        pid = linux.peer_pid(self._wrapper.socket)
        stopped = False

        def look() -> None:
            nonlocal stopped
            was_stopped, stopped = stopped, pid is not None and linux.is_stopped(pid)
            if stopped and not was_stopped:
                job.signal(signal.SIGSTOP, True)

        if watch_halts is not None:
            # Not `look`: the tracer made this line, so `pid` is its own and not the wrapper's.
            watch_halts(lambda: job.signal(signal.SIGSTOP, True))
        while True:
            with anyio.move_on_after(_STOP_POLL if pid and not watch_halts else None) as quiet:
                frame = await self._wrapper.receive(Kind.SIGNAL, Kind.FOREGROUND)
            if quiet.cancelled_caught:
                look()
            elif frame.kind is Kind.FOREGROUND:
                job.bring_to_foreground()
            elif 1 <= frame.numbers[0] <= protocol.LAST_SIGNAL:
                stopped = False
                if watch_halts and frame.numbers[0] == signal.SIGCONT:
                    # The report of the halt was sent first, but on another line. Let that be read.
                    for _ in range(3):
                        await anyio.sleep(0.001)
                job.signal(frame.numbers[0], bool(frame.numbers[1]) or self._is_for_group())
            else:
                raise ProtocolError(f"no such signal as {frame.numbers[0]}")
