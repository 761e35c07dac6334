"""A push over SSH. The server gets none of git's bytes until the refs in them are allowed."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from io import FileIO

import anyio
from msgspec.structs import replace

from ...base import pipes
from ...base.ending import Ending
from ...base.tasks import race
from ...errors import BrokerError
from ...escalation.context import WatchHalts
from ...keeper.job import Job
from ...traffic import Push, repository_name
from ..git_push import BadPush, Commands
from .git import GitOverSsh
from .streams import CallersPipe, is_pipe, splice

_NOTHING_TO_DO = b"0000"


class PushOverSsh(GitOverSsh):
    """The server's output goes straight to git. The broker writes there only to refuse, and by then
    the server has listed its refs and is silent."""

    _from_git: CallersPipe
    _to_git: CallersPipe
    _to_ssh: FileIO
    _is_refused = False

    def _streams(self, callers: dict[int, int], until_started: ExitStack) -> dict[int, int]:
        if not (is_pipe(callers.get(0)) and is_pipe(callers.get(1))):
            raise BrokerError("its input and output must be pipes, as they are when git starts it")
        self._from_git = CallersPipe(callers[0], self._open)
        self._to_git = CallersPipe(callers[1], self._open)
        reading, writing = pipes.pipe()
        self._to_ssh = self._open.enter_context(writing)
        os.set_blocking(writing.fileno(), False)
        return callers | {0: until_started.enter_context(reading).fileno()}

    async def _stand_in(self, job: Job, watch_halts: WatchHalts | None) -> Ending:
        """If ssh ends first, as when the server tires of waiting, the question is withdrawn."""
        stand_in = super()._stand_in

        async def carry() -> Ending:
            with self._to_ssh, self._from_git.end, suppress(BrokenPipeError):
                await self._carry()
            await anyio.sleep_forever()
            raise AssertionError("only the end of ssh ends the push")

        return await race(lambda: stand_in(job, watch_halts), carry)

    async def _carry(self) -> None:
        commands, held = Commands(), bytearray()
        try:
            while data := await self._from_git.read():
                held += data
                if commands.feed(data):
                    break
            else:
                return  # git has given up, and the server gets nothing.
        except BadPush as error:
            request = replace(self._first, reads=False)
            self._requests.refuse_request(request, self._caller, None, str(error))
            return await self._refuse(commands.refusal(str(error)))
        if not commands.refs:
            return await pipes.write_all(self._to_ssh, _NOTHING_TO_DO)
        name = repository_name(self._first.connection.host, self._first.path)
        push = Push(name, commands.refs, commands.options)
        ruling = await self._judged(replace(self._first, reads=False, push=push))
        if not ruling.allowed:
            reason = ruling.verdict.reason or "the policy does not allow it"
            return await self._refuse(commands.refusal(reason))
        self._to_git.end.close()
        await pipes.write_all(self._to_ssh, bytes(held))
        while await splice(self._from_git.end, self._to_ssh):
            pass

    async def _refuse(self, report: bytes) -> None:
        """git sends its whole pack before it looks at the report."""
        self._is_refused = True

        async def answer() -> None:
            with self._to_git.end:
                await self._to_git.write(report)

        async with anyio.create_task_group() as group:
            group.start_soon(answer)
            while await self._from_git.read():
                pass
        await pipes.write_all(self._to_ssh, _NOTHING_TO_DO)

    def _tell(self, ending: Ending) -> None:
        """A client that asked for no report has only the status to go by."""
        super()._tell(Ending(1) if self._is_refused and not ending.status else ending)
