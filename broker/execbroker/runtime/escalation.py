"""Running the broker's own copy of a request somewhere else, while the wrapper stands in for it."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from typing import TYPE_CHECKING

import anyio

from .. import protocol
from ..errors import BrokerError
from ..model import Command
from ..protocol import Frame, Kind, ProtocolError
from ..text import printable
from . import environment, linux
from .job import KILLED, Ending, Job
from .keeper import open_pty
from .line import Line, close_all
from .origin import Origin
from .places import Place
from .recorder import Ruling
from .spawn import Spawn

if TYPE_CHECKING:
    from .broker import Broker

WatchHalts = Callable[[Callable[[], None]], None]
"""Takes a function to call whenever the wrapper gets SIGSTOP."""

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_STOP_POLL = 0.05  # seconds


def _pin(path: str, callers: int) -> int:
    """The host's descriptor for the directory that was judged, which must be the caller's.

    The caller's own descriptor will not do: it would carry the sandbox's mounts along.
    """
    fd = os.open("/", _FOLDER)
    try:
        names = [name for name in path.split("/") if name]
        for name in names:
            parent, fd = fd, os.open(name, _FOLDER, dir_fd=fd)
            os.close(parent)
        plain = path.startswith("/") and not {".", ".."} & set(names)
        if plain and os.path.sameopenfile(fd, callers):
            return fd
    except OSError:
        pass
    os.close(fd)
    raise BrokerError(
        f"the working directory {printable(path) or '(deleted)'} does not exist outside the"
        " sandbox: run this from the workspace or $TMPDIR"
    )


class Escalation:
    def __init__(self, broker: Broker, wrapper: Line, ruling: Ruling, origin: Origin) -> None:
        self._broker = broker
        self._wrapper = wrapper
        self._ruling = ruling
        self._origin = origin

    async def run(self, watch_halts: WatchHalts | None) -> None:
        job = None
        ending = KILLED
        try:
            self._wrapper.send(Kind.ESCALATE)
            job = await self._start()
            job.on_stop = lambda *numbers: self._wrapper.send(Kind.STOPPED, numbers)
            job.on_end = self._report
            await self._relay(job, watch_halts)
        except (BrokerError, OSError, ValueError) as error:
            program = printable(self._ruling.request.path)
            ending = Ending(126, failure=f"cannot escalate {program}: {printable(str(error))}")
        finally:
            if job is None:
                self._report(ending)
            elif job.ending is None:
                job.kill()

    def _place(self) -> Place:
        places = self._broker.places
        if self._ruling.route.where == "host":
            return places.host
        return places.fresh("sandbox", places.profile)

    async def _start(self) -> Job:
        async with AsyncExitStack() as undo:
            place = self._place()
            undo.push_async_callback(self._broker.places.release, place)
            line = undo.enter_context(await place.keeper.open_job())
            frame = await self._wrapper.receive(Kind.CONTEXT, Kind.TERMINAL)
            if frame.kind is Kind.TERMINAL:
                ends = await open_pty(line, bool(frame.numbers[0]))
                self._wrapper.send(Kind.PTY, fds=ends)
                close_all(ends)
                frame = await self._wrapper.receive(Kind.CONTEXT)
            job = await self._spawn(place, line, frame)
            undo.pop_all()
        return job

    async def _spawn(self, place: Place, line: Line, context: Frame) -> Job:
        ruling, request = self._ruling, self._ruling.request
        with ExitStack() as stack:
            stack.callback(close_all, context.fds)
            *fds, callers_directory = context.fds
            directory = _pin(request.cwd, callers_directory)
            stack.callback(os.close, directory)
            command = await self._command(environment.parse(context.strings))
            # A descriptor of the host's would carry the host's mounts into a sandbox.
            pinned = place.where == "host" and command.cwd == request.cwd
            spawn = Spawn(
                command,
                dict(zip(context.numbers[protocol.ATTRIBUTE_COUNT :], fds, strict=True)),
                context.numbers[: protocol.ATTRIBUTE_COUNT],
                directory if pinned else None,
            )
            origin = Origin(
                place=place,
                can_write=self._origin.can_write,
                env=command.env,
                notify=self._origin.notify,
                root=ruling,
            )
            return self._broker.start_job(line, spawn, origin, ruling.route.verdict.watch)

    async def _command(self, caller: dict[str, str]) -> Command:
        request, verdict, origin = self._ruling.request, self._ruling.route.verdict, self._origin
        escalated = verdict.action == "escalate"
        command = Command(
            program=request.path,
            argv=(verdict.name or os.path.basename(request.path), *request.argv[1:]),
            cwd=request.cwd,
            env=self._escalated_env(caller) if escalated else caller,
        )
        if not escalated:
            return command
        try:
            command = await self._broker.setup.executor.prepare_escalated(request, command)
        except Exception as error:
            raise BrokerError(f"the host refused it: {type(error).__name__}: {error}") from error
        if lost := environment.lost(caller, origin.env, command.env):
            notice = environment.describe_lost(command.argv[0], lost)
            self._wrapper.send(Kind.NOTICE, strings=[notice])
        return command

    def _escalated_env(self, caller: dict[str, str]) -> dict[str, str]:
        origin, allowed = self._origin, self._ruling.route.verdict.env
        given = environment.from_caller(caller, allowed)
        if "PATH" in given:
            given["PATH"] = environment.safe_path(given["PATH"], origin.can_write)
        env = self._broker.host_env(origin.can_write) | given
        if origin.rooted:  # else what the caller began with is only a guess
            # The caller may unset what it may set. Without PATH, some programs search the folder.
            for name in environment.from_caller(origin.env, allowed).keys() - {*caller, "PATH"}:
                env.pop(name, None)
        return env | {"PWD": self._ruling.request.cwd}

    def _report(self, ending: Ending) -> None:
        self._broker.recorder.exit(self._ruling, ending)
        if ending.failure:
            self._wrapper.send(Kind.NOTICE, strings=[ending.failure])
        self._wrapper.send(Kind.EXITED, (ending.code, ending.signal))
        self._wrapper.hang_up()

    async def _relay(self, job: Job, watch_halts: WatchHalts | None) -> None:
        """Until the wrapper is gone. It cannot catch SIGSTOP: a tracer reports that, or we poll."""
        pid = linux.peer_pid(self._wrapper.socket)
        stopped = False

        def look() -> None:
            nonlocal stopped
            was_stopped, stopped = stopped, pid is not None and linux.is_stopped(pid)
            if stopped and not was_stopped:
                job.signal(signal.SIGSTOP, True)

        if watch_halts is not None:
            watch_halts(look)
        while True:
            with anyio.move_on_after(_STOP_POLL if pid and not watch_halts else None) as quiet:
                frame = await self._wrapper.receive(Kind.SIGNAL, Kind.FOREGROUND)
            if quiet.cancelled_caught:
                look()
            elif frame.kind is Kind.FOREGROUND:
                job.bring_to_foreground()
            elif 1 <= frame.numbers[0] <= protocol.LAST_SIGNAL:
                stopped = False
                job.signal(frame.numbers[0], bool(frame.numbers[1]))
            else:
                raise ProtocolError(f"no such signal as {frame.numbers[0]}")
