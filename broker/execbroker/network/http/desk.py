"""What an opened connection needs from its session. The coroutines run on the event loop."""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ...base.text import printable
from ...decision.connections import ConnectRuling
from ...decision.requests import RequestRuling
from ...escalation.context import Context
from ...traffic import HostRequest
from ..caller import Caller, Requests
from .channel import Cut
from .head import Headers


class Permit(NamedTuple):
    """An allowed request as it is to be sent, with real credentials in it."""

    ruling: RequestRuling
    headers: Headers
    target: bytes


class Desk:
    """`dial` connects to the server. Its argument is the `exact` of the request's verdict."""

    def __init__(
        self,
        context: Context,
        requests: Requests,
        caller: Caller,
        ruling: ConnectRuling,
        dial: Callable[[bool], Awaitable[socket.socket]],
    ) -> None:
        self._policy, self._keyring = context.setup.policy, context.keyring
        self._requests, self._caller, self._seq = requests, caller, ruling.seq
        self.connection = ruling.connection
        self.dial = dial
        self.authority_came_late = context.places.certificates.came_late

    async def judge(
        self, request: HostRequest, headers: Headers, on_wait: Callable[[], None]
    ) -> RequestRuling:
        """The recorded ruling. Raises `Cut` if the caller ends while it waits for one."""
        caller, requests = self._caller, self._requests
        if spent := self._keyring.spent_by(request, headers, caller.grant):
            request = replace(request, credentials=spent)
        if ruling := requests.request_at_once(request, caller, self._seq):
            return ruling
        on_wait()
        with caller.while_alive():
            return await requests.request(request, caller, self._seq)
        raise Cut

    async def permit(self, ruling: RequestRuling, headers: Headers, target: bytes) -> Permit:
        """Raises `BrokerError` if a credential's value cannot be had."""
        if ruling.request.credentials:
            headers, target = await self._keyring.swap(ruling.request, headers, target)
        return Permit(ruling, headers, target)

    async def refuse(self, request: HostRequest, cause: str) -> RequestRuling:
        return self._requests.refuse_request(request, self._caller, self._seq, cause)

    async def unauthorized(self, request: HostRequest, headers: Headers) -> None:
        if line := self._keyring.unauthorized(request, headers):
            await self.tell(line)

    async def tell(self, line: str) -> None:
        """The user sees `line` if the command fails."""
        self._caller.notify(printable(line))

    # A connection's thread calls these itself.

    def permit_by_rule(
        self, request: HostRequest, headers: Headers, target: bytes
    ) -> Permit | None:
        """None if the request needs the loop: for a credential, a question or a refusal."""
        if self._keyring.spent_by(request, headers, self._caller.grant):
            return None
        ruling = self._requests.request_by_rule(request, self._caller, self._seq)
        return None if ruling is None else Permit(ruling, headers, target)

    def is_limited(self) -> bool:
        return self._policy.limits(self.connection.host, self.connection.port)

    def opened_by(self) -> str:
        return self._policy.opens(self.connection.host, self.connection.port) or "a rule"

    def revealed(self) -> Mapping[bytes, bytes]:
        return self._keyring.revealed(self.connection.host)

    def authorities(self) -> tuple[str, ...]:
        return self._keyring.authorities(self.connection.host)
