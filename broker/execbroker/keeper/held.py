"""Threads that a job keeper holds at a system call, until the broker replies."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import anyio

from ..base.tasks import Starter
from ..decision.routing import Ruling
from ..wire.line import Line, Takers
from ..wire.protocol import Frame, Kind


class HeldCall:
    """One question from the keeper. Its thread stays stopped until `reply` is called."""

    def __init__(self, calls: HeldCalls, frame: Frame, ruling: Ruling | None) -> None:
        self._calls = calls
        self._serial, self.pid, _, *self.numbers = frame.numbers
        self.strings = frame.strings
        self.fds = frame.fds
        """The handler must close these."""
        self.ruling = ruling
        """The exec of the program that makes the call, if that is known."""
        self.replied = self._serial == 0  # Nothing waits for a mere report.
        self._workers = 0

    def reply(self, error: int = 0, *more: int, strings: Sequence[str] = ()) -> None:
        """Fail the call with the errno `error`, or let it go on. Only the first reply counts."""
        if not self.replied:
            self.replied = True
            self._calls.waiting.pop(self._serial, None)
            self._calls.line.send(Kind.REPLY, (self._serial, error, *more), strings)

    def send(
        self, kind: Kind, numbers: Sequence[int], strings: Sequence[str], fds: Sequence[int]
    ) -> None:
        """Send the call's keeper a frame that is no reply."""
        self._calls.line.send(kind, numbers, strings, fds)

    def defer(self, work: Callable[[], Awaitable[None]], otherwise: int) -> None:
        """Do `work` in a worker, which is cancelled if the thread stops waiting for its reply.

        If the last such work ends without a reply, the call fails with the errno `otherwise`.
        """
        scope = anyio.CancelScope()
        if not self.replied:
            self._calls.waiting[self._serial] = scope

        async def attend() -> None:
            try:
                with scope:
                    await work()
            finally:
                self._workers -= 1
                if not self._workers:
                    self.reply(otherwise)

        self._calls.start(attend)
        self._workers += 1

    @contextmanager
    def while_alive(self) -> Iterator[None]:
        """Cancel what is inside when the calling process ends, even after the reply."""
        with anyio.CancelScope() as scope:
            self._calls.tied[scope] = self.pid
            try:
                yield
            finally:
                del self._calls.tied[scope]


Handlers = Mapping[Kind, Callable[[HeldCall], None]]


class HeldCalls:
    """The held calls of one job. `handlers` has a function for each kind of question."""

    def __init__(self, line: Line, start: Starter, handlers: Handlers) -> None:
        self.line = line
        self.start = start
        self.waiting: dict[int, anyio.CancelScope] = {}
        self.tied: dict[anyio.CancelScope, int] = {}
        self._handlers = handlers

    def takers(self, ruling_of: Callable[[int], Ruling | None]) -> Takers:
        def hold(frame: Frame) -> None:
            self._handlers[frame.kind](HeldCall(self, frame, ruling_of(frame.numbers[2])))

        return {Kind.ABANDONED: self._abandon, **dict.fromkeys(self._handlers, hold)}

    def _abandon(self, frame: Frame) -> None:
        if scope := self.waiting.pop(frame.numbers[0], None):
            scope.cancel()

    def ended(self, pid: int) -> None:
        for scope, owner in self.tied.items():
            if owner == pid:
                scope.cancel()

    def close(self) -> None:
        """The keeper is gone."""
        for scope in self.tied:
            scope.cancel()
        while self.waiting:
            self.waiting.popitem()[1].cancel()
