"""One outcome for all the requests that wait for the same thing at the same time."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable

import anyio
from msgspec import Struct, field

from ..base.tasks import Starter
from .outcome import WITHDRAWN, Outcome

Settle = Callable[[], Awaitable[Outcome]]


class _Pending(Struct):
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    settled: anyio.Event = field(default_factory=anyio.Event)
    outcome: Outcome = WITHDRAWN
    waiters: int = 0


class SharedOutcomes:
    """A yes to an exec is for one run, but a client opens many connections for one job."""

    def __init__(self, start: Starter) -> None:
        self._start = start
        self._pending: dict[Hashable, _Pending] = {}

    async def get(self, key: Hashable, settle: Settle) -> Outcome:
        """Call `settle`, or join the call under way for `key`. It ends with its last waiter."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if (pending := self._pending.get(key)) is None:
            self._start(self._attend, key, pending := _Pending(), settle)
            self._pending[key] = pending
        pending.waiters += 1
        try:
            await pending.settled.wait()
        finally:
            pending.waiters -= 1
            if not pending.waiters:
                pending.scope.cancel()
                self._forget(key, pending)
        return pending.outcome

    def _forget(self, key: Hashable, pending: _Pending) -> None:
        if self._pending.get(key) is pending:
            del self._pending[key]

    async def _attend(self, key: Hashable, pending: _Pending, settle: Settle) -> None:
        try:
            with pending.scope:
                pending.outcome = await settle()
        except Exception as error:
            pending.outcome = Outcome("error", reason=f"{type(error).__name__}: {error}")
        finally:
            self._forget(key, pending)
            pending.settled.set()
