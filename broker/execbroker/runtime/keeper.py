"""The broker's end of a root keeper: one place in which commands can be started."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

import anyio

from ..errors import BrokerError, SandboxError
from ..locations import native
from ..protocol import Kind, ProtocolError
from ..sandbox import Launch
from .line import Line, LineClosed
from .tasks import Starter

PATIENCE = 5  # seconds that a keeper gets to end its tree
_LAST_CHANCE = 1  # seconds more, blocking the loop: a keeper that is killed may leave strays

Enclosure = Callable[[list[str]], AbstractContextManager[Launch]]


def _reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_LAST_CHANCE)
        return
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Keeper:
    """Starts on first use, inside `enclose` if there is one. `aclose` ends all that it holds."""

    def __init__(
        self,
        start: Starter,
        enclose: Enclosure | None = None,
        explain: Callable[[str], str] = "the keeper did not start: {}".format,
    ) -> None:
        self._start = start
        self._enclose = enclose
        self._explain = explain
        self._lock = anyio.Lock(fast_acquire=True)
        self._stack = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._line: Line | None = None
        self._ready = False
        self._closed = False

    async def open_job(self) -> Line:
        """Start a job keeper, and return its line. It waits to be told what to run."""
        if not self._ready:
            async with self._lock:
                await self._boot()
        self._require_open()
        assert self._line is not None
        ours, theirs = socket.socketpair()
        with ExitStack() as undo, theirs:
            line = undo.enter_context(Line(ours, self._start))
            self._line.send(Kind.JOB, fds=[theirs.fileno()])
            undo.pop_all()
        return line

    def _require_open(self) -> None:
        if self._closed:
            raise BrokerError("the session is closed")

    async def _boot(self) -> None:
        self._require_open()
        if self._ready:
            return
        line = self._line or self._start_process()  # a boot that was cancelled is taken up again
        try:
            await line.receive(Kind.READY)
        except (LineClosed, ProtocolError):
            said = await self._stop()
            self._require_open()
            raise SandboxError(self._explain(said)) from None
        self._ready = True

    def _start_process(self) -> Line:
        ours, theirs = socket.socketpair()
        with ExitStack() as stack, theirs:
            line = stack.enter_context(Line(ours, self._start))
            argv = [native("execbroker-keeper"), "--fd", str(theirs.fileno())]
            pass_fds = [theirs.fileno()]
            if self._enclose is not None:
                launch = stack.enter_context(self._enclose(argv))
                argv, pass_fds = launch.argv, [*pass_fds, *launch.pass_fds]
            try:
                self._process = subprocess.Popen(
                    argv,
                    pass_fds=pass_fds,
                    env={},
                    cwd="/",
                    start_new_session=True,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                )
            except OSError as error:
                raise SandboxError(f"cannot start {argv[0]}: {error.strerror}") from error
            self._stack, self._line = stack.pop_all(), line
        return line

    async def aclose(self) -> None:
        """End the keeper and all below it, for good."""
        self._closed = True
        if self._line is not None:
            with suppress(OSError):  # wakes a boot, which runs in a task of the host's
                self._line.socket.shutdown(socket.SHUT_RDWR)
        with anyio.CancelScope(shield=True):
            async with self._lock:
                await self._stop()

    async def _stop(self) -> str:
        """Returns what the keeper wrote to stderr."""
        process, line = self._process, self._line
        self._process = self._line = None
        self._ready = False
        if process is None or process.stderr is None or line is None:
            return ""
        said = b""
        with self._stack, process.stderr:
            self._stack.callback(_reap, process)  # asyncio's own cancel gets through the shield
            line.hang_up()
            with anyio.move_on_after(PATIENCE, shield=True):
                while True:  # every keeper below holds this pipe until its tree is gone
                    await anyio.wait_readable(process.stderr)
                    if not (more := os.read(process.stderr.fileno(), 4096)):
                        break
                    said = (said + more)[-4096:]
                while process.poll() is None:
                    await anyio.sleep(0.0005)
        return os.fsdecode(said).strip()


async def open_pty(line: Line, foreground: bool) -> list[int]:
    """Give a job that has not begun a pty. The caller owns the master and slave returned."""
    line.send(Kind.TERMINAL, [foreground])
    try:
        frame = await line.receive(Kind.PTY, Kind.FAILED)
    except LineClosed:
        raise BrokerError("the keeper has died") from None
    if frame.kind is Kind.FAILED:
        raise BrokerError(f"cannot open a terminal: {os.strerror(frame.numbers[1])}")
    return frame.fds
