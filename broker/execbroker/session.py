"""A session: one log, one sandbox, and every process and worker that comes of them."""

from __future__ import annotations

import os
import socket
import termios
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, Self

import anyio

from .base import pipes
from .base.hostcall import HostCall
from .base.tasks import start_beside
from .base.text import own_line
from .errors import BrokerError, SandboxError
from .keeper.job import Job
from .keeper.root import PATIENCE
from .model import ExecResult
from .process import SandboxProcess
from .runtime import launch
from .runtime.owner import Broker
from .runtime.shell_gate import overlay
from .sandbox import Writable
from .sandbox.hints import sandbox_hint
from .setup import Setup
from .terminal import Terminal, check_size

if TYPE_CHECKING:
    from .dropin.listener import DropInShell

MAX_OUTPUT = 1024 * 1024


def _let_go(leash: socket.socket, owner: int) -> None:
    with leash, suppress(OSError):
        if os.getpid() == owner:  # a fork of the host must not end its parent's session
            leash.shutdown(socket.SHUT_RDWR)


class EscalationSession:
    """Made by `EscalateServer.start_session`, and used with `async with`.

    Leaving it, cancelling it or dropping it ends all that it started.
    """

    def __init__(self, setup: Setup, caller_writable: Writable) -> None:
        self._setup = setup
        self._caller_writable = caller_writable
        self._opened: Broker | None = None

    async def __aenter__(self) -> Self:
        if self._opened is not None:
            raise BrokerError("a session can be entered only once")
        try:
            leash, far_end = socket.socketpair()
            # No worker refers to this object, so that dropping it lets go of the leash.
            self._release = weakref.finalize(self, _let_go, leash, os.getpid())
            with ExitStack() as undo:
                undo.callback(self._release)
                undo.enter_context(far_end)
                self._opened = Broker(
                    self._setup, self._caller_writable, HostCall(self._setup.carry)
                )
                undo.pop_all()
        except OSError as error:
            raise BrokerError(f"cannot start a session: {error.strerror}") from error
        start_beside(partial(self._opened.run, far_end))
        try:
            with anyio.CancelScope(shield=True):
                await self._opened.started.wait()
        except BaseException:  # asyncio's own cancel gets through the shield; no exit will follow
            self._release()
            with anyio.move_on_after(PATIENCE, shield=True):
                await self._opened.ended.wait()
            raise
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        self._release()
        with anyio.CancelScope(shield=True):
            await self._broker.ended.wait()
        if error_type is None and self._broker.failure is not None:
            raise self._broker.failure

    @property
    def _broker(self) -> Broker:
        if self._opened is None:
            raise BrokerError("the session has not been entered: use `async with`")
        return self._opened

    @property
    def audit_path(self) -> Path:
        """This session's log."""
        return Path(self._broker.log.path)

    @property
    def tmpdir(self) -> Path:
        """The sandbox's TMPDIR: writable, at the same path inside and out, until the end."""
        return Path(self._broker.scratch.tmpdir)

    # For a caller that spawns the patched shell for itself.

    @property
    def env(self) -> dict[str, str]:
        """An overlay for the shell's environment: `EXEC_WRAPPER` and `ESCALATE_SOCKET`."""
        return overlay(self._broker.gate.number)

    @property
    def pass_fds(self) -> tuple[int, ...]:
        """The socket that the shell must inherit. Empty after `close_client_socket`."""
        gate = self._broker.gate
        return (gate.number,) if gate.client.fileno() >= 0 else ()

    def close_client_socket(self) -> None:
        """Close the host's copy of the socket. Call it straight after the spawn."""
        self._broker.gate.client.close()

    # For commands in the session's own sandbox.

    async def spawn(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        fds: Mapping[int, int] | None = None,
        timeout: float | None = None,
    ) -> SandboxProcess:
        """Start a bash script, or a program with its arguments, on the host's descriptors.

        `fds` maps each number that the command is to have to a descriptor of the host; by
        default, 0, 1 and 2 to themselves. `cwd` counts from the workspace. `env` is added to the
        sandbox's environment.
        """
        given = {0: 0, 1: 1, 2: 2} if fds is None else fds
        return await self._spawn(command, cwd, env, given, timeout, self._setup.notify)

    async def _spawn(
        self,
        command: str | Sequence[str],
        cwd: str | os.PathLike[str] | None,
        env: Mapping[str, str] | None,
        fds: Mapping[int, int],
        timeout: float | None,
        notify: Callable[[str], None],
        pty: launch.Pty | None = None,
    ) -> SandboxProcess:
        job = await self._start(command, cwd, env, fds, timeout, notify, pty)
        process = SandboxProcess(job, timeout)
        if timeout is not None:
            self._broker.start(process._enforce_timeout)
        return process

    async def _start(
        self,
        command: str | Sequence[str],
        cwd: str | os.PathLike[str] | None,
        env: Mapping[str, str] | None,
        fds: Mapping[int, int],
        timeout: float | None,
        notify: Callable[[str], None],
        pty: launch.Pty | None,
    ) -> Job:
        if timeout is not None and not timeout > 0:
            raise BrokerError(f"a timeout must be more than 0 seconds, not {timeout}")
        caller = HostCall(self._setup.carry)
        with anyio.move_on_after(None if timeout is None else timeout + PATIENCE) as starting:
            job = await launch.start(
                self._broker, caller, command, cwd, env or {}, fds, notify, pty
            )
        if starting.cancelled_caught:
            raise SandboxError("the sandbox did not start within the command's timeout")
        return job

    async def open_shell(self, *, passthrough: Iterable[str] = ()) -> DropInShell:
        """A program that behaves as bash does, but in this session's sandbox.

        Its commands are judged in the context of this call. `passthrough` adds to the names of
        the variables that they keep.
        """
        from .dropin.listener import DropInShell

        return DropInShell(self._broker, HostCall(self._setup.carry), passthrough)

    async def open_terminal(
        self,
        command: str | Sequence[str] = ("bash",),
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        rows: int = 24,
        columns: int = 80,
        timeout: float | None = None,
    ) -> Terminal:
        """Start a command as `spawn` does, on a new pty that the host reads and writes."""
        check_size(rows, columns)
        # The host's own TERM describes another terminal.
        env = {"TERM": "xterm-256color", **(env or {})}
        masters: list[FileIO] = []
        with ExitStack() as undo:

            def begin(master: FileIO) -> None:
                masters.append(undo.enter_context(master))
                termios.tcsetwinsize(master, (rows, columns))

            pty = launch.Pty((0, 1, 2), True, begin)
            job = await self._start(command, cwd, env, {}, timeout, self._setup.notify, pty)
            terminal = Terminal(job, timeout, masters[0])
            self._broker.start(terminal._attend)
            undo.pop_all()
        if timeout is not None:
            self._broker.start(terminal._enforce_timeout)
        return terminal

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        input: bytes = b"",
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        merge_stderr: bool = False,
    ) -> ExecResult:
        """Run a command as `spawn` does, and collect its output.

        Of each stream, the first and last `max_output // 2` bytes are kept. `merge_stderr` makes
        one pipe of both, as `2>&1` does, which keeps even simultaneous writes in order.
        """
        if max_output < 0:
            raise BrokerError(f"max_output cannot be {max_output}")
        if not isinstance(input, bytes | bytearray):
            raise BrokerError(f"input must be bytes, not {type(input).__name__}")
        stdout, stderr, both = (pipes.Capped(max_output) for _ in range(3))
        collectors = []

        def notify(message: str) -> None:
            for kept in (stdout if merge_stderr else stderr, both):
                kept.add(own_line(message))

        self._broker.require_open()
        with ExitStack() as theirs:
            if input:
                stdin, feeding = pipes.pipe()
                self._broker.start(pipes.feed, feeding, input)
            else:
                stdin = FileIO(os.devnull)
            fds = {0: theirs.enter_context(stdin).fileno()}
            for number, kept in ((1, stdout), (2, stderr))[: 1 if merge_stderr else 2]:
                reading, writing = pipes.pipe()
                fds[2] = fds[number] = theirs.enter_context(writing).fileno()
                collectors.append(pipes.Collector(reading, kept, both))
                self._broker.start(collectors[-1].run)
            process = await self._spawn(command, cwd, env, fds, timeout, notify)
        try:
            status = await process.wait()
        except BaseException:
            process.kill()
            raise
        finally:
            for collector in collectors:
                collector.finish()
        if process.failure:
            notify(process.failure)
        backend = self._setup.backend
        return ExecResult(
            exit_code=status,
            stdout=bytes(stdout),
            stderr=bytes(stderr),
            output=bytes(both),
            timed_out=process.timed_out,
            truncated=both.dropped > 0,
            hint=sandbox_hint(bytes(both), backend) if status and backend != "none" else None,
        )

    async def exec_code(
        self,
        source: str,
        *,
        tools: Mapping[str, Callable[..., object]] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        python: str | os.PathLike[str] | None = None,
    ) -> ExecResult:
        """Run Python source as `exec` runs a command, with only the allowlist of variables.

        The script imports the host's `tools` from `execbroker_tools`. With no sandbox, the whole
        script must be approved first.
        """
        from .execcode import run

        execute = partial(self.exec, cwd=cwd, env=env, timeout=timeout, max_output=max_output)
        return await run.run(self._broker, execute, source, tools, cwd, python)
