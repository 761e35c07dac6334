"""An editor that listens on a Unix socket. The agent gets ours, which asks and then relays."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import SocketStream

from ..base.tasks import race

_POLL = 1.0  # seconds
_ERRORS = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


async def stand_in(real: str, copies: str, may_connect: Callable[[], Awaitable[bool]]) -> None:
    """Once the editor has made `real`, listen under the same name in the folder `copies`."""
    while not os.path.exists(real):
        await anyio.sleep(_POLL)
    folder = os.open(copies, os.O_PATH)  # The full path may be too long for a socket.
    try:
        path = f"/proc/self/fd/{folder}/{os.path.basename(real)}"
        listener = await anyio.create_unix_listener(path)
    finally:
        os.close(folder)
    async with listener:
        await listener.serve(partial(_serve, real, may_connect))


async def _serve(
    real: str, may_connect: Callable[[], Awaitable[bool]], agent: SocketStream
) -> None:
    async with agent:
        with suppress(*_ERRORS):
            if os.lstat(real).st_uid == os.geteuid() and await may_connect():
                async with await anyio.connect_unix(real) as editor:
                    await race(partial(_copy, agent, editor), partial(_copy, editor, agent))


async def _copy(source: SocketStream, target: SocketStream) -> None:
    with suppress(*_ERRORS):
        async for data in source:
            await target.send(data)
