"""A session: one log, one sandbox, and every process and worker that comes of them."""

from __future__ import annotations

import os
import termios
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, Self

from .base.application_call import ApplicationCall
from .errors import BrokerError
from .model import Stream
from .process import SandboxProcess
from .result import ExecResult
from .runtime import launch
from .runtime.collect import MAX_OUTPUT, collect
from .runtime.launch import LaunchSpec
from .runtime.owner import Lease, Owner
from .runtime.shell_gate import overlay
from .terminal import Terminal, check_size

if TYPE_CHECKING:
    from .dropin.listener import DropInShell

MAX_FILE = 64 << 20


class EscalationSession:
    """Made by `EscalateServer.start_session`, and used with `async with`.

    Leaving it, cancelling it or dropping it ends all that it started.
    """

    def __init__(self, lease: Lease, keep_shell: bool = False) -> None:
        self._lease = lease
        self._shell = None
        if keep_shell:
            from .runtime.kept_shell import KeptShell

            self._shell = KeptShell()

    async def __aenter__(self) -> Self:
        await self._lease.__aenter__()
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await self._lease.__aexit__(error_type)

    @property
    def _owner(self) -> Owner:
        return self._lease.owner

    @property
    def id(self) -> str:
        """What the log, events and questions give as `session`."""
        return self._owner.log.session

    @property
    def audit_path(self) -> Path:
        """This session's log."""
        return Path(self._owner.log.path)

    @property
    def tmpdir(self) -> Path:
        """The sandbox's TMPDIR: writable, at the same path inside and out, until the end."""
        return Path(self._owner.scratch.tmpdir)

    async def reload_rules(self) -> bool:
        """Read the rules files again, and return whether they had changed.

        Raises `RulesError`, and keeps the old rules, if a file is bad or missing, or if the sandbox
        could have written it and nobody accepts the change.
        """
        self._owner.workers.require_open()
        return await self._owner.reloader.on_request(ApplicationCall(self._owner.setup.carry))

    def begin_turn(self, label: str = "", *, ids: Mapping[str, str] | None = None) -> int:
        """Say that the commands from now on are for a new prompt. Returns the turn's number.

        The first line of `label` is kept only in the undo store. `ids` go into the log.
        """
        self._owner.workers.require_open()
        ids = {} if ids is None else ids
        if not isinstance(ids, Mapping) or not all(
            isinstance(text, str) for text in (label, *ids, *ids.values())
        ):
            raise BrokerError("a turn's label must be text, and its ids must map text to text")
        return self._owner.changes.begin_turn(label, ids)

    # For a caller that spawns the patched shell for itself.

    @property
    def env(self) -> dict[str, str]:
        """An overlay for the shell's environment: `EXEC_WRAPPER` and `ESCALATE_SOCKET`."""
        self._owner.setup.require_own_shell_allowed()
        return overlay(self._owner.gate.number)

    @property
    def pass_fds(self) -> tuple[int, ...]:
        """The socket that the shell must inherit. Empty after `close_client_socket`."""
        self._owner.setup.require_own_shell_allowed()
        gate = self._owner.gate
        return (gate.number,) if gate.client.fileno() >= 0 else ()

    def close_client_socket(self) -> None:
        """Close the application's copy of the socket. Call it straight after the spawn."""
        self._owner.gate.client.close()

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
        """Start a bash script, or a program with its arguments, on the application's descriptors.

        `fds` maps each number that the command is to have to a descriptor of the application; by
        default, 0, 1 and 2 to themselves. `cwd` counts from the workspace. `env` is added to the
        sandbox's environment.
        """
        given = {0: 0, 1: 1, 2: 2} if fds is None else fds
        spec = LaunchSpec(command, cwd, env, given, timeout)
        return SandboxProcess(await launch.start(self._owner, spec))

    async def open_shell(self, *, passthrough: Iterable[str] = ()) -> DropInShell:
        """A program that behaves as bash does, but in this session's sandbox.

        Its commands are judged in the context of this call. `passthrough` adds to the names of
        the variables that they keep.
        """
        from .dropin.listener import DropInShell

        return DropInShell(self._owner, ApplicationCall(self._owner.setup.carry), passthrough)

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
        """Start a command as `spawn` does, on a new pty that the application reads and writes."""
        check_size(rows, columns)
        # The application's own TERM describes another terminal.
        env = {"TERM": "xterm-256color", **(env or {})}
        masters: list[FileIO] = []
        with ExitStack() as undo:

            def begin(master: FileIO) -> None:
                masters.append(undo.enter_context(master))
                termios.tcsetwinsize(master, (rows, columns))

            pty = launch.Pty((0, 1, 2), True, begin)
            spec = LaunchSpec(command, cwd, env, timeout=timeout, pty=pty)
            terminal = Terminal(
                await launch.start(self._owner, spec), masters[0], self._owner.start
            )
            undo.pop_all()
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
        on_output: Callable[[Stream, bytes], object] | None = None,
    ) -> ExecResult:
        """Run a command as `spawn` does, and collect its output.

        Of each stream, the first and last `max_output // 2` bytes are kept. `merge_stderr` makes
        one pipe of both, as `2>&1` does, which keeps even simultaneous writes in order.
        `on_output`, sync or async, gets all the output as it comes, and the command waits for it.
        """
        spec = LaunchSpec(command, cwd, env, timeout=timeout)
        shell = self._shell if isinstance(command, str) else None
        return await collect(self._owner, spec, input, max_output, merge_stderr, on_output, shell)

    def kill_commands(self) -> None:
        """Kill what `exec` and `exec_code` are running. Each call returns its output so far."""
        for job in self._owner.collected:
            job.kill()

    async def read_file(self, path: str | os.PathLike[str], *, max_bytes: int = MAX_FILE) -> bytes:
        """A file as the sandbox sees it, or `OSError`. `path` counts from the workspace."""
        from .runtime import transfer

        return await transfer.read_file(self._owner, path, max_bytes)

    async def write_file(self, path: str | os.PathLike[str], data: bytes) -> None:
        """Write a file, and make its folders, as a command would. Raises `OSError` if it cannot."""
        from .runtime import transfer

        await transfer.write_file(self._owner, path, data)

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
        on_output: Callable[[Stream, bytes], object] | None = None,
    ) -> ExecResult:
        """Run Python source as `exec` runs a command, with only the allowlist of variables.

        The script imports the application's `tools` from `execbroker_tools`. With no sandbox, the
        whole script must be approved first.
        """
        from .execcode import run

        spec = LaunchSpec((), cwd, env, timeout=timeout)
        return await run.run(self._owner, spec, source, tools, python, max_output, on_output)
