"""The broker's end of a root keeper: one place in which commands can be started."""

from __future__ import annotations

import errno
import os
import signal
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress

import anyio

from ..base.locations import native
from ..base.tasks import Starter
from ..base.threads import off_loop
from ..errors import BrokerError, ExpiredError, SandboxError
from ..sandbox import Launch
from ..sandbox.backend import Upkeep
from ..wire.budget import require_reserve
from ..wire.line import Line, LineClosed, close_all
from ..wire.protocol import Kind, Lent, ProtocolError
from .upkeep import SessionUpkeep

PATIENCE = 5  # seconds that a keeper gets to end its tree
_LAST_CHANCE = 5  # seconds more before it is killed, which may leave stray processes

Enclosure = Callable[[list[str]], AbstractContextManager[Launch]]


def _reap(process: subprocess.Popen[bytes]) -> int:
    deadline = time.monotonic() + _LAST_CHANCE
    while process.poll() is None:  # `Popen.wait` would sleep for longer each time it looks.
        if time.monotonic() > deadline:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            break
        time.sleep(0.0002)
    return process.wait()


class RootKeeper:
    """Starts on first use, inside `enclose` if there is one. `aclose` ends all that it holds."""

    def __init__(
        self,
        start: Starter,
        upkeep: SessionUpkeep,
        enclose: Enclosure | None = None,
        explain: Callable[[str], str] = "the keeper did not start: {}".format,
        notify: Callable[[str], None] = lambda message: None,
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
        self._upkeep = upkeep
        self._failure: str | None = None
        self.launch = Launch([])
        self._lines = ExitStack()
        self._connected = self._greeted = False
        self._unanswered = 0
        self._preparing = anyio.Lock(fast_acquire=True)
        self.meanwhile: Callable[[], None] = lambda: None
        """Is called while the keeper starts, which another core can see to. It must not raise."""
        self.prepare: Callable[[], Awaitable[None]] | None = None
        """Is awaited once the keeper runs, and again until it succeeds, before the first job."""

    async def open_job(self) -> Line:
        """Start a job keeper, and return its line. It waits to be told what to run."""
        if not self._ready:
            async with self._lock:
                await self._boot()
        if self.prepare is not None:
            async with self._preparing:
                if self.prepare is not None:
                    await self.prepare()
                    self.prepare = None
        if self.launch.upkeep:
            await self._upkeep.run(self.launch.upkeep)
        self._require_open()
        assert self._line is not None
        ours, theirs = socket.socketpair()
        with ExitStack() as undo, theirs:
            line = undo.enter_context(Line(ours, self._start))
            self._line.send(Kind.JOB, fds=[theirs.fileno()])
            undo.pop_all()
        return line

    async def borrow(self, kind: Lent) -> int:
        """A descriptor that the keeper opens in its own network. The caller owns it."""
        async with self._lock:
            try:
                if self._line is None:
                    raise LineClosed
                # An answer that found no free descriptor would leave the line out of step.
                with self._line.socket.dup() as spare:
                    require_reserve(spare.fileno())
                self._line.send(Kind.SOCKET, [kind])
                self._unanswered += 1
                while True:
                    frame = await self._line.receive(Kind.SOCKET)
                    self._unanswered -= 1
                    if not self._unanswered:
                        break
                    close_all(frame.fds)  # It was for a caller that has been cancelled.
            except LineClosed:
                raise OSError(errno.ENETDOWN, "the sandbox has ended") from None
        if number := frame.numbers[0]:
            raise OSError(number, os.strerror(number))
        return frame.fds[0]

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[Upkeep | None]:
        """Keep the sandbox from starting or being closed. Gives its upkeep, if it is running."""
        async with self._lock:
            if self._line is not None:
                with suppress(BrokerError):  # Whoever starts a command there hears of it.
                    await self._boot()
            yield self.launch.upkeep if self.root else None

    @property
    def root(self) -> str:
        """A path under which the broker sees this place's own files, or "" if it has none."""
        upkeep = self.launch.upkeep
        return upkeep.root if upkeep and self._ready and not self._failure else ""

    @property
    def is_closed(self) -> bool:
        return self._closed

    @property
    def failure(self) -> str | None:
        """Why the broker has had to end the sandbox, if it has."""
        return self._failure

    def _give_up(self, cause: Exception) -> None:
        if self._closed:  # It is ending anyway, which is the cause.
            return
        self._failure = (
            f"the sandbox was ended, as a protected path changed and cannot be protected again "
            f"({cause}): start a new session"
        )
        if self._line is not None:
            self._line.hang_up()
        self._notify(self._failure)

    def _require_open(self) -> None:
        if self._ready and (expiry := self.launch.expiry()):
            raise ExpiredError(expiry)
        if self._failure is not None:
            raise SandboxError(self._failure)
        if self._closed:
            raise BrokerError("the session is closed")

    async def _boot(self) -> None:
        """If a boot is cancelled, the next one takes it up where it stopped."""
        self._require_open()
        if self._ready:
            return
        try:
            line = self._line or await self._start_process()
            if not self._connected:
                if sock := await self.launch.connect(line.socket):
                    line = self._line = self._lines.enter_context(Line(sock, self._start))
                self._connected = True
            if not self._greeted:
                self.meanwhile()
                await line.receive(Kind.READY)
                self._greeted = True
            if upkeep := self.launch.upkeep:
                self._upkeep.add(upkeep, await off_loop(upkeep.attach), self._give_up)
        except SandboxError:
            await self._stop()
            self._require_open()  # Closing the session may have been the cause.
            raise
        except (LineClosed, ProtocolError, OSError):
            if self._process is None:
                raise
            said = await self._stop()
            self._require_open()
            raise SandboxError(self._explain(said)) from None
        self._ready = True

    async def _start_process(self) -> Line:
        ours, theirs = socket.socketpair()
        with ExitStack() as lines, ExitStack() as stack, theirs:
            line = lines.enter_context(Line(ours, self._start))
            launch = Launch([native("execbroker-keeper"), "--fd", str(theirs.fileno())])
            if self._enclose is not None:
                launch = await off_loop(stack.enter_context, self._enclose(launch.argv))
                self._require_open()
            try:
                self._process = process = subprocess.Popen(
                    launch.argv,
                    pass_fds=[theirs.fileno(), *launch.pass_fds],
                    env={},
                    cwd="/",
                    start_new_session=True,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                )
            except OSError as error:
                raise SandboxError(f"cannot start {launch.argv[0]}: {error.strerror}") from error
            stack.callback(lambda: launch.close(_reap(process)))
            if launch.after_spawn:
                launch.after_spawn()
            self.launch, self._connected, self._greeted = launch, False, False
            self._stack, self._lines, self._line = stack.pop_all(), lines.pop_all(), line
        return line

    async def aclose(self) -> None:
        """End the keeper and all below it, for good."""
        self._closed = True
        if self._line is not None:
            with suppress(OSError):  # This wakes a boot, which runs in the application's task.
                self._line.socket.shutdown(socket.SHUT_RDWR)
        with anyio.CancelScope(shield=True):
            async with self._lock:
                await self._stop()

    async def _stop(self) -> str:
        """Returns what the keeper wrote to stderr."""
        process, line = self._process, self._line
        self._process = self._line = None
        self._ready = False
        if self.launch.upkeep:
            self._upkeep.remove(self.launch.upkeep)
        if process is None or process.stderr is None or line is None:
            return ""
        said = b""
        try:
            with self._lines, process.stderr:
                line.hang_up()
                self.launch.abandon()
                with anyio.move_on_after(PATIENCE, shield=True):
                    while True:  # Every keeper below holds this pipe until its tree is gone.
                        await anyio.wait_readable(process.stderr)
                        if not (more := os.read(process.stderr.fileno(), 4096)):
                            break
                        said = (said + more)[-4096:]
        finally:
            await off_loop(self._stack.close)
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
