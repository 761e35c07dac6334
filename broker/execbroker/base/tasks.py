"""Task plumbing that works on asyncio and on trio."""

from __future__ import annotations

import asyncio
import contextvars
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, Protocol, TypeVar

import anyio

T = TypeVar("T")

_running: set[asyncio.Task[None]] = set()  # asyncio itself holds tasks only weakly


class Starter(Protocol):
    """Starts a worker that the session owns, in the context of the caller."""

    def __call__(self, work: Callable[..., Awaitable[object]], /, *args: Any) -> None: ...


def on_asyncio() -> bool:
    return anyio.get_cancelled_exc_class() is asyncio.CancelledError


async def whenever_readable(sock: socket.socket, read: Callable[[], None]) -> NoReturn:
    """Call `read` each time `sock` is readable, until it raises.

    On asyncio that is a plain callback, which costs a fraction of waking a task for each exec.
    """
    while not on_asyncio():
        await anyio.wait_readable(sock)
        read()
    loop = asyncio.get_running_loop()
    failure: asyncio.Future[NoReturn] = loop.create_future()

    def on_readable() -> None:
        if not failure.done():
            try:
                read()
            except Exception as error:
                failure.set_exception(error)

    context = contextvars.copy_context()
    # Outside a task, sniffio cannot tell anyio which loop this is, unless it is told.
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, "asyncio")
    context.run(loop.add_reader, fd := sock.fileno(), on_readable)
    try:
        await failure
    finally:
        loop.remove_reader(fd)


def start_beside(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `work` on the caller's loop but outside the caller's cancel scopes.

    A task group would tie a session to the task that opened it, and would wreck that task if the
    session were dropped unclosed.
    """
    if not on_asyncio():
        sys.modules["trio"].lowlevel.spawn_system_task(work, context=contextvars.copy_context())
        return
    task = asyncio.get_running_loop().create_task(work())
    _running.add(task)
    task.add_done_callback(_running.discard)


async def race(*works: Callable[[], Awaitable[T]]) -> T:
    """Run `works` together, and return or raise as the first to end does. Cancel the rest."""
    results: list[T] = []
    errors: list[Exception] = []

    async def run(work: Callable[[], Awaitable[T]]) -> None:
        try:
            results.append(await work())
        except Exception as error:
            if not results:
                errors.append(error)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for work in works:
            group.start_soon(run, work)
    if errors:
        raise errors[0]
    return results[0]
