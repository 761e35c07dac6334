"""An escalated ssh that follows the user's own settings, also in a sandbox of its own."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from io import FileIO
from typing import NoReturn

import anyio

from ...base.ssh_command import Option, SshCommand
from ...base.tasks import race
from ...base.threads import off_loop
from ...decision.routing import Ruling
from ...errors import BrokerError
from ...escalation.command import Escalation
from ...escalation.context import Context, WatchHalts
from ...keeper.places import Place
from ...keeper.spawn import Spawn, own_attributes
from ...keeper.tree import Tree
from ...model import Command
from ...wire.line import Line
from .settings import Settings
from .streams import Output

_PATIENCE = 60  # seconds, for the commands of `Match exec`
# With no proxy, ssh would still look a name up for CanonicalizePermittedCNAMEs.
_NO_LOOKUP = (Option("canonicalizehostname", "no"), Option("proxycommand", "false"))


class UnusableSettings(BrokerError):
    """`ssh -G` has failed."""


def words_of(options: Sequence[Option]) -> list[str]:
    return [word for option in options for word in option.words]


class Ssh(Escalation):
    def __init__(self, context: Context, wrapper: Line, ruling: Ruling, tree: Tree) -> None:
        super().__init__(context, wrapper, ruling, tree)
        self._call = SshCommand.read(ruling.request.argv[1:])
        self._added: list[Option] = []
        """The options that fit it to its sandbox."""
        self._problem: Exception | None = None
        """Why it is not to start."""

    async def run(self, watch_halts: WatchHalts | None = None) -> None:
        """Until the wrapper is told to stand in, a signal ends it, and so ends a question too."""
        try:
            await race(self._prepare, self._caller_gone)
        except (BrokerError, OSError, ValueError) as error:
            self._problem = error
        except BaseException:
            self._never_started(self._failure("it was ended before it started"))
            raise
        await super().run(watch_halts)

    async def _caller_gone(self) -> NoReturn:
        await self._wrapper.receive()
        raise AssertionError("no kind of frame was acceptable")

    async def _prepare(self) -> None:
        call = self._call
        if self._ruling.route.where == "grant" and call.destination and not call.has("-G"):
            with suppress(UnusableSettings):  # ssh will say so itself.
                await self._adapt(await self._look_up())

    async def _place(self) -> Place:
        if self._problem is not None:
            raise self._problem
        return await super()._place()

    async def _adapt(self, settings: Settings) -> None:
        if self._ruling.route.where == "grant" and (grant := self._verdict.grant) is not None:
            more, self._added = await off_loop(settings.needs, self._call, self._tree.can_write)
            if grant | more != grant:
                self._context.recorder.widened(self._ruling, more)
                self._verdict = replace(self._verdict, grant=grant | more)

    async def _command(self, caller: dict[str, str], place: Place) -> Command:
        command = await super()._command(caller, place)
        return replace(command, argv=(command.argv[0], *words_of(self._added), *command.argv[1:]))

    async def _own_command(self, words: Sequence[str], place: Place, **more: str) -> Command:
        """ssh with these arguments, and with no variable or folder of the caller's."""
        request, variables = await self._request(), self._context.variables
        variables = variables.allowlisted if self._tree.allowlist else variables
        env = variables.escalated({}, self._verdict, self._tree, place) | more | {"PWD": "/"}
        if place.where == "host":  # The session's own is a folder that the sandbox can fill.
            own = variables.own.get("TMPDIR", "")
            env["TMPDIR"] = own if own and not self._tree.can_write(own) else "/tmp"
        # For ProxyJump, ssh starts whatever its argv[0] names.
        command = Command(program=request.path, argv=(request.path, *words), cwd="/", env=env)
        return await self._prepared(request, command)

    async def _look_up(self, *, inert: bool = False) -> Settings:
        """Ask ssh itself what the user's settings say about the destination.

        If `inert`, it looks up no name, and each `Match exec` fails without running its command.
        """
        call, more = self._call, {}
        words = [*words_of(call.login_options), "--", call.destination]
        words += [call.service.command] if call.service else []  # `Match command` goes by it.
        if inert:
            words = [*words_of(_NO_LOOKUP), *words]
            path = self._context.variables.safe_path(self._tree.can_write)
            more["SHELL"] = shutil.which("false", path=path) or "/bin/false"
        with ExitStack() as stack:
            nothing = stack.enter_context(FileIO(os.devnull))
            printed, said = Output(stack), Output(stack)
            fds = {0: nothing.fileno(), 1: printed.fileno(), 2: said.fileno()}
            async with AsyncExitStack() as undo:
                place = await self._place()
                undo.push_async_callback(self._context.places.release, place)
                line = undo.enter_context(await place.keeper.open_job())
                command = await self._own_command(["-G", "-T", *words], place, **more)
                job = self._start_job(place, line, Spawn(command, fds, own_attributes()))
                undo.pop_all()
            stack.callback(job.kill)
            with anyio.move_on_after(_PATIENCE):
                if not (await race(job.wait, printed.collect, said.collect)).status:
                    return Settings.read(printed.taken())
            cause = " ".join(said.taken().decode(errors="replace").split())[-500:] or job.failure
            raise UnusableSettings(f"ssh cannot read your settings: {cause or 'it did not finish'}")
