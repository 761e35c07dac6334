"""Giving each record of a session's log to the application's `on_event`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..audit.encoding import from_json
from ..base.application_call import ApplicationCall
from ..base.delivery import Delivery
from ..base.text import printable
from ..base.threads import loop_scheduler
from ..events import Event, from_record
from ..setup import Setup

MOST_WAITING = 32 << 20  # bytes of records


class EventFeed:
    """No command waits for the function, and its failures change no verdict."""

    def __init__(
        self, on_event: Callable[[Event], object], setup: Setup, app_call: ApplicationCall
    ) -> None:
        self._on_event = on_event
        self._setup = setup
        self._app_call = app_call
        self._schedule = loop_scheduler()
        self._told: set[str] = set()
        self.delivery = Delivery(self._deliver)

    def hear(self, line: bytes) -> None:
        """Take a line that the log has just written. Any thread may call this."""
        with suppress(RuntimeError):  # The loop has closed.
            self._schedule(partial(self._put, line))

    def close(self) -> None:
        """Call this after the last `hear`. The lines that are still on their way come first."""
        with suppress(RuntimeError):
            self._schedule(self.delivery.close)

    def _put(self, line: bytes) -> None:
        if self.delivery.backlog < MOST_WAITING:
            self.delivery.put(line, len(line))
        else:
            self._tell("slow", "on_event is too slow, so it misses records that the log has")

    async def _deliver(self, line: bytes) -> None:
        try:
            event = from_record(from_json(line), dict(self._setup.labels))
            await self._app_call.call(self._on_event, event)
        except (Exception, SystemExit) as error:
            self._tell("failed", f"on_event failed: {type(error).__name__}: {error}")

    def _tell(self, cause: str, notice: str) -> None:
        if cause not in self._told:
            self._told.add(cause)
            with suppress(Exception):  # From a callback of trio's, it would end the whole loop.
                self._setup.notify(printable(notice))
