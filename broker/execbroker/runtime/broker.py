"""The inside of a session: what it owns, and the path of one request."""

from __future__ import annotations

import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any, NoReturn

import anyio
from anyio.abc import TaskGroup

from ..audit import AuditLog
from ..audit.masking import mask_text
from ..bash import find_bash
from ..errors import BrokerError
from ..model import Verdict
from ..protocol import Kind, ProtocolError
from ..sandbox import Backend, Launch, Profile, Reach, Scratch, choose_backend
from ..text import printable
from . import environment, requests
from .escalation import escalate
from .job import Job
from .judge import Recorder, Ruling, decide, decide_at_once
from .keeper import Keeper
from .line import Line, LineClosed
from .origin import Origin
from .requests import CanWrite
from .setup import Setup
from .shell_gate import ShellGate
from .spawn import Spawn
from .tasks import race

_LONGEST_REASON = 2000


class Broker:
    """Made whole or not at all. `run` must follow, and releases everything."""

    def __init__(self, setup: Setup, caller_reach: Reach) -> None:
        self.setup = setup
        self.env = {k: v for k, v in os.environ.items() if k not in environment.OVERLAY}
        with ExitStack() as stack:
            self.scratch = Scratch()
            stack.callback(self.scratch.remove)
            self.gate = ShellGate()
            stack.callback(self.gate.close)
            self.log = AuditLog.create(setup.audit, workspace=setup.workspace.root)
            stack.callback(self.log.seal)
            self._owned = stack.pop_all()
        self.recorder = Recorder(self.log)
        self._caller_reach = caller_reach
        self._host_envs: dict[CanWrite, dict[str, str]] = {}
        self._workers: TaskGroup | None = None
        self._backend: Backend | None = None
        self._sandbox = Keeper(self.start, self._enclose, self._explain)
        self._host = Keeper(self.start)
        self.started = anyio.Event()
        self.ended = anyio.Event()
        self.failure: BrokerError | None = None

    # One request.

    async def serve_wrapper(self, origin: Origin, line: Line) -> None:
        """Read, judge, record, act."""
        with line:
            frame = await line.receive(Kind.EXEC)
            parent = origin.root
            request = requests.from_frame(
                frame, "shell", origin.where, parent.request if parent else None, origin.can_write
            )
            first, origin.first = origin.first, None
            verdict: Verdict = (
                first
                or decide_at_once(self.setup.policy, request)
                or await race(partial(decide, self.setup.policy, request), partial(_silence, line))
            )
            ruling = self.recorder.ruling(request, verdict, parent)
            if origin.rooted and parent is None:
                origin.root = ruling
            await self._act(line, ruling, origin)

    async def _act(self, line: Line, ruling: Ruling, origin: Origin) -> None:
        if ruling.verdict.action == "run":
            line.send(Kind.RUN)
        elif ruling.verdict.action == "escalate":
            await escalate(self, line, ruling, origin)
        else:
            name = os.path.basename(ruling.request.path)
            reason = ruling.verdict.reason or f"the policy does not allow {name}"
            line.send(Kind.DENY, strings=[printable(reason[:_LONGEST_REASON])])

    # The places where commands run.

    @cached_property
    def profile(self) -> Profile:
        return self.setup.profile(self.scratch.tmpdir, self.log.path, self.shell)

    @cached_property
    def shell(self) -> str:
        return find_bash()

    @cached_property
    def reach(self) -> Reach:
        return self.setup.reach(self.profile)

    def _caller_can_write(self, path: str) -> bool:
        own_sandbox = "reach" in vars(self)
        return self._caller_reach.can_write(path) or (own_sandbox and self.reach.can_write(path))

    def _enclose(self, argv: list[str]) -> AbstractContextManager[Launch]:
        hosts = self.setup.executor.sandbox_argv(argv, self.profile.writable)
        if hosts is not None:
            self.reach = Reach.of(self.profile.writable)
            self.recorder.note("sandbox", sandbox="executor", gate=self.setup.gate)
            return nullcontext(Launch(list(hosts)))
        self._backend = choose_backend(self.setup.sandbox, self.setup.workspace)
        self.recorder.note("sandbox", sandbox=self._backend.name, gate=self.setup.gate)
        return self._backend.launch(self.profile, argv)

    def _explain(self, said: str) -> str:
        if self._backend is not None:
            return self._backend.explain(said)
        return f"the host's sandbox did not start: {printable(said) or 'it gave no reason'}"

    def host_env(self, can_write: CanWrite) -> dict[str, str]:
        """What an escalated command's environment starts from."""
        if can_write not in self._host_envs:
            path = environment.safe_path(self.env.get("PATH", ""), can_write)
            self._host_envs[can_write] = self.env | {"PATH": path, "TMPDIR": self.scratch.tmpdir}
        return self._host_envs[can_write]

    def sandbox_origin(self, env: Mapping[str, str], first: Verdict | None) -> Origin:
        return Origin("sandbox", self._sandbox_can_write, env, first)

    def _sandbox_can_write(self, path: str) -> bool:
        return self.reach.can_write(path)

    async def start_in_sandbox(self, spawn: Spawn) -> Job:
        self.reach  # noqa: B018 - it must see the files before the sandbox can change them
        return await self._start_job(self._sandbox, spawn)

    async def start_on_host(self, spawn: Spawn) -> Job:
        return await self._start_job(self._host, spawn)

    async def _start_job(self, keeper: Keeper, spawn: Spawn) -> Job:
        self.require_open()
        job = Job(await keeper.spawn(spawn), spawn.command)
        try:
            self.start(self._attend, job)
        except BrokerError:
            job.line.close()
            raise
        return job

    async def _attend(self, job: Job) -> None:
        try:
            await job.attend()
        finally:
            if job.survivors:
                self.recorder.note("survivors", count=job.survivors)

    # Ownership.

    def require_open(self) -> TaskGroup:
        if self._workers is None:
            raise BrokerError("the session is closed")
        return self._workers

    def start(self, work: Callable[..., Awaitable[object]], /, *args: Any) -> None:
        self.require_open().start_soon(self._contain, work, args)

    async def _contain(self, work: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        """A worker that fails ends its own request, which then counts as denied, and no other."""
        try:
            await work(*args)
        except LineClosed:
            pass
        except Exception as error:
            cause = (
                "a peer sent" if isinstance(error, ProtocolError) else type(error).__name__ + ":"
            )
            self.recorder.note("fault", reason=mask_text(f"{cause} {error}"))

    async def run(self, leash: socket.socket) -> None:
        """Serve until the other end of `leash` closes."""
        origin = Origin("sandbox", self._caller_can_write, self.env, rooted=False)
        try:
            with self._owned, leash:
                try:
                    async with anyio.create_task_group() as self._workers:
                        self.start(self.gate.serve, self.start, partial(self.serve_wrapper, origin))
                        self.started.set()
                        await anyio.wait_readable(leash)
                        self._workers.cancel_scope.cancel()
                finally:
                    self._workers = None
                    try:
                        await self._host.aclose()
                    finally:
                        await self._sandbox.aclose()
        except BrokerError as error:
            self.failure = error
        except Exception as error:  # let out of a system task, it would bring trio down
            self.failure = BrokerError(f"the session failed: {type(error).__name__}: {error}")
            self.failure.__cause__ = error
        finally:
            self.started.set()
            self.ended.set()


async def _silence(line: Line) -> NoReturn:
    """A wrapper that waits for its verdict has nothing to say, so this ends only by raising."""
    await line.receive()
    raise AssertionError("no kind of frame was acceptable")
