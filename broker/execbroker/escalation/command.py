"""Running the broker's own copy of a request somewhere else, while the wrapper stands in for it."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from ..base.ending import Ending
from ..base.paths import open_folder
from ..base.text import printable
from ..decision.judge import judge
from ..decision.routing import Ruling
from ..errors import BrokerError
from ..keeper.job import Job
from ..keeper.places import Place
from ..keeper.refusals import Refusals
from ..keeper.spawn import Spawn
from ..keeper.tree import Tree
from ..model import Command, ExecRequest
from ..sandbox import environment
from ..wire import protocol
from ..wire.line import Line, close_all
from ..wire.protocol import Frame, Kind
from . import losses, own_pids
from .context import Context, WatchHalts
from .standin import StandIn


def _pin(path: str, callers: int, cwd: str) -> int:
    """Open the directory that was judged, from outside. It must be the one that the caller is in.

    The caller's own descriptor will not do: it would carry the sandbox's mounts along.
    """
    names = [name for name in path.split("/") if name]
    if path.startswith("/") and not {".", ".."} & set(names):
        with suppress(OSError), ExitStack() as unless_same:
            fd = open_folder("/", names)
            unless_same.callback(os.close, fd)
            if os.path.sameopenfile(fd, callers):
                unless_same.pop_all()
                return fd
    raise BrokerError(
        f"the working directory {printable(cwd) or '(deleted)'} does not exist outside the"
        " sandbox: run this from the workspace or $TMPDIR"
    )


class Escalation(StandIn):
    def __init__(self, context: Context, wrapper: Line, ruling: Ruling, tree: Tree) -> None:
        super().__init__(context, wrapper)
        self._ruling = ruling
        self._tree = tree
        self._verdict = ruling.route.verdict
        """What the command is started under."""

    async def run(self, watch_halts: WatchHalts | None = None) -> None:
        self._wrapper.send(Kind.ESCALATE)
        await super().run(watch_halts)

    def _failure(self, cause: str) -> Ending:
        program = printable(self._ruling.request.path)
        return Ending(126, failure=f"cannot escalate {program}: {cause}")

    def _never_started(self, ending: Ending) -> None:
        self._context.recorder.exit(self._ruling, ending)

    async def _place(self) -> Place:
        places, route = self._context.places, self._ruling.route
        if route.where == "host":
            return places.host
        await places.prepare()
        if route.where == "sandbox" and route.verdict.watch:
            return places.sandbox
        return await places.fresh(
            self._verdict.grant if route.where == "grant" else None, route.verdict.watch
        )

    async def _spawn(self, place: Place, line: Line, frame: Frame) -> Job:
        ruling, request = self._ruling, self._ruling.request
        with ExitStack() as stack:
            stack.callback(close_all, frame.fds)
            *fds, callers_directory = frame.fds
            directory = self._open_directory(place, callers_directory)
            stack.callback(os.close, directory)
            await own_pids.check(request, self._tree, place)
            command = await self._command(environment.parse(frame.strings), place)
            if place.where == "sandbox" and place.fresh:
                env = await self._context.places.untraced_environment(dict(command.env))
                command = replace(command, env=env)
            given = dict(zip(frame.numbers[protocol.ATTRIBUTE_COUNT :], fds, strict=True))
            if request.where != "sandbox" and place.where != "host":
                # The command has less access than its caller, so it must not inherit any.
                given = self._filter.apply(given, self._terminal, stack)
            attributes = frame.numbers[: protocol.ATTRIBUTE_COUNT]
            if command.cwd != request.cwd:
                spawn = Spawn(command, given, attributes)
            elif place.where == "host":
                spawn = Spawn(command, given, attributes, directory=directory)
            else:
                status = os.fstat(directory)
                spawn = Spawn(command, given, attributes, identity=(status.st_dev, status.st_ino))
            job = self._start_job(place, line, spawn)
            job.on_end.append(partial(self._context.recorder.exit, ruling))
            return job

    def _start_job(self, place: Place, line: Line, spawn: Spawn) -> Job:
        """Start a command whose children count as the escalated command's."""
        tree = Tree(
            place=place,
            can_write=self._tree.can_write,
            image=self._tree.image,
            env=spawn.command.env,
            notify=self._tree.notify,
            refusals=self._tree.refusals,
            app_call=self._tree.app_call,
            allowlist=self._tree.allowlist,
            root=self._ruling,
            above=(*self._tree.above, self._tree.moved),
        )
        of_agent = self._tree.root is not None and self._tree.root.relaunch is not None
        if of_agent:  # The model reads this command's output, and not the agent's own.
            tree.notify, tree.refusals = self._notify, Refusals(self._notify)
            tree.refusals.last_word = self._tree.refusals.last_word
            tree.refusals.offers = self._tree.refusals.offers
            tree.app_call = tree.app_call.telling(self._notify)
        job = self._context.start_job(line, spawn, tree, self._ruling.route.verdict.watch)
        if of_agent:
            job.on_end.append(tree.explain_failure)
        return job

    def _open_directory(self, place: Place, callers: int) -> int:
        """Another sandbox has the session's /tmp too, but the machine has it at another path."""
        cwd = self._ruling.request.cwd
        if "host" in (place.where, self._tree.place.where) or not self._tree.rooted:
            return _pin(cwd, callers, cwd)
        table = (place.granted or self._context.places.profile).paths
        return _pin(table.lookup(cwd).on_machine, callers, cwd)

    async def _request(self) -> ExecRequest:
        """The request to run. If an image's program was judged, the machine's is judged as well."""
        request, route, image = self._ruling.request, self._ruling.route, self._context.places.image
        if image is None or route.where != "host" or not image.holds(request):
            return request
        name = os.path.basename(request.path)
        if (twin := next(image.on_host(request), None)) is None:
            raise BrokerError(f"there is no program named {name} outside the container")
        verdict = await judge(self._context.setup.policy, twin, self._tree.app_call)
        if verdict != replace(route.verdict, decided_by=verdict.decided_by) or twin.writable:
            raise BrokerError(f"the policy gives another verdict for the machine's {twin.path}")
        return twin

    async def _command(self, caller: dict[str, str], place: Place) -> Command:
        request, verdict, tree = await self._request(), self._verdict, self._tree
        variables = self._context.variables
        variables = variables.allowlisted if tree.allowlist else variables
        command = Command(program=request.path, argv=request.argv, cwd=request.cwd, env=caller)
        if self._ruling.route.where == "sandbox" != request.where:
            assert tree.root is not None
            held = tree.root.route.verdict.grant
            env = variables.returned(caller, tree.env, held)
            return replace(command, env=env | {"PWD": request.cwd})
        if verdict.action != "escalate":
            return command
        # The broker cannot see every caller's variables before the verdict.
        own = losses.find(self._context.variables, request, verdict, tree, caller).own
        if unshown := [name for name in own if name not in self._ruling.accepted_losses]:
            raise BrokerError(losses.explain(request, verdict, unshown))
        env = variables.escalated(caller, verdict, tree, place) | {"PWD": request.cwd}
        env |= await self._context.keyring.real_variables(verdict.grant)
        name = verdict.name or os.path.basename(request.path)
        argv0 = environment.own_name(name, request.path, env.get("PATH", ""))
        command = replace(command, argv=(argv0, *request.argv[1:]), env=env)
        command = await self._prepared(request, command)
        granted = verdict.grant is not None
        expected = environment.expected_losses(request.path, caller, granted)
        changes = environment.lost(caller, tree.env, command.env)
        if lost := [each for each in changes if each not in expected]:
            notice = environment.describe_lost(name, lost, granted)
            if any(environment.may_change_result(name, each) for each in lost):
                self._notify(notice)
            else:
                tree.refusals.hold(notice, request)
        return command

    async def _prepared(self, request: ExecRequest, command: Command) -> Command:
        """The command as the application wants it."""
        try:
            return await self._context.setup.executor.prepare_escalated(request, command)
        except Exception as error:
            raise BrokerError(
                f"the application refused it: {type(error).__name__}: {error}"
            ) from error
