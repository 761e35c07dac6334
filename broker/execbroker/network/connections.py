"""The life of a connection: its ruling, the dial, the relay and the record of its end."""

from __future__ import annotations

import errno
import fcntl
import os
import socket
import sys
import termios
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial

import anyio
from msgspec import Struct, field

from ..base.hostnames import canonical, join_port
from ..base.text import printable
from ..decision.connections import ConnectRuling
from ..decision.recorder import Recorder
from ..errors import BrokerError
from ..policy.host_rules import LOCALHOST
from ..policy.source import PolicySource
from ..setup import Setup
from ..wire.budget import OverLimit, Share, require_reserve
from .accepting import reset
from .caller import Caller, Requests
from .dial import DialError, Dialler, denying_rule
from .proxy import Proxy
from .relay import Link, Relay

DRAIN_SECONDS = 5
"""How long the end of a session waits for what its commands sent to be passed on."""
_THIS_MACHINE = {*LOCALHOST, "0.0.0.0", "::"}
_WITHDRAWN = "the rules no longer allow it"

Opener = Callable[[], Awaitable[socket.socket]]


class _Open(Struct, eq=False):
    """A connection, from the moment that it is taken on."""

    caller: Caller | None = None
    """None if it stays within the session, or comes in by an exposed port."""
    ruling: ConnectRuling | None = None
    approved: dict[str, bool] = field(default_factory=dict)
    """Each name that it was allowed under, and whether that took more than a rule."""
    checked: set[str] = field(default_factory=set)
    """The addresses that were held against the rules which deny. A proxy's is not one."""
    client: socket.socket | None = None
    server: socket.socket | None = None
    link: Link | None = None
    failure: str = ""
    explained: bool = False
    """Whether a notice has said why it fails."""
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class Connections:
    """The open connections of one session."""

    def __init__(self, setup: Setup, requests: Requests, recorder: Recorder) -> None:
        self._setup = setup
        self._requests = requests
        self._recorder = recorder
        self._relay = Relay()
        self._open: set[_Open] = set()

    @cached_property
    def _dialler(self) -> Dialler:
        network = self._setup.settings.network
        try:
            pins = {canonical(name): canonical(to) for name, to in network.resolve.items()}
            return Dialler(pins, Proxy.choose(network.proxy, os.environ))
        except ValueError as error:
            raise DialError(str(error)) from None

    async def carry(
        self,
        caller: Caller,
        host: str,
        port: int,
        ruling: ConnectRuling | None,
        client: socket.socket | Opener,
        refuse: Callable[[int], None] | None = None,
    ) -> None:
        """Take a connection out of the sandbox. `ruling` is given if it has been made already.

        With `refuse`, the client waits in its `connect` until the server has answered, and that
        function gets the errno if none does. Without it, the client is connected first, and any
        failure reaches it as a reset.
        """
        entry, share = _Open(caller, ruling), None
        if isinstance(client, socket.socket):
            entry.client = client
        self._open.add(entry)
        try:
            with entry.scope:
                share = Share(self._requests.budget, 2, 0)
                if ruling is not None:
                    entry.approved[host] = False
                if refuse is None:
                    await self._take_client(entry, client)
                ruling = entry.ruling = ruling or await self._rule(caller, host, port)
                if ruling is None or not ruling.allowed:
                    return
                entry.approved[host] = _took_more_than_a_rule(ruling)
                # The rules may have been reloaded while its question was open.
                if entry.approved[host] and not _still_allowed(entry, self._setup.policy):
                    raise DialError(_WITHDRAWN)
                entry.server = await self._dial(entry, caller, ruling)
                require_reserve(entry.server.fileno())
                entry.link = Link(await self._take_client(entry, client), entry.server, host)
                await self._relay.carry(entry.link, partial(self._allows, entry, caller, port))
                entry.failure = entry.link.failure
        except (DialError, BrokerError, OSError) as error:
            entry.failure = getattr(error, "strerror", None) or str(error)
            if refuse is not None:
                refuse(_errno_for(error))
        finally:
            self._finish(entry, share)
            if entry.failure and not entry.explained:
                target = join_port(host, port)
                caller.notify(printable(f"the connection to {target} failed: {entry.failure}"))
                if entry.ruling is None:
                    self._recorder.note("fault", pid=caller.pid, reason=entry.failure)

    async def join(self, client: socket.socket | Opener, server: Opener) -> None:
        """Relay to a listener in the session's sandbox. That is neither judged nor recorded."""
        entry, share = _Open(), None
        if isinstance(client, socket.socket):
            entry.client = client
        self._open.add(entry)
        try:
            with suppress(OSError):
                share = Share(self._requests.budget, 2, 0)
                entry.server = await server()
                await self._relay.carry(Link(await self._take_client(entry, client), entry.server))
        finally:
            self._finish(entry, share)

    def rejudge(self, policy: PolicySource) -> None:
        """End each connection that `policy` would not allow. An answer that was given stands."""
        for entry in list(self._open):
            if not _still_allowed(entry, policy):
                entry.failure = _WITHDRAWN
                if entry.link is not None:
                    self._relay.cut(entry.link, _WITHDRAWN)
                entry.scope.cancel()

    async def drain(self, end_commands: Callable[[], None]) -> None:
        """A command can exit as soon as it has written, so let its last bytes reach the server."""
        await anyio.lowlevel.checkpoint()  # A connection that was just accepted has yet to start.
        if not self._open:
            return
        end_commands()
        with anyio.move_on_after(DRAIN_SECONDS):
            while any(map(_has_more_to_send, self._open)):
                await anyio.sleep(0.002)
        for entry in filter(_has_more_to_send, self._open):
            entry.failure = "the session ended before the server had taken all that was sent"

    def close(self) -> None:
        self._relay.close()

    async def _take_client(self, entry: _Open, client: socket.socket | Opener) -> socket.socket:
        if entry.client is None:
            assert callable(client)
            entry.client = await client()
        require_reserve(entry.client.fileno())
        return entry.client

    async def _rule(self, caller: Caller, host: str, port: int) -> ConnectRuling | None:
        """None if the caller ended while it waited."""
        asked = (caller.connection(host, port), caller.pid, caller.ruling, caller.grant)
        if (ruling := self._requests.connect_at_once(*asked)) is None:
            with caller.while_alive():
                ruling = await self._requests.connect(*asked, caller.host_call)
        if ruling is not None and not ruling.allowed:
            caller.refused(ruling)
        return ruling

    async def _dial(self, entry: _Open, caller: Caller, ruling: ConnectRuling) -> socket.socket:
        policy, port = self._setup.policy, ruling.connection.port

        def denied(address: str) -> str | None:
            entry.checked.add(address)
            return policy.denies_address(address, port)

        return await self._dialler.dial(
            ruling.connection.host,
            port,
            exact=ruling.verdict.exact,
            named=lambda address: policy.names_address(address, port, caller.grant),
            denied=denied,
        )

    async def _allows(self, entry: _Open, caller: Caller, port: int, name: str) -> bool:
        """Whether the client may greet the server as `name`, which is not the host it dialled."""
        if name in _THIS_MACHINE and not _THIS_MACHINE.isdisjoint(entry.approved):
            return True
        if (ruling := await self._rule(caller, name, port)) is None or not ruling.allowed:
            entry.explained = True
            return False
        self._recorder.disconnect(ruling, 0, 0)  # The bytes count under the first name.
        entry.approved[name] = _took_more_than_a_rule(ruling)
        return True

    def _finish(self, entry: _Open, share: Share | None) -> None:
        self._open.discard(entry)
        for sock in (entry.client, entry.server):
            if sock is not None and sock.fileno() >= 0:
                reset(sock)
        if share is not None:
            share.release()
        if entry.ruling is not None and entry.ruling.allowed:
            link = entry.link
            failure = entry.failure or ("" if link else "it was given up before it was made")
            sent, received = (link.sent, link.received) if link else (0, 0)
            self._recorder.disconnect(entry.ruling, sent, received, failure)


