"""The drop-in shell: a socket on which `execbroker-bash` asks for the session's own bash."""

from __future__ import annotations

import os
import socket
import tempfile
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio

from ..base.application_call import ApplicationCall
from ..base.locations import native
from ..errors import BrokerError
from ..runtime.owner import Owner
from ..sandbox import environment, scrub
from ..sandbox.scratch import sessions_folder
from ..wire.line import Line
from ..wire.protocol import Kind
from . import peers
from .command import REFUSED, DropInCommand
from .served import ServedAgent

VARIABLE = "EXECBROKER_SOCKET"
_FOLDER_PREFIX = "execbroker-shell-"  # csrc/client/main.c recognises the folder by this.
_BREATHER = 0.05  # seconds, while the broker is out of descriptors


def default_socket(workspace: str) -> str:
    """Where csrc/client/main.c looks for a workspace's owner. The hash is FNV-1a."""
    digest = 0xCBF29CE484222325
    for byte in os.fsencode(workspace):
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return f"{sessions_folder()}/serve-{digest:016x}"


class DropInShell:
    """Made by `open_shell`. It lasts until `close`, or the end of its session."""

    def __init__(
        self,
        owner: Owner,
        app_call: ApplicationCall,
        passthrough: Iterable[str] = (),
        *,
        address: str | None = None,
        restored: Sequence[str] = (),
        agent: ServedAgent | None = None,
    ) -> None:
        """`restored` names variables that commands get as the broker has them, or not at all."""
        names = (passthrough,) if isinstance(passthrough, str) else tuple(passthrough)
        if not all(isinstance(name, str) for name in names):
            raise BrokerError("passthrough takes the names of variables")
        owner.workers.require_open()
        self._owner = owner
        self._app_call = app_call
        self._passthrough = (*owner.setup.settings.env.passthrough, *names)
        self._restored = restored
        self._agent = agent
        self._last: tuple[Sequence[str], dict[str, str]] | None = None
        self._lock = threading.Lock()
        self._closed = False
        try:
            with ExitStack() as undo:
                self._folder = tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=owner.scratch.path)
                os.symlink(native("execbroker-bash"), self.path)
                self._address = address or f"{self._folder}/socket"
                self._listener = undo.enter_context(socket.socket(socket.AF_UNIX))
                self._listener.bind(self._address)
                os.chmod(self._address, 0o600)
                self._listener.listen(socket.SOMAXCONN)
                self._listener.setblocking(False)
                owner.start(self._listen)
                undo.pop_all()
        except OSError as error:
            raise BrokerError(f"cannot open a drop-in shell: {error.strerror or error}") from None

    @property
    def path(self) -> Path:
        """A program named `bash`, alone in its folder, that needs no variable to find us."""
        return Path(self._folder, "bash")

    @property
    def env(self) -> dict[str, str]:
        """An overlay with which a plain `execbroker-bash` finds this shell."""
        return {VARIABLE: self._address}

    def close(self) -> None:
        """Take no more commands, and leave those that run alone. Any thread may call it."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            # The link stays and refuses: without it, a search of PATH would find the real bash.
            with suppress(OSError):
                os.unlink(self._address)
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes `_listen`

    async def _listen(self) -> None:
        try:
            while True:
                await anyio.wait_readable(self._listener)
                last_round = self._closed  # A client that called before the close is still served.
                try:
                    while True:
                        self._owner.start(self._serve, self._listener.accept()[0])
                except BlockingIOError:
                    pass
                except OSError:
                    await anyio.sleep(_BREATHER)
                if last_round:
                    return
        finally:
            self.close()
            self._listener.close()

    async def _serve(self, sock: socket.socket) -> None:
        with Line(sock, self._owner.start) as line:
            if objection := peers.objection(sock):
                line.send(Kind.NOTICE, strings=[objection])
                line.send(Kind.EXITED, (REFUSED, 0))
                return
            request = line.poll(Kind.EXEC) or await line.receive(Kind.EXEC)
            await DropInCommand(
                self._owner, line, request, self._app_call, self._variables, self._agent
            ).run()

    def _variables(self, entries: Sequence[str]) -> dict[str, str]:
        """Scrubbing is slow and an agent's variables seldom change, so the result is kept."""
        if self._last is None or self._last[0] != entries:
            self._last = entries, self._scrubbed(environment.parse(entries))
        return self._owner.places.environment(self._last[1])  # A reload may change what this adds.

    def _scrubbed(self, env: dict[str, str]) -> dict[str, str]:
        owner, own, path = self._owner, self._owner.variables.own, str(self.path)
        for name in (*self._restored, *(name for name in env if env[name] == path)):
            env.pop(name, None)
            if name in own:
                env[name] = own[name]
        for name in (VARIABLE, *environment.OVERLAY):
            env.pop(name, None)
        if "PATH" in env:
            folders = [entry for entry in env["PATH"].split(":") if entry != self._folder]
            env["PATH"] = ":".join(folders) if folders else os.defpath
        kept = scrub(env, allowlist=owner.setup.surface != "cli", passthrough=self._passthrough)
        owner.variables.name_withheld(env, kept, owner.setup.notify)
        return kept
