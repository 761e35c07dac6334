"""The server: a policy, a workspace and settings, from which sessions are started."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import anyio.from_thread

from .base.hostcall import Carry, HostCall
from .base.text import say
from .blocking import BlockingSession, CodeOptions, ExecOptions
from .decision.preview import preview
from .executor import CommandExecutor
from .model import ExecRequest, ExecResult, Surface, Verdict
from .policy.source import AnyPolicy, ConnectPolicy
from .question import Approver
from .sandbox import Writable
from .session import EscalationSession
from .settings import Settings
from .setup import make_setup


class EscalateServer:
    """Holds no process or descriptor of its own, and may be shared between threads and loops.

    `policy` is a `Policy`, or any callable from `ExecRequest` to `Verdict`, sync or async.
    `approver` answers a `Question`, sync or async; without one, what asks is denied.
    `heartbeat` is called each second while a command waits for an answer.
    `carry` is called in the thread that starts a command. It returns a function that makes a
    context manager, which is entered around the policy, the approver and the heartbeat.
    `audit` is a file or a folder; by default logs go to the user's state folder.
    `sockets` names sockets outside, or folders of them, that the sandbox may read and connect to.
    `write` names further folders or files that the sandbox may write.
    `allow_hosts` names hosts that commands may reach, each as `HOST[:PORT]`.
    `connect_policy` decides each `Connection` that no rule is about, sync or async. It returns
    `Verdict.run()` to allow it. `expose` names ports of the sandbox to open at 127.0.0.1 outside.
    `gate`, `sandbox` and `approval_timeout` override `settings`; the user's own are not read
    unless they are passed.
    With `watch_rules`, a session reloads the rules when their files change.
    `on_notice` gets each warning as a line of text; by default they go to stderr.
    """

    def __init__(
        self,
        policy: AnyPolicy | None = None,
        *,
        approver: Approver | None = None,
        approval_timeout: float | None = None,
        heartbeat: Callable[[], object] | None = None,
        carry: Carry | None = None,
        workspace: str | os.PathLike[str] | None = None,
        audit: str | os.PathLike[str] | None = None,
        sockets: Iterable[str | os.PathLike[str]] = (),
        write: Iterable[str | os.PathLike[str]] = (),
        connect_policy: ConnectPolicy | None = None,
        allow_hosts: Iterable[str] = (),
        expose: Iterable[int] = (),
        settings: Settings | None = None,
        surface: Surface = "cli",
        gate: str | None = None,
        sandbox: str | None = None,
        executor: CommandExecutor | None = None,
        watch_rules: bool = False,
        on_notice: Callable[[str], None] = say,
    ) -> None:
        self._setup = make_setup(
            policy,
            approver=approver,
            approval_timeout=approval_timeout,
            heartbeat=heartbeat,
            carry=carry,
            workspace=workspace,
            audit=audit,
            sockets=sockets,
            write=write,
            connect_policy=connect_policy,
            allow_hosts=allow_hosts,
            expose=expose,
            settings=settings,
            surface=surface,
            gate=gate,
            sandbox=sandbox,
            executor=executor,
            watch_rules=watch_rules,
            on_notice=on_notice,
        )

    @property
    def workspace(self) -> Path:
        return Path(self._setup.workspace.root)

    def start_session(
        self, *, writable: Iterable[str | os.PathLike[str]] | None = None
    ) -> EscalationSession:
        """A session, for `async with`.

        A caller that spawns the shell for itself names in `writable` all that its sandbox can
        write. If it does not, only programs that root alone can change will escalate.
        """
        if isinstance(writable, str | os.PathLike):
            writable = [writable]
        return EscalationSession(self._setup, None if writable is None else Writable.of(writable))

    def start_blocking_session(self) -> BlockingSession:
        """A session for an application with no event loop, for `with`. Threads may share it."""
        return BlockingSession(self.start_session(), self._setup.carry)

    async def exec(
        self, command: str | Sequence[str], **options: Unpack[ExecOptions]
    ) -> ExecResult:
        """`EscalationSession.exec`, in a session of its own that ends with the command."""
        async with self.start_session() as session:
            return await session.exec(command, **options)

    def exec_blocking(
        self, command: str | Sequence[str], **options: Unpack[ExecOptions]
    ) -> ExecResult:
        """`exec` for an application with no event loop."""
        with anyio.from_thread.start_blocking_portal() as portal:
            return HostCall(self._setup.carry).block_on(
                portal, partial(self.exec, command, **options)
            )

    async def exec_code(self, source: str, **options: Unpack[CodeOptions]) -> ExecResult:
        """`EscalationSession.exec_code`, in a session of its own that ends with the script."""
        async with self.start_session() as session:
            return await session.exec_code(source, **options)

    def exec_code_blocking(self, source: str, **options: Unpack[CodeOptions]) -> ExecResult:
        """`exec_code` for an application with no event loop."""
        with self.start_blocking_session() as session:
            return session.exec_code(source, **options)

    def check(
        self, argv: Sequence[str], *, cwd: str | os.PathLike[str] | None = None
    ) -> tuple[ExecRequest, Verdict]:
        """The request that `argv` would make, and its verdict. Nothing is run or logged."""
        request, planned = preview(self._setup, argv, cwd)
        return request, planned.route.verdict
