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
    waiters: list[object] = field(default_factory=list)
    """One token for each request that waits, in order of arrival."""
    taken: bool = False


class SharedOutcomes:
    def __init__(self, start: Starter) -> None:
        self._start = start
        self.pending: dict[Hashable, _Pending] = {}

    async def get(self, key: Hashable, settle: Settle) -> Outcome:
        """As `join`, where a yes is for all: a client opens many connections for one job."""

        async def settle_or_fail() -> Outcome:
            try:
                return await settle()
            except Exception as error:
                return Outcome("error", reason=f"{type(error).__name__}: {error}")

        outcome, _ = await self.join(key, settle_or_fail)
        return outcome

    async def join(self, key: Hashable, settle: Settle) -> tuple[Outcome, bool]:
        """Call `settle`, or join the call under way for `key`. It ends with its last waiter.

        Returns the outcome, and whether an earlier waiter has taken it already.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        if (pending := self.pending.get(key)) is None:
            # The call gets its own task, since it outlives its first waiter if others wait.
            self._start(self._attend, key, pending := _Pending(), settle)
            self.pending[key] = pending
        pending.waiters.append(me := object())
        try:
            await pending.settled.wait()
            # Trio wakes tasks in any order, but a yes is for the asker that the question showed.
            while not pending.taken and pending.waiters[0] is not me:
                await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint_if_cancelled()
        finally:
            pending.waiters.remove(me)
            if not pending.waiters:
                pending.scope.cancel()
                self._forget(key, pending)
        taken, pending.taken = pending.taken, True
        return pending.outcome, taken

    def _forget(self, key: Hashable, pending: _Pending) -> None:
        if self.pending.get(key) is pending:
            del self.pending[key]

    async def _attend(self, key: Hashable, pending: _Pending, settle: Settle) -> None:
        try:
            with pending.scope:
                pending.outcome = await settle()
        finally:
            self._forget(key, pending)
            pending.settled.set()
