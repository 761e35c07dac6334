"""The tasks that a session owns."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from ..decision.recorder import Recorder
from ..errors import BrokerError
from ..secrets.masking import mask_text
from ..wire.budget import OverLimit
from ..wire.line import LineClosed
from ..wire.protocol import ProtocolError


class Workers:
    """A worker that fails ends only its own request, which then counts as denied."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._group: TaskGroup | None = None
        self.why_closed = "the session is closed"

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Workers can be started inside this context, and are cancelled at its end."""
        try:
            async with anyio.create_task_group() as self._group:
                yield
                self._group.cancel_scope.cancel()
        finally:
            self._group = None

    def require_open(self) -> TaskGroup:
        if self._group is None:
            raise BrokerError(self.why_closed)
        return self._group

    def start(self, work: Callable[..., Awaitable[object]], /, *args: Any) -> None:
        self.require_open().start_soon(self._contain, work, args)

    async def _contain(self, work: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        try:
            await work(*args)
        except Exception as error:
            self.note_fault(error)

    def note_fault(self, error: Exception) -> None:
        if isinstance(error, OverLimit):
            self._recorder.note("fault", reason=str(error))
        elif not isinstance(error, LineClosed):
            peers = isinstance(error, ProtocolError)
            cause = "a peer sent" if peers else f"{type(error).__name__}:"
            self._recorder.note("fault", reason=mask_text(f"{cause} {error}"))
