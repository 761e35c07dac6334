"""Keeping a session's sandboxes up to date: their mounts, their stubs and their overlays."""

from __future__ import annotations

import select
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

import anyio

from ..base.tasks import Starter
from ..base.threads import off_loop
from ..errors import BrokerError
from ..sandbox import Upkeep
from ..sandbox.home.overlays import Refresher

_LOOK_AGAIN = 1  # seconds; a protected file that is moved away or made anew gives no event

GiveUp = Callable[[Exception], None]


class SessionUpkeep:
    """The event loop takes only a quick look. Whatever that finds to do is done in a thread."""

    def __init__(self, start: Starter) -> None:
        self._start = start
        self._turn = anyio.Lock(fast_acquire=True)
        self._kept: dict[Upkeep, tuple[GiveUp, anyio.CancelScope]] = {}
        self.overlays = Refresher()
        """It has none until a sandbox has needed the profile."""

    def add(self, sandbox: Upkeep, changes: int, give_up: GiveUp) -> None:
        """`changes` is what `attach` returned. `give_up` must end a sandbox that stays exposed."""
        self._start(self._watch, sandbox, changes)
        self._kept[sandbox] = give_up, anyio.CancelScope()

    def remove(self, sandbox: Upkeep, failure: Exception | None = None) -> None:
        if kept := self._kept.pop(sandbox, None):
            give_up, watching = kept
            watching.cancel()
            if failure:
                give_up(failure)

    def is_due(self, only: Upkeep | None = None, settled: bool = True) -> bool:
        """Whether `run` may have something to do or to wait for."""
        if self._turn.locked() or self.overlays.stale():
            return True
        return any(sandbox.is_due(settled) for sandbox in self._chosen(only))

    async def run(self, only: Upkeep | None = None, settled: bool = True) -> None:
        """Protect again what has lapsed, in one sandbox or in all."""
        if self._turn.locked():
            async with self._turn:  # The run before this one may leave nothing to do.
                pass
        if self.is_due(only, settled):
            async with self._turn:
                failures: dict[Upkeep, Exception] = {}
                try:
                    await off_loop(self._renew, self._chosen(only), settled, failures)
                finally:  # asyncio's cancellation gets through `off_loop`, and drops its result.
                    for sandbox, failure in failures.items():
                        self.remove(sandbox, failure)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        async with self._turn:
            yield

    async def change(self, changes: Mapping[Upkeep, Callable[[], None]]) -> None:
        """While it is `paused`, make a change in each sandbox. One in which that fails is ended."""
        for sandbox, change in changes.items():
            try:
                await off_loop(change)
            except Exception as error:
                self.remove(sandbox, error)

    def run_soon(self) -> None:
        with suppress(BrokerError):  # The session is closing.
            self._start(self.run)

    def _chosen(self, only: Upkeep | None) -> list[Upkeep]:
        return [*self._kept] if only is None else [only] * (only in self._kept)

    def _renew(
        self, sandboxes: list[Upkeep], settled: bool, failures: dict[Upkeep, Exception]
    ) -> None:
        self.overlays.refresh()
        for sandbox in sandboxes:
            try:
                sandbox.renew(settled)
            except Exception as error:  # Whatever the cause, the sandbox must not go on.
                failures[sandbox] = error

    async def _watch(self, sandbox: Upkeep, changes: int) -> None:
        if sandbox not in self._kept:  # `changes` is closed by now.
            return
        try:
            # It must be edge-triggered: a mount table is always readable, and any poll of it
            # uses up the POLLPRI that marks a change.
            with self._kept[sandbox][1], select.epoll() as edges:
                edges.register(changes, select.EPOLLIN | select.EPOLLET)
                while True:
                    with anyio.move_on_after(_LOOK_AGAIN) as quiet:
                        await anyio.wait_readable(edges.fileno())
                    edges.poll(0)
                    # Just after an event, whoever deleted a file may be about to write it anew.
                    await self.run(sandbox, settled=quiet.cancelled_caught)
        except OSError as error:
            self.remove(sandbox, error)
