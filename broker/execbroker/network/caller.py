"""Who makes a connection, and how it and its requests get their rulings."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from ..base.application_call import ApplicationCall
from ..decision.connections import ConnectRuling
from ..decision.requests import RequestRuling
from ..decision.routing import Ruling
from ..model import Connection, Grant
from ..traffic import HostRequest
from ..wire.budget import Budget


class Caller(Struct, frozen=True, kw_only=True):
    grant: Grant | None
    """That of the sandbox in which it runs."""
    app_call: ApplicationCall
    notify: Callable[[str], None]
    """Takes a line to show if the command fails."""
    refused: Callable[[ConnectRuling | RequestRuling], None]
    while_alive: Callable[[], AbstractContextManager[object]]
    """A scope that is cancelled when the caller ends, so that its question is withdrawn."""
    pid: int | None = None
    ruling: Ruling | None = None
    """The exec of the program, if that is known."""

    def connection(self, host: str, port: int) -> Connection:
        return Connection(host, port, self.ruling.request if self.ruling else None)


class Requests(Protocol):
    """The part of the session's request path that connections and their requests take."""

    budget: Budget

    def connect_at_once(self, connection: Connection, caller: Caller) -> ConnectRuling | None: ...

    async def connect(self, connection: Connection, caller: Caller) -> ConnectRuling: ...

    def request_by_rule(
        self, request: HostRequest, caller: Caller, connect: int | None
    ) -> RequestRuling | None: ...

    def request_at_once(
        self, request: HostRequest, caller: Caller, connect: int | None
    ) -> RequestRuling | None: ...

    async def request(
        self, request: HostRequest, caller: Caller, connect: int | None
    ) -> RequestRuling: ...

    def refuse_request(
        self, request: HostRequest, caller: Caller, connect: int | None, reason: str
    ) -> RequestRuling: ...
