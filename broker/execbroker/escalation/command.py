"""Running the broker's own copy of a request somewhere else, while the wrapper stands in for it."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..base.text import printable
from ..decision.judge import decide
from ..decision.recorder import Ruling
from ..errors import BrokerError
from ..keeper.job import Ending, Job
from ..keeper.places import Place
from ..keeper.spawn import Spawn
from ..keeper.tree import Tree
from ..model import Command, ExecRequest
from ..sandbox import environment
from ..wire import protocol
from ..wire.line import Line, close_all
from ..wire.protocol import Frame, Kind
from .standin import StandIn, WatchHalts

if TYPE_CHECKING:
    from ..runtime.owner import Broker

__all__ = ["Escalation", "WatchHalts"]

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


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


def _forget(job: Job, tree: Tree) -> None:
    for moved in tree.above:
        moved.discard(job)


class Escalation(StandIn):
    def __init__(self, broker: Broker, wrapper: Line, ruling: Ruling, tree: Tree) -> None:
        super().__init__(broker, wrapper)
        self._ruling = ruling
        self._tree = tree

    async def run(self, watch_halts: WatchHalts | None = None) -> None:
        self._wrapper.send(Kind.ESCALATE)
        await super().run(watch_halts)

    def _failure(self, cause: str) -> Ending:
        program = printable(self._ruling.request.path)
        return Ending(126, failure=f"cannot escalate {program}: {cause}")

    def _never_started(self, ending: Ending) -> None:
        self._broker.recorder.exit(self._ruling, ending)

    def _place(self) -> Place:
        places, route = self._broker.places, self._ruling.route
        if route.where == "host":
            return places.host
        if route.where == "sandbox" and route.verdict.watch:
            return places.sandbox
        return places.fresh(route.verdict.grant if route.where == "grant" else None)

    async def _spawn(self, place: Place, line: Line, context: Frame) -> Job:
        ruling, request = self._ruling, self._ruling.request
        with ExitStack() as stack:
            stack.callback(close_all, context.fds)
            *fds, callers_directory = context.fds
            directory = _pin(request.cwd, callers_directory)
            stack.callback(os.close, directory)
            command = await self._command(environment.parse(context.strings))
            given = dict(zip(context.numbers[protocol.ATTRIBUTE_COUNT :], fds, strict=True))
            if request.where != "sandbox" and place.where != "host":  # it has less than its caller
                given = self._screen.apply(given, self._terminal, stack)
            attributes = context.numbers[: protocol.ATTRIBUTE_COUNT]
            if command.cwd != request.cwd:
                spawn = Spawn(command, given, attributes)
            elif place.where == "host":
                spawn = Spawn(command, given, attributes, directory=directory)
            else:
                status = os.fstat(directory)
                spawn = Spawn(command, given, attributes, identity=(status.st_dev, status.st_ino))
            tree = Tree(
                place=place,
                can_write=self._tree.can_write,
                env=command.env,
                notify=self._tree.notify,
                host_call=self._tree.host_call,
                allowlist=self._tree.allowlist,
                root=ruling,
                above=(*self._tree.above, self._tree.moved),
            )
            job = self._broker.start_job(line, spawn, tree, ruling.route.verdict.watch)
            job.on_end.append(partial(self._broker.recorder.exit, ruling))
            job.moved = tree.moved
            for moved in tree.above:
                moved.add(job)
            job.on_gone = partial(_forget, job, tree)
            return job

    async def _request(self) -> ExecRequest:
        """The one to run. A verdict on an image's file takes none of the host's out unjudged."""
        request, route, image = self._ruling.request, self._ruling.route, self._broker.places.image
        if image is None or route.where != "host" or not image.holds(request):
            return request
        name = os.path.basename(request.path)
        if (twin := next(image.on_host(request), None)) is None:
            raise BrokerError(f"the host has no program named {name}")
        verdict = await decide(self._broker.setup.policy, twin, self._tree.host_call)
        if verdict != replace(route.verdict, decided_by=verdict.decided_by) or twin.writable:
            raise BrokerError(f"the policy does not say the same of the host's {twin.path}")
        return twin

    async def _command(self, caller: dict[str, str]) -> Command:
        request, verdict, tree = await self._request(), self._ruling.route.verdict, self._tree
        variables = self._broker.variables
        variables = variables.allowlisted if tree.allowlist else variables
        command = Command(program=request.path, argv=request.argv, cwd=request.cwd, env=caller)
        if self._ruling.route.where == "sandbox" != request.where:
            assert tree.root is not None
            held = tree.root.route.verdict.grant
            env = variables.returned(caller, tree.env, held)
            return replace(command, env=env | {"PWD": request.cwd})
        if verdict.action != "escalate":
            return command
        command = replace(
            command,
            argv=(verdict.name or os.path.basename(request.path), *request.argv[1:]),
            env=variables.escalated(caller, verdict, tree) | {"PWD": request.cwd},
        )
        try:
            command = await self._broker.setup.executor.prepare_escalated(request, command)
        except Exception as error:
            raise BrokerError(f"the host refused it: {type(error).__name__}: {error}") from error
        if lost := environment.lost(caller, tree.env, command.env):
            notice = environment.describe_lost(command.argv[0], lost)
            self._wrapper.send(Kind.NOTICE, strings=[notice])
        return command
