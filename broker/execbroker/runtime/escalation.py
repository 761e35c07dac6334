"""Escalate: run the broker's own copy of a request, in the context that the wrapper hands over."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import anyio

from .. import protocol
from ..errors import BrokerError
from ..model import Command
from ..protocol import Frame, Kind, ProtocolError
from ..text import printable
from . import environment, linux
from .job import KILLED, Ending, Job
from .judge import Ruling
from .line import Line, close_all
from .origin import Origin
from .spawn import Spawn

if TYPE_CHECKING:
    from .broker import Broker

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


def _command(broker: Broker, ruling: Ruling, origin: Origin, caller: Mapping[str, str]) -> Command:
    request, verdict = ruling.request, ruling.verdict
    given = environment.from_caller(caller, verdict.env)
    if "PATH" in given:
        given["PATH"] = environment.safe_path(given["PATH"], origin.can_write)
    env = broker.host_env(origin.can_write) | given
    if origin.rooted:  # else what the caller began with is only a guess
        # The caller may unset what it may set. Without PATH, some programs search the directory.
        for name in environment.from_caller(origin.env, verdict.env).keys() - {*caller, "PATH"}:
            env.pop(name, None)
    return Command(
        program=request.path,
        argv=(verdict.name or os.path.basename(request.path), *request.argv[1:]),
        cwd=request.cwd,
        env=env | {"PWD": request.cwd},
    )


async def _start(broker: Broker, line: Line, ruling: Ruling, origin: Origin, context: Frame) -> Job:
    request = ruling.request
    with ExitStack() as stack:
        stack.callback(close_all, context.fds)
        *fds, callers_directory = context.fds
        directory = _pin(request.cwd, callers_directory)
        stack.callback(os.close, directory)

        caller = environment.parse(context.strings)
        command = _command(broker, ruling, origin, caller)
        try:
            command = await broker.setup.executor.prepare_escalated(request, command)
        except Exception as error:
            raise BrokerError(f"the host refused it: {type(error).__name__}: {error}") from error
        if lost := environment.lost(caller, origin.env, command.env):
            line.send(Kind.NOTICE, strings=[environment.describe_lost(command.argv[0], lost)])

        attributes = context.numbers[: protocol.ATTRIBUTE_COUNT]
        targets = context.numbers[protocol.ATTRIBUTE_COUNT :]
        spawn = Spawn(
            command,
            dict(zip(targets, fds, strict=True)),
            attributes,
            directory if command.cwd == request.cwd else None,
        )
        return await broker.start_on_host(spawn)


def _report(broker: Broker, line: Line, ruling: Ruling, ending: Ending) -> None:
    broker.recorder.exit(ruling, ending)
    if ending.failure:
        line.send(Kind.NOTICE, strings=[ending.failure])
    line.send(Kind.EXITED, (ending.code, ending.signal))
    line.hang_up()


async def _relay_signals(line: Line, job: Job) -> None:
    """Until the wrapper is gone. It cannot catch SIGSTOP, so that has to be looked for."""
    pid = linux.peer_pid(line.socket)
    stopped = False
    while True:
        with anyio.move_on_after(_STOP_POLL if pid else None) as quiet:
            number, to_group = (await line.receive(Kind.SIGNAL)).numbers
        if quiet.cancelled_caught:
            was_stopped, stopped = stopped, pid is not None and linux.is_stopped(pid)
            if stopped and not was_stopped:
                job.signal(signal.SIGSTOP, True)
        elif 1 <= number <= protocol.LAST_SIGNAL:
            stopped = False
            job.signal(number, bool(to_group))
        else:
            raise ProtocolError(f"no such signal as {number}")


async def escalate(broker: Broker, line: Line, ruling: Ruling, origin: Origin) -> None:
    job = None
    ending = KILLED
    try:
        line.send(Kind.ESCALATE)
        job = await _start(broker, line, ruling, origin, await line.receive(Kind.CONTEXT))
        job.on_stop = lambda number, continues: line.send(Kind.STOPPED, (number, continues))
        job.on_end = partial(_report, broker, line, ruling)
        await _relay_signals(line, job)
    except (BrokerError, OSError, ValueError) as error:
        program = printable(ruling.request.path)
        ending = Ending(126, failure=f"cannot escalate {program}: {printable(str(error))}")
    finally:
        if job is None:
            _report(broker, line, ruling, ending)
        elif job.ending is None:
            job.kill()
