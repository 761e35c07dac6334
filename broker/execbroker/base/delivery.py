"""Handing a series of values to one of the application's functions."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio

from .tasks import start_beside

T = TypeVar("T")


class Delivery(Generic[T]):
    """Calls `deliver` with each value in order, one call at a time, in a task of its own.

    That task belongs to neither the session nor the caller, so it can finish what is waiting after
    either has been cancelled. It stops at the first error. Call `close` or `abandon` to end it.
    """

    def __init__(self, deliver: Callable[[T], Awaitable[object]]) -> None:
        self._deliver = deliver
        self._waiting: deque[tuple[T, int]] = deque()
        self._changed = anyio.Event()
        self._closed = False
        self._scope = anyio.CancelScope()
        self.backlog = 0
        """The bytes that wait, with those of the call under way."""
        self.error: BaseException | None = None
        self.ended = anyio.Event()
        start_beside(self._run)

    def put(self, value: T, size: int) -> None:
        if not self._closed:
            self._waiting.append((value, size))
            self.backlog += size
            self.wake()

    def wake(self) -> None:
        """Have those in `until` look again."""
        self._changed.set()
        self._changed = anyio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true, or no more values are taken."""
        while not (condition() or self._closed):
            await self._changed.wait()

    async def finish(self, patience: float | None = None) -> None:
        """Wait for the end that `close` brings: with `patience`, so long, even if cancelled."""
        try:
            with anyio.move_on_after(patience, shield=patience is not None):
                await self.ended.wait()
        finally:
            self.abandon()

    def abandon(self) -> None:
        self.close()
        self._scope.cancel()

    def close(self) -> None:
        """Take no more values. The task ends once it has delivered those that wait."""
        self._closed = True
        self.wake()

    async def _run(self) -> None:
        try:
            with self._scope:
                while self._waiting or not self._closed:
                    await self.until(lambda: self._waiting)
                    # A function that never waits must not keep the loop from other sessions.
                    await anyio.lowlevel.checkpoint()
                    if self._waiting:
                        value, size = self._waiting.popleft()
                        await self._deliver(value)
                        self.backlog -= size
                        self.wake()
        except (Exception, SystemExit) as error:
            self.error = error
        finally:
            self.close()
            self.ended.set()
