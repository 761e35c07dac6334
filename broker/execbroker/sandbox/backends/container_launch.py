"""One running container. Docker passes no descriptors, so its keeper connects to a socket."""

from __future__ import annotations

import os
import signal
import socket
import struct
import time
from collections.abc import Callable
from functools import partial

import anyio
from msgspec import field

from ...base.ending import Ending
from ...base.tasks import race
from ...errors import SandboxError
from ..backend import Launch

START_PATIENCE = 120  # seconds for an engine to start a container
_GREETING_PATIENCE = 30  # seconds; the keeper sends its greeting straight after it connects
_GREETING = 256  # bytes in which the keeper names the image's shell


class ContainerLaunch(Launch, kw_only=True):
    listener: socket.socket
    """Bound to a path that the container has, and non-blocking."""
    lifetime: float | None
    on_pid: Callable[[int], object]
    """Is told the keeper's process id."""
    remove: Callable[[], None]
    began: float = field(default_factory=time.monotonic)

    async def connect(self, inherited: socket.socket) -> socket.socket:
        """The engine's client holds the other end of `inherited`, which closes when that ends."""
        with anyio.move_on_after(START_PATIENCE) as waiting:
            await race(*(partial(anyio.wait_readable, each) for each in (self.listener, inherited)))
        if waiting.cancelled_caught:
            raise SandboxError(f"the container did not start in {START_PATIENCE} s")
        # Only one connection is ever taken. Nothing else runs in the container before it is made.
        with self.listener:
            path = self.listener.getsockname()
            line, _ = self.listener.accept()
        try:
            os.unlink(path)
            line.settimeout(_GREETING_PATIENCE)
            self.shell = os.fsdecode(line.recv(_GREETING).rstrip(b"\0")) or "/bin/sh"
            peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            self.on_pid(struct.unpack("3i", peer)[0])
        except OSError:
            line.close()
            raise
        return line

    def expiry(self) -> str | None:
        """The keeper's own timer enforces the lifetime. This only explains it."""
        if not self.lifetime or time.monotonic() - self.began < self.lifetime:
            return None
        return (
            f"the container reached its lifetime of {self.lifetime:g} s and was ended: "
            "start a new session, or raise the `lifetime` setting"
        )

    def explain(self, ending: Ending) -> Ending:
        if ending.signal == signal.SIGKILL and (expiry := self.expiry()):
            return ending._replace(failure=expiry, lost=True, expired=True)
        return ending

    def abandon(self) -> None:
        self.listener.close()

    def close(self, status: int) -> None:
        if status != 0:  # The engine's client may have left its container behind.
            self.remove()
