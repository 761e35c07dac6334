"""The broker's end of a root keeper: one place in which commands can be started."""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio

from ..base.locations import native
from ..base.tasks import Starter, race
from ..errors import BrokerError, SandboxError
from ..sandbox import Launch, Upkeep
from ..wire.line import Line, LineClosed
from ..wire.protocol import Kind, ProtocolError

if TYPE_CHECKING:
    from ..sandbox.backends.container import Call, ContainerLaunch
    from .job import Ending, Job

PATIENCE = 5  # seconds that a keeper gets to end its tree
_LAST_CHANCE = 1  # seconds more, blocking the loop: a keeper that is killed may leave strays
_CALL_PATIENCE = 120  # seconds for an engine to start a container
_LOOK_AGAIN = 1  # seconds: a protected file that is moved away or made anew gives no event

Enclosure = Callable[[list[str]], AbstractContextManager[Launch]]


def _reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_LAST_CHANCE)
        return
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class RootKeeper:
    """Starts on first use, inside `enclose` if there is one. `aclose` ends all that it holds."""

    def __init__(
        self,
        start: Starter,
        enclose: Enclosure | None = None,
        explain: Callable[[str], str] = "the keeper did not start: {}".format,
        notify: Callable[[str], None] = lambda message: None,
        retry: Callable[[], bool] = lambda: False,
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
        self._notify = notify
        self._retry = retry
        self._upkeep: Upkeep | None = None
        self._watching: anyio.CancelScope | None = None
        self._failure: str | None = None
        self.call: Call | None = None
        """If it runs in a container."""
        self._awaits_call = False

    async def open_job(self) -> Line:
        """Start a job keeper, and return its line. It waits to be told what to run."""
        if not self._ready:
            async with self._lock:
                await self._boot()
        self.reprotect()
        self._require_open()
        assert self._line is not None
        ours, theirs = socket.socketpair()
        with ExitStack() as undo, theirs:
            line = undo.enter_context(Line(ours, self._start))
            self._line.send(Kind.JOB, fds=[theirs.fileno()])
            undo.pop_all()
        return line

    def explain_expiry(self, job: Job) -> None:
        """Have `job` say so if it ends with its container's lifetime."""
        if (call := self.call) is None:
            return

        def explain(ending: Ending) -> Ending:
            if ending.signal == signal.SIGKILL and (expiry := call.expiry()):
                return ending._replace(failure=expiry, lost=True)
            return ending

        job.explain = explain

    def reprotect(self, settled: bool = True) -> None:
        """Protect again what the host has replaced, or else end the sandbox."""
        if self._upkeep is None or self._line is None or not self._ready or self._closed:
            return
        try:
            self._upkeep.reprotect(settled)
        except BrokerError as error:
            self._give_up(error)

    def _give_up(self, cause: Exception) -> None:
        self._upkeep = None
        self._failure = (
            f"the sandbox was ended, as a protected path changed and cannot be protected again "
            f"({cause}): start a new session"
        )
        if self._line is not None:
            self._line.hang_up()
        self._notify(self._failure)

    async def _watch(self, changes: int, scope: anyio.CancelScope) -> None:
        if scope.cancel_called:  # and `changes` is closed
            return
        try:
            # Edges, since a mount table is always readable, and any poll uses up its POLLPRI.
            with scope, select.epoll() as edges:
                edges.register(changes, select.EPOLLIN | select.EPOLLET)
                while self._upkeep is not None:
                    with anyio.move_on_after(_LOOK_AGAIN) as quiet:
                        await anyio.wait_readable(edges.fileno())
                    edges.poll(0)
                    # Not at an event: whoever deleted a file may be about to write it anew.
                    self.reprotect(settled=quiet.cancelled_caught)
        except OSError as error:
            self._give_up(error)

    def _require_open(self) -> None:
        if self._ready and self.call and (expiry := self.call.expiry()):
            raise SandboxError(expiry)
        if self._failure is not None:
            raise SandboxError(self._failure)
        if self._closed:
            raise BrokerError("the session is closed")

    async def _boot(self, first: bool = True) -> None:
        self._require_open()
        if self._ready:
            return
        line = self._line or self._start_process()  # a boot that was cancelled is taken up again
        try:
            if self._awaits_call:
                line = await self._take_call(line)
            await line.receive(Kind.READY)
        except (LineClosed, ProtocolError):
            said = await self._stop()
            self._require_open()
            if first and self._retry():
                return await self._boot(first=False)
            raise SandboxError(self._explain(said)) from None
        if self._upkeep is not None:
            try:
                changes = self._upkeep.attach()
            except SandboxError:
                await self._stop()
                raise
            self._watching = anyio.CancelScope()
            self._start(self._watch, changes, self._watching)
        self._ready = True

    async def _take_call(self, unused: Line) -> Line:
        """The engine's client holds the other end of `unused`, which so closes when that ends."""
        assert self.call is not None
        with anyio.move_on_after(_CALL_PATIENCE) as waiting:
            await race(partial(anyio.wait_readable, self.call.listener), unused.receive)
        if waiting.cancelled_caught:
            await self._stop()
            raise SandboxError(f"the container did not start in {_CALL_PATIENCE} s")
        try:
            self._line = self._stack.enter_context(Line(self.call.accept(), self._start))
        except OSError as error:
            raise LineClosed from error
        self._awaits_call = False
        return self._line

    def _remove_stray(self, launch: ContainerLaunch, process: subprocess.Popen[bytes]) -> None:
        if process.returncode != 0:
            launch.remove()

    def _start_process(self) -> Line:
        ours, theirs = socket.socketpair()
        with ExitStack() as stack, theirs:
            line = stack.enter_context(Line(ours, self._start))
            argv = [native("execbroker-keeper"), "--fd", str(theirs.fileno())]
            pass_fds = [theirs.fileno()]
            launch = None
            if self._enclose is not None:
                launch = stack.enter_context(self._enclose(argv))
                argv, pass_fds = launch.argv, [*pass_fds, *launch.pass_fds]
                self._upkeep = launch.upkeep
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
            if launch is not None and type(launch) is not Launch:
                from ..sandbox.backends.container import ContainerLaunch  # slow to import

                if isinstance(launch, ContainerLaunch):
                    self.call, self._awaits_call = launch.call, True
                    stack.callback(self._remove_stray, launch, self._process)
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
        self._upkeep = None
        if self._watching is not None:
            self._watching.cancel()
        if process is None or process.stderr is None or line is None:
            return ""
        said = b""
        with self._stack, process.stderr:
            self._stack.callback(_reap, process)  # asyncio's own cancel gets through the shield
            line.hang_up()
            if self.call is not None:
                self.call.listener.close()  # a keeper that has yet to call gives up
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
