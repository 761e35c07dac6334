"""The server: a policy, a workspace and settings, from which sessions are started."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import anyio.from_thread
import msgspec

from .base.hostcall import Carry, HostCall
from .base.text import say
from .blocking import BlockingSession, CodeOptions, ExecOptions
from .decision import describe, judge
from .errors import BrokerError, SettingsError
from .executor import CommandExecutor
from .keeper.probe import choose_gate
from .model import ExecRequest, ExecResult, Surface, Verdict
from .policy import Policy
from .question import Approver
from .sandbox import Scratch, Writable, find_workspace, granted_writable
from .session import EscalationSession
from .settings import GATES, SANDBOXES, Settings
from .setup import Setup, program_approver


def _with_approval_timeout(settings: Settings, seconds: float) -> Settings:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise BrokerError(f"an approval timeout must be more than 0 seconds, not {seconds!r}")
    approvals = msgspec.structs.replace(settings.approvals, timeout=seconds)
    return msgspec.structs.replace(settings, approvals=approvals)


def _socket_paths(given: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    paths = [given] if isinstance(given, str | os.PathLike) else list(given)
    for path in paths:
        if not os.path.exists(path):
            raise BrokerError(f"sockets names {os.fspath(path)!r}, which does not exist")
    return tuple(os.path.realpath(path) for path in paths)


def require_image(settings: Settings, surface: str) -> None:
    if not settings.image:
        raise SettingsError(
            'the container sandbox needs an image: put one, such as image = "python:3.12", '
            f"at the top of config.toml or under [surface.{surface}]"
        )


class EscalateServer:
    """Holds no process or descriptor of its own, and may be shared between threads and loops.

    `policy` is a `Policy`, or any callable from `ExecRequest` to `Verdict`, sync or async.
    `approver` answers a `Question`, sync or async; without one, what asks is denied.
    `heartbeat` is called each second while a command waits for an answer.
    `carry` is called in the thread that starts a command. It returns a function that makes a
    context manager, which is entered around the policy, the approver and the heartbeat.
    `audit` is a file or a folder; by default logs go to the user's state folder.
    `sockets` names host sockets, or folders of them, that the sandbox may read and connect to.
    `gate`, `sandbox` and `approval_timeout` override `settings`; the user's own are not read
    unless they are passed.
    `on_notice` gets each warning as a line of text; by default they go to stderr.
    """

    def __init__(
        self,
        policy: judge.AnyPolicy | None = None,
        *,
        approver: Approver | None = None,
        approval_timeout: float | None = None,
        heartbeat: Callable[[], object] | None = None,
        carry: Carry | None = None,
        workspace: str | os.PathLike[str] | None = None,
        audit: str | os.PathLike[str] | None = None,
        sockets: Iterable[str | os.PathLike[str]] = (),
        settings: Settings | None = None,
        surface: Surface = "cli",
        gate: str | None = None,
        sandbox: str | None = None,
        executor: CommandExecutor | None = None,
        on_notice: Callable[[str], None] = say,
    ) -> None:
        if not isinstance(settings, Settings | None):
            raise BrokerError("settings must be a Settings: load a file with Settings.load")
        settings = (settings or Settings()).for_surface(surface)
        gate, sandbox = gate or settings.gate, sandbox or settings.sandbox
        for what, name, names in (("gate", gate, GATES), ("sandbox", sandbox, SANDBOXES)):
            if name not in names:
                raise BrokerError(f"unknown {what} {name!r}: choose from {', '.join(names)}")
        if sandbox == "container":
            require_image(settings, surface)
        if policy is not None and not callable(policy):
            raise BrokerError("a policy must be callable: load a rules file with Policy.load")
        for what, hook in (("approver", approver), ("heartbeat", heartbeat), ("carry", carry)):
            if hook is not None and not callable(hook):
                raise BrokerError(f"{what} must be callable, not {type(hook).__name__}")
        if approval_timeout is not None:
            settings = _with_approval_timeout(settings, approval_timeout)
        found = find_workspace(workspace)
        if approver is None and settings.approvals.approve_with:
            approver = program_approver(settings.approvals.approve_with, policy, found)
        self._setup = Setup(
            policy=Policy() if policy is None else policy,
            workspace=found,
            audit=None if audit is None else os.path.join(os.getcwd(), audit),
            gate=choose_gate(gate, surface, on_notice),
            sandbox=sandbox,
            executor=executor or CommandExecutor(),
            notify=on_notice,
            surface=surface,
            settings=settings,
            approver=approver,
            heartbeat=heartbeat,
            carry=carry,
            sockets=_socket_paths(sockets),
        )
        if surface == "gateway" and sandbox == "none":
            on_notice(
                "this gateway has no isolation: whoever can message it can reach your files and "
                'network. Set sandbox = "container" or "bwrap" under [surface.gateway].'
            )
        if settings.approvals.mode == "off":
            on_notice('approvals.mode is "off": what a rule would ask about runs unasked')
        elif surface == "gateway" and approver is None and getattr(policy, "asks", False):
            on_notice("some rules ask, but this gateway has no approver: they will deny")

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
        reach = Writable.unknown() if writable is None else Writable.of(writable)
        return EscalationSession(self._setup, reach)

    def start_blocking_session(self) -> BlockingSession:
        """A session for a host with no event loop, for `with`. Threads may share it."""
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
        """`exec` for a host with no event loop."""
        with anyio.from_thread.start_blocking_portal() as portal:
            return HostCall(self._setup.carry).block_on(
                portal, partial(self.exec, command, **options)
            )

    async def exec_code(self, source: str, **options: Unpack[CodeOptions]) -> ExecResult:
        """`EscalationSession.exec_code`, in a session of its own that ends with the script."""
        async with self.start_session() as session:
            return await session.exec_code(source, **options)

    def exec_code_blocking(self, source: str, **options: Unpack[CodeOptions]) -> ExecResult:
        """`exec_code` for a host with no event loop."""
        with self.start_blocking_session() as session:
            return session.exec_code(source, **options)

    def check(
        self, argv: Sequence[str], *, cwd: str | os.PathLike[str] | None = None
    ) -> tuple[ExecRequest, Verdict]:
        """The request that `argv` would make, and its verdict. Nothing is run or logged."""
        if isinstance(argv, str) or not argv or any("\0" in word for word in argv):
            raise BrokerError("check takes a program and its arguments, as a list")
        setup = self._setup
        scratch = Scratch()
        try:
            reach = setup.reach(setup.profile(scratch.tmpdir))
        finally:
            scratch.remove()
        granted = granted_writable(setup.grants, setup.workspace)

        def can_write(path: str) -> bool:
            return reach.can_write(path) or granted.can_write(path)

        directory = os.path.realpath(os.path.join(setup.workspace.root, cwd or ""))
        request = describe.from_command_line(argv, directory, setup.gate, can_write)
        if verdict := judge.decide_at_once(setup.policy, request):
            return request, verdict
        with anyio.from_thread.start_blocking_portal() as portal:
            return request, portal.call(judge.decide, setup.policy, request, HostCall(setup.carry))
