"""Doing slow work without stalling the application's event loop."""

from __future__ import annotations

import asyncio
import contextvars
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from .tasks import on_asyncio

T = TypeVar("T")


def loop_scheduler() -> Callable[[Callable[[], object]], object]:
    """A function with which any thread can have the running loop call another.

    It raises RuntimeError once that loop has closed.
    """
    if on_asyncio():
        return asyncio.get_running_loop().call_soon_threadsafe
    token = sys.modules["trio"].lowlevel.current_trio_token()
    return lambda call: token.run_sync_soon(call)


async def off_loop(work: Callable[..., T], /, *args: Any) -> T:
    """Call `work` in a thread. It always starts and always finishes, even if this is cancelled.

    That makes it fit for clean-up, which `anyio.to_thread` is not: asyncio's own cancellation gets
    through a shield, and would skip or abandon the work. Nor does it wait for a place in the
    application's pool of threads.
    """
    results: list[T] = []
    errors: list[BaseException] = []
    done, schedule = anyio.Event(), loop_scheduler()

    def run() -> None:
        try:
            results.append(work(*args))
        except BaseException as error:
            errors.append(error)
        with suppress(RuntimeError):
            schedule(done.set)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], name="execbroker")
    try:
        thread.start()
    except RuntimeError:  # Python is exiting, or the process may have no more threads.
        return work(*args)
    try:
        with anyio.CancelScope(shield=True):
            await done.wait()
    finally:
        thread.join()
    if errors:
        raise errors.pop()
    return results[0]
