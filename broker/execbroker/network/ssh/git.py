"""An ssh that runs one of git's services. It is judged as a request to the real host."""

from __future__ import annotations

import re
from contextlib import ExitStack, nullcontext
from functools import partial

import anyio
from msgspec.structs import replace

from ...base.ending import Ending
from ...base.text import printable
from ...decision.requests import RequestRuling
from ...decision.routing import Ruling
from ...errors import BrokerError
from ...escalation.context import Context, WatchHalts
from ...keeper.job import Job
from ...keeper.places import Place
from ...keeper.spawn import Spawn, own_attributes
from ...keeper.tree import Tree
from ...sandbox import environment
from ...traffic import HostRequest, Remote
from ...wire import protocol
from ...wire.line import Line, close_all
from ...wire.protocol import Frame
from ..caller import Caller, Requests
from ..git_push import error_line
from .client import Ssh, words_of
from .guard import objection_to
from .settings import Settings
from .streams import CallersPipe, is_pipe

_FAILED = 255  # This is the status of an ssh that could not log in.


class Refused(BrokerError):
    """The request is denied, and the user has been told."""


class GitOverSsh(Ssh):
    """As it stands this is a fetch, whose bytes the broker has no need to see."""

    def __init__(
        self, context: Context, wrapper: Line, ruling: Ruling, tree: Tree, requests: Requests
    ) -> None:
        super().__init__(context, wrapper, ruling, tree)
        assert self._call.service is not None
        self._service = self._call.service
        self._requests = requests
        self._open = ExitStack()
        """Closes the broker's ends of pipes when ssh has ended."""
        self._caller = Caller(
            grant=tree.place.grant,
            app_call=tree.app_call,
            notify=partial(tree.refusals.hold, by=ruling.request),
            refused=tree.refusals.denied_connection,
            while_alive=nullcontext,  # The whole escalation is cancelled with its caller.
            pid=ruling.request.pid,
            ruling=ruling,
        )
        self._first: HostRequest
        """The request that let ssh start."""
        self._admitted: tuple[str, int] | None = None

    async def run(self, watch_halts: WatchHalts | None = None) -> None:
        with self._open:
            await super().run(watch_halts)

    async def _prepare(self) -> None:
        # Another rule may have escalated what a rule with `ssh_use` would not.
        if objection := self._call.objection:
            raise BrokerError(objection)
        if self._call.is_gits_own and not self._is_a_remote():
            # The sandbox chose this name, so no command or DNS server gets it before a verdict.
            await self._admit(await self._look_up(inert=True))
        await self._admit(settings := await self._look_up())
        policy, is_a_remote = self._context.setup.policy, self._is_a_remote()
        if problem := await objection_to(settings, policy, self._caller.grant, is_a_remote):
            raise Refused(
                self._requests.refuse_request(self._first, self._caller, None, problem).notice
            )
        await self._adapt(settings)

    async def _admit(self, settings: Settings) -> None:
        """Raise `Refused` unless the request to the server that they name is allowed."""
        if settings.server != self._admitted:
            self._first = self._request_to(*settings.server)
            self._follow_alias(*settings.server)
            if not (ruling := await self._judged(self._first)).allowed:
                raise Refused(ruling.notice)
            self._admitted = settings.server

    def _request_to(self, host: str, port: int) -> HostRequest:
        request = HostRequest(
            connection=self._caller.connection(host, port),
            scheme="ssh",
            method=self._service.name,
            path="/" + self._service.repository.removeprefix("/"),
            reads=True,
        )
        return self._step(request)

    def _step(self, request: HostRequest) -> HostRequest:
        """The request as rules are to see it."""
        return request

    def _remotes(self) -> list[Remote]:
        """The workspace's remotes that have the host's name as this call spells it."""
        found, name = self._context.keyring.found, self._call.destination.rpartition("@")[2].lower()
        remotes = found.remotes if found and not self._call.has("hostname") else ()
        return [each for each in remotes if (each.scheme, each.host) == ("ssh", name)]

    def _is_a_remote(self) -> bool:
        """Whether the user wrote this host's name, and no rule denies it."""
        policy = self._context.setup.policy
        return any(
            not policy.denies_address(each.host, self._given_port) for each in self._remotes()
        )

    @property
    def _given_port(self) -> int:
        return next((int(each.value) for each in self._call.options if each.name == "-p"), 22)

    def _follow_alias(self, host: str, port: int) -> None:
        """The workspace's remotes are spelled as its config has them, which may be by an alias."""
        for remote in self._remotes():
            if self._call.is_gits_own and remote.port == self._given_port:
                self._context.keyring.add_remote(replace(remote, host=host, port=port))

    async def _judged(self, request: HostRequest) -> RequestRuling:
        ruling = self._requests.request_at_once(request, self._caller, None)
        return ruling or await self._requests.request(request, self._caller, None)

    async def _place(self) -> Place:
        # git is told of a problem on its own pipe, which only `_spawn` gets.
        return self._context.places.host if self._problem else await super()._place()

    async def _spawn(self, place: Place, line: Line, frame: Frame) -> Job:
        with ExitStack() as stack:
            stack.callback(close_all, frame.fds)
            lent = zip(frame.numbers[protocol.ATTRIBUTE_COUNT :], frame.fds[:-1], strict=True)
            fds = {number: fd for number, fd in lent if number <= 2}
            if self._problem is not None:
                await self._report(str(self._problem), fds)
                raise self._problem
            if self._ruling.request.where != "sandbox" and place.where != "host":
                fds = self._filter.apply(fds, self._terminal, stack)
            version = environment.parse(frame.strings).get("GIT_PROTOCOL", "")
            more = {"GIT_PROTOCOL": version} if re.fullmatch("version=[012]", version) else {}
            command = await self._own_command(self._words(), place, **more)
            spawn = Spawn(command, self._streams(fds, stack), own_attributes())
            job = self._start_job(place, line, spawn)
            job.on_end.append(partial(self._context.recorder.exit, self._ruling))
            return job

    def _words(self) -> list[str]:
        """With a terminal, ssh would take commands of its own from the stream."""
        options = words_of([*self._added, *self._call.options])
        return ["-T", *options, "--", self._call.destination, self._service.command]

    def _streams(self, callers: dict[int, int], until_started: ExitStack) -> dict[int, int]:
        """The descriptors that ssh gets."""
        return callers

    async def _report(self, problem: str, fds: dict[int, int]) -> None:
        if is_pipe(fds.get(1)):
            with anyio.move_on_after(1):  # git's own pipe is empty, but this may be another.
                await CallersPipe(fds[1], self._open).write(error_line(problem))

    def _failure(self, cause: str) -> Ending:
        if isinstance(self._problem, Refused):
            return Ending(_FAILED)
        return Ending(_FAILED, failure=f"{printable(self._service.name)} over SSH failed: {cause}")
