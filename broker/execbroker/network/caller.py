"""Who makes a connection, and how it gets its ruling."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from ..base.application_call import ApplicationCall
from ..decision.connections import ConnectRuling
from ..decision.routing import Ruling
from ..model import Connection, Grant
from ..wire.budget import Budget

MOST_NOTICES = 32
"""For one session. The log has every refusal."""


class Requests(Protocol):
    """The part of the session's request path that connections take."""

    budget: Budget

    def connect_at_once(
        self, connection: Connection, pid: int | None, parent: Ruling | None, grant: Grant | None
    ) -> ConnectRuling | None: ...

    async def connect(
        self,
        connection: Connection,
        pid: int | None,
        parent: Ruling | None,
        grant: Grant | None,
        app_call: ApplicationCall,
    ) -> ConnectRuling: ...


class Notices:
    """Passes each of one session's notices on once."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._said: set[str] = set()

    def __call__(self, notice: str) -> None:
        if notice not in self._said and len(self._said) < MOST_NOTICES:
            self._said.add(notice)
            self._notify(notice)


class Caller(Struct, frozen=True, kw_only=True):
    grant: Grant | None
    app_call: ApplicationCall
    notify: Callable[[str], None]
    """Takes a line to show if the command fails."""
    refused: Callable[[ConnectRuling], None]
    while_alive: Callable[[], AbstractContextManager[object]]
    """A scope that is cancelled when the caller ends, so that its question is withdrawn."""
    pid: int | None = None
    ruling: Ruling | None = None
    """The exec of the program, if that is known."""

    def connection(self, host: str, port: int) -> Connection:
        return Connection(host, port, self.ruling.request if self.ruling else None)