def _still_allowed(entry: _Open, policy: PolicySource) -> bool:
    if entry.caller is None or entry.ruling is None:
        return True
    port = entry.ruling.connection.port
    for name, approved in entry.approved.items():
        verdict = policy.judge_host(entry.caller.connection(name, port), entry.caller.grant)
        action = verdict.action if verdict else "ask"
        if action == "deny" or (action == "ask" and not approved):
            return False
    with suppress(OSError):  # The server may have gone.
        if entry.server is not None and (peer := entry.server.getpeername()[0]) in entry.checked:
            return not denying_rule(peer, lambda address: policy.denies_address(address, port))
    return True


def _took_more_than_a_rule(ruling: ConnectRuling) -> bool:
    return ruling.approval is not None or ruling.verdict.decided_by != "rule"


def _errno_for(error: Exception) -> int:
    if isinstance(error, OverLimit):
        return errno.ENOBUFS
    cause = error.__context__ if isinstance(error, DialError) else error
    number = cause.errno if isinstance(cause, OSError) else None
    known = (errno.ECONNREFUSED, errno.ETIMEDOUT, errno.EHOSTUNREACH)
    return number if number is not None and number in known else errno.ENETUNREACH


def _has_more_to_send(entry: _Open) -> bool:
    """Whether the server has yet to get all that the client wrote before it ended."""
    if entry.ruling is None or entry.client is None or (entry.link and entry.link.closed):
        return False
    try:
        if entry.link is None:
            return any(fcntl.ioctl(entry.client, termios.FIONREAD, bytes(4)))
        unsent = fcntl.ioctl(entry.link.up.sink, termios.TIOCOUTQ, bytes(4))
        # The end of the stream counts as a byte, and its acknowledgement may be delayed.
        return not entry.link.up.ended or int.from_bytes(unsent, sys.byteorder) > 1
    except (OSError, ValueError):  # The relay's thread has just closed it.
        return False
