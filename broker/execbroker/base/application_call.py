"""The application's call that started a command: its context, and the clock of its timeout."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import inspect
import math
import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import anyio

from ..errors import BrokerError
from .clock import Clock

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

T = TypeVar("T")

Carried = Callable[[], AbstractContextManager[object]]
Carry = Callable[[], Callable[[], AbstractContextManager[object]]]
"""Captures the application's thread-locals.

Its result makes a context manager that sets them and then clears them.
"""

_handed: contextvars.ContextVar[ApplicationCall] = contextvars.ContextVar("execbroker.caller")


class ApplicationCall:
    """The context of one call from the application. Create it in the calling task or thread."""

    def __init__(self, carry: Carry | None) -> None:
        self._carry = carry
        self.tell: Callable[[str], None] | None = None
        """Writes to the command's output, if its reader is an agent that cannot see questions."""
        handed = _handed.get(None)
        if handed is not None and handed._carry is carry:  # noqa: SLF001
            self._context: contextvars.Context = handed._context  # noqa: SLF001
            self._carried: Carried = handed._carried  # noqa: SLF001
            return
        self._context = contextvars.copy_context()
        try:
            self._carried = nullcontext if carry is None else carry()
        except Exception as error:
            raise BrokerError(f"the carry hook failed: {type(error).__name__}: {error}") from error

    @cached_property
    def clock(self) -> Clock:
        return Clock()  # made late, since it needs the event loop's thread

    def telling(self, tell: Callable[[str], None]) -> ApplicationCall:
        """The same call, with the same clock, for one of an agent's commands."""
        twin = copy.copy(self)
        twin.clock, twin.tell = self.clock, tell
        return twin

    def block_on(self, portal: BlockingPortal, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the portal's loop, as if it were called from here."""

        async def run() -> T:
            _handed.set(self)
            return await work()

        future = portal.start_task_soon(run)
        try:
            return future.result()
        except BaseException:
            future.cancel()  # Ctrl-C must not leave the command running
            raise

    async def call(self, function: Callable[..., T | Awaitable[T]], *args: object) -> T:
        """Call one of the application's functions, sync or async.

        A sync function may block, so it runs in a thread.
        """
        context = self._context.copy()  # a copy, so that calls cannot affect each other

        def carrying(step: Callable[[], object]) -> object:
            with self._carried():
                return step()

        def within(step: Callable[[], object]) -> object:
            return context.run(carrying, step)

        call = partial(function, *args)
        if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            result = within(call)
        else:
            # Each call has its own limiter, so that calls that wait for a person do not use up the
            # application's thread pool. The result is wrapped in a tuple, since trio refuses a
            # coroutine that is returned from a thread.
            (result,) = await anyio.to_thread.run_sync(
                lambda: (within(call),), abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
            )
        try:
            return cast(
                T, await _stepped(result, within) if inspect.isawaitable(result) else result
            )
        except asyncio.CancelledError as error:
            if anyio.current_effective_deadline() == -math.inf:
                raise
            raise CancelledError(str(error)) from error


class CancelledError(Exception):
    """The application's function awaited something that was cancelled, though its task was not."""


@types.coroutine
def _stepped(awaitable: Awaitable[T], within: Callable[[Any], Any]) -> Generator[Any, Any, T]:
    """Run each step of an awaitable inside `within`, which sets the caller's context.

    Other sessions use the loop's thread between the steps, so thread-locals cannot stay set.
    """
    steps = awaitable.__await__()
    step: Callable[[], Any] = partial(steps.send, None)
    while True:
        done, value = within(partial(_take, step))
        if done:
            return cast(T, value)
        try:
            step = partial(steps.send, (yield value))
        except BaseException as error:
            step = partial(steps.throw, error)


def _take(step: Callable[[], object]) -> tuple[bool, object]:
    try:
        return False, step()
    except StopIteration as stop:
        return True, stop.value
