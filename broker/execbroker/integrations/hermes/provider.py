"""`terminal.backend: execbroker`, for a Hermes that has the API for terminal backends.

Hermes sends the shell, the file tools, background jobs and `execute_code` of such a backend through
its environment's `execute`. Importing this module fails on a Hermes without that API.
"""

from __future__ import annotations

import subprocess
import threading
from contextlib import suppress
from typing import IO, Any

from ...errors import BrokerError
from . import chats, host

_Provider: Any = host.module("agent.terminal_env_provider").TerminalEnvironmentProvider
# Not LocalEnvironment, for which Hermes reads files and starts programs by itself.
_Environment: Any = host.module("tools.environments.base").BaseEnvironment


class Provider(_Provider):  # type: ignore[misc]
    name = host.BACKEND
    description = "Run commands on this machine, in execbroker's sandbox and under its rules."
    env_description = "execbroker's sandbox on this Linux machine"
    # The sandbox has the machine's paths and writes real files, so Hermes must keep its own checks.
    is_remote = False
    is_container = False
    skip_container_guards = False
    probe_at_prompt_build = False

    def is_available(self) -> bool:
        """Hermes would hide the tools, where a call that fails can name the cause."""
        return True

    def create_environment(self, *, cwd: str, timeout: int, **_: Any) -> Environment:
        if (chat := chats.current(start=True)) is None:
            raise BrokerError(f"terminal.backend is no longer {host.BACKEND}")
        return Environment(chat, cwd, timeout)


class Environment(_Environment):  # type: ignore[misc]
    """One chat's. Hermes' base class keeps the shell's state, and handles timeouts."""

    def __init__(self, chat: chats.Chat, cwd: str, timeout: int) -> None:
        self._chat = chat
        super().__init__(cwd=cwd, timeout=timeout)
        self.init_session()

    def get_temp_dir(self) -> str:
        return self._chat.tmpdir

    def cleanup(self) -> None:
        """Hermes drops an idle environment. The session lasts until its conversation ends."""

    def _prepare_command(self, command: str) -> tuple[str, None]:
        """Hermes would write the user's password to the stdin of a command that mentions sudo."""
        return command, None

    def _run_bash(
        self, script: str, *, login: bool = False, stdin_data: str | None = None, **_: Any
    ) -> subprocess.Popen[str]:
        call = chats.active.get()
        if call and call.chat is not self._chat:
            raise BrokerError("Hermes gave this chat the environment of another, so nothing ran")
        data = None if stdin_data is None else stdin_data.encode(errors="surrogateescape")
        process = subprocess.Popen(
            [call.shell if call else self._chat.shell, *(["-l"] if login else []), "-c", script],
            stdin=subprocess.DEVNULL if data is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            cwd="/",  # The script enters its own directory.
            env={},  # The session gives the variables.
            start_new_session=True,
        )
        if process.stdin is not None:
            threading.Thread(target=_feed, args=(process.stdin, data), daemon=True).start()
        return process


def _feed(stdin: IO[str], data: bytes) -> None:
    with suppress(BrokenPipeError), stdin, open(stdin.fileno(), "wb", closefd=False) as pipe:
        pipe.write(data)
