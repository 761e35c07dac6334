"""The life of a connection: its ruling, the dial, the relay and the record of its end.

A connection has two halves, the client's socket and the server's. They come in either order, and
the relay takes over once both are there. Only a step that must wait gets a task, which would
otherwise cost a short connection more than all the rest. A connection to an opened host has only
the client's half here, and goes on in `http`.
"""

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
from importlib import import_module
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct, field

from ..base.hostnames import canonical, join_port
from ..base.tasks import race
from ..base.text import printable
from ..base.threads import off_loop
from ..decision.connections import ConnectRuling
from ..errors import BrokerError
from ..escalation.context import Context
from ..model import Connection
from ..policy.hosts.rules import LOCALHOST
from ..policy.source import PolicySource
from ..secrets.masking import mask_text
from ..wire.budget import OverLimit, Share, require_reserve
from .accepting import Accepted, Work, reset
from .addresses import DialError
from .caller import Caller, Requests
from .dial import Dialler, Opener, denying_rule, opened
from .proxies.address import Proxy
from .redirect import GIVEN_UP, Held
from .relay import Link, Relay

if TYPE_CHECKING:
    from .http.link import OpenedLink
    from .proxies.clients import Proxied

    Client = Accepted | Held | Proxied

MOST_OPENED = 512  # Each has a thread.
DRAIN_SECONDS = 5
"""How long the end of a session waits for what its commands sent to be passed on."""
_THIS_MACHINE = {*LOCALHOST, "0.0.0.0", "::"}
_WITHDRAWN = "the rules no longer allow it"

Server = socket.socket | None
"""None stands for an opened host, which is dialled only when a request to it is allowed."""
LateServer = Callable[[], Awaitable[Server]]
Rival = Callable[[], Awaitable[Opener]]
"""Waits for a server in the sandbox, which gets a connection whose question is still open."""


class _Over(Exception):
    """The ruling is a denial, or the caller or the conversation has ended. No more needs saying."""


class _Open(Struct, eq=False):
    """A connection, from the moment that it is taken on."""

    source: Client
    caller: Caller | None = None
    """None if it stays within the session, or comes in by an exposed port."""
    connection: Connection | None = None
    ruling: ConnectRuling | None = None
    approved: dict[str, bool] = field(default_factory=dict)
    """Each name that it was allowed under, and whether that took more than a rule."""
    checked: set[str] = field(default_factory=set)
    """The addresses that were held against the rules which deny. A proxy's is not one."""
    share: Share | None = None
    client: socket.socket | None = None
    server: socket.socket | None = None
    link: Link | None = None
    opened: OpenedLink | None = None
    waiting: anyio.CancelScope | None = None
    """Set while a task works for it."""
    failure: str = ""
    explained: bool = False
    """Whether a notice has said why it fails."""
    rival: Rival | None = None


class Connections:
    """The open connections of one session."""

    def __init__(self, context: Context, requests: Requests) -> None:
        self._context = context
        self._setup = context.setup
        self._requests = requests
        self._recorder = context.recorder
        self._start = context.start
        self._relay = Relay(context.start, self._link_changed)
        self._open: set[_Open] = set()
        self._linked: dict[Link, _Open] = {}
        self._opened_count = 0

    @cached_property
    def _dialler(self) -> Dialler:
        network = self._setup.settings.network
        try:
            pins = {canonical(name): canonical(to) for name, to in network.resolve.items()}
            plain, other = (Proxy.choose(network.proxy, os.environ, port) for port in (80, 443))
        except ValueError as error:
            raise DialError(str(error)) from None
        return Dialler(self._start, pins, lambda port: plain if port == 80 else other)

    def carry(
        self,
        caller: Caller,
        connection: Connection,
        ruling: ConnectRuling | None,
        client: Client,
        rival: Rival | None = None,
    ) -> None:
        """Take a connection out of the sandbox. `ruling` is given if it has been made already."""
        entry = _Open(client, caller, connection, ruling, rival=rival)
        self._begin(entry, partial(self._rule_and_dial, entry, caller, connection))

    def join(self, client: Client, server: Opener) -> None:
        """Relay to a listener in the session's sandbox. That is neither judged nor recorded."""
        self._begin(_Open(client), lambda: server)

    def rejudge(self, policy: PolicySource) -> None:
        """End each connection that `policy` would not allow. An answer that was given stands."""
        for entry in list(self._open):
            if not _still_allowed(entry, policy):
                self._end(entry, DialError(_WITHDRAWN))

    async def drain(self, end_commands: Callable[[], None]) -> None:
        """A command can exit as soon as it has written, so let its last bytes reach the server."""
        await anyio.lowlevel.checkpoint()  # A connection that was just accepted has yet to start.
        if not self._open:
            return
        end_commands()
        dialler: Dialler | None = vars(self).get("_dialler")  # Making one can fail.
        with anyio.move_on_after(DRAIN_SECONDS):
            while any(map(_has_more_to_send, self._open)) or (dialler and dialler.is_sending):
                await anyio.sleep(0.002)
        for entry in filter(_has_more_to_send, self._open):
            entry.failure = "the session ended before the server had taken all that was sent"

    def close(self) -> None:
        """Call this once the session's workers have ended."""
        self._relay.close()
        for entry in list(self._open):
            entry.waiting = None
            self._end(entry)

    def _begin(self, entry: _Open, reach: Callable[[], Server | LateServer]) -> None:
        self._open.add(entry)
        if isinstance(entry.source, Accepted):
            entry.client = entry.source.sock
        try:
            entry.share = Share(self._requests.budget, 2, 0)
            if not entry.source.waits:
                entry.source.fetch(partial(self._take_client, entry))
            if entry not in self._open:
                return
            if callable(server := reach()):
                self._wait(entry, entry.source.defer, partial(self._await_server, entry, server))
            else:
                self._take_server(entry, server)
        except Exception as error:
            self._end(entry, error)

    def _wait(self, entry: _Open, start: Callable[[Work], None], work: Work) -> None:
        """Do `work` in a task. Unless it returns, the connection ends."""
        scope = anyio.CancelScope()

        async def attend() -> None:
            done, failure = False, None
            try:
                with scope:
                    await work()
                    done = not scope.cancel_called
            except Exception as error:
                failure = error
            finally:
                if entry.waiting is scope:
                    entry.waiting = None
                if not done:
                    self._end(entry, failure)

        start(attend)
        entry.waiting = scope

    def _rule_and_dial(
        self, entry: _Open, caller: Caller, connection: Connection
    ) -> Server | LateServer:
        if entry.ruling is None:
            entry.ruling = self._requests.connect_at_once(connection, caller)
        if entry.ruling is None:
            return partial(self._ask_and_dial, entry, caller, connection)
        return self._dial(entry, caller, entry.ruling)

    async def _ask_and_dial(self, entry: _Open, caller: Caller, connection: Connection) -> Server:
        ask = partial(self._ask, caller, connection)
        found: ConnectRuling | Opener | None
        if entry.rival is None:
            found = await ask()
        else:
            found = await race(ask, partial(self._give_way, entry.rival, connection))
        if callable(found):
            entry.caller = entry.connection = None
            return await found()
        entry.ruling = found
        if entry.ruling is None:
            raise _Over
        server = self._dial(entry, caller, entry.ruling)
        return server and await opened(server)

    async def _give_way(self, rival: Rival, connection: Connection) -> Opener:
        server, target = await rival(), (connection.host, connection.port)
        await self._context.asking().forget_hosts(lambda *asked: asked == target)
        return server

    async def _ask(self, caller: Caller, connection: Connection) -> ConnectRuling | None:
        """None if the caller ended while it waited."""
        ruling = None
        with caller.while_alive():
            ruling = await self._requests.connect(connection, caller)
        return ruling

    def _dial(self, entry: _Open, caller: Caller, ruling: ConnectRuling) -> Server | Opener:
        if not ruling.allowed:
            raise _Over
        host = ruling.connection.host
        entry.approved[host] = _took_more_than_a_rule(ruling)
        # The rules may have been reloaded while its question was open.
        if entry.approved[host] and not _still_allowed(entry, self._setup.policy):
            raise DialError(_WITHDRAWN)
        if ruling.verdict.opened:
            return None
        return self._dial_server(entry, caller, ruling.connection, ruling.verdict.exact)

    def _dial_server(
        self, entry: _Open, caller: Caller, connection: Connection, exact: bool
    ) -> socket.socket | Opener:
        policy, host, port = self._setup.policy, connection.host, connection.port

        def denied(address: str) -> str | None:
            entry.checked.add(address)
            return policy.denies_address(address, port)

        def failed(cause: str) -> None:
            entry.failure = entry.failure or cause

        return self._dialler.dial(
            host,
            port,
            exact=exact,
            named=lambda address: policy.names_address(address, port, caller.grant, host=host),
            denied=denied,
            failed=failed,
        )

    async def _await_server(self, entry: _Open, server: LateServer) -> None:
        entry.server = await server()
        await anyio.lowlevel.checkpoint_if_cancelled()
        entry.waiting = None
        self._take_server(entry, entry.server)

    def _take_server(self, entry: _Open, server: Server) -> None:
        if server is not None:
            entry.server = server
            require_reserve(server.fileno())
        if entry.source.waits:
            entry.source.fetch(partial(self._take_client, entry))
        else:
            self._link(entry)

    def _take_client(self, entry: _Open, client: socket.socket | Exception) -> None:
        if isinstance(client, Exception):
            self._end(entry, client)
        elif entry not in self._open:
            reset(client)
        else:
            entry.client = client
            try:
                require_reserve(client.fileno())
                self._link(entry)
            except Exception as error:
                self._end(entry, error)

    def _link(self, entry: _Open) -> None:
        if entry.client is None or entry.waiting is not None:
            return
        if entry.approved and entry.ruling and entry.ruling.verdict.opened:
            self._wait(entry, self._start, partial(self._converse, entry))
        elif entry.server is not None:
            host = entry.connection.host if entry.connection else None
            entry.link = Link(entry.client, entry.server, host)
            self._linked[entry.link] = entry
            self._relay.add(entry.link)

    async def _converse(self, entry: _Open) -> None:
        if "execbroker.network.http.link" not in sys.modules:
            await off_loop(import_module, "execbroker.network.http.link")
        from .http.desk import Desk
        from .http.link import OpenedLink

        caller, ruling = entry.caller, entry.ruling
        assert caller and ruling and entry.client and entry.share
        if self._opened_count >= MOST_OPENED:
            raise OverLimit(f"a session may have {MOST_OPENED} connections to opened hosts at once")
        entry.share.resize(3, 0)

        async def dial(exact: bool) -> socket.socket:
            entry.server = await opened(self._dial_server(entry, caller, ruling.connection, exact))
            return entry.server

        desk = Desk(self._context, self._requests, caller, ruling, dial)
        entry.opened = link = OpenedLink(entry.client, desk)
        self._opened_count += 1
        try:
            await link.serve()
        finally:
            self._opened_count -= 1
            if link.failure and not entry.failure:
                entry.failure, entry.explained = link.failure, link.explained
        raise _Over

    def _link_changed(self, link: Link) -> None:
        if (entry := self._linked.get(link)) is None:
            return
        if link.closed:
            self._end(entry)
        else:
            self._wait(entry, self._start, partial(self._settle, entry, link))

    async def _settle(self, entry: _Open, link: Link) -> None:
        for name in link.doubts:
            if not await self._allows(entry, name):
                entry.explained = True
                raise DialError(f"the client then asked for {name}, which is not allowed")
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._relay.go_on(link)

    async def _allows(self, entry: _Open, name: str) -> bool:
        """Whether the client may greet the server as `name`, which is not the host it dialled."""
        assert entry.caller is not None and entry.connection is not None
        if name in _THIS_MACHINE and not _THIS_MACHINE.isdisjoint(entry.approved):
            return True
        caller, other = entry.caller, entry.caller.connection(name, entry.connection.port)
        ruling = self._requests.connect_at_once(other, caller) or await self._ask(caller, other)
        if ruling is None or not ruling.allowed:
            return False
        self._recorder.disconnect(ruling, 0, 0)  # The bytes count under the first name.
        if ruling.verdict.opened:
            raise DialError(f"the client then asked for {name}, whose requests must be judged")
        entry.approved[name] = _took_more_than_a_rule(ruling)
        return True

    def _end(self, entry: _Open, error: Exception | None = None) -> None:
        """End the connection, or if a task works for it, have that task end it."""
        if entry not in self._open:
            return
        if error is not None and not isinstance(error, _Over):
            entry.failure = entry.failure or _cause(error)
            entry.source.refuse(_errno_for(error))
        if link := entry.link:
            self._relay.cut(link)
        if entry.waiting is not None:
            entry.waiting.cancel()
            return
        self._open.remove(entry)
        entry.source.refuse()
        if link:
            del self._linked[link]
            entry.failure = entry.failure or link.failure
        else:
            for sock in filter(None, (entry.client, entry.server)):
                reset(sock)
        if entry.share is not None:
            entry.share.release()
        self._report(entry)

    def _report(self, entry: _Open) -> None:
        caller, connection, ruling = entry.caller, entry.connection, entry.ruling
        link = entry.link or entry.opened
        if ruling is not None and ruling.allowed and link:
            self._recorder.disconnect(ruling, link.sent, link.received, entry.failure, link.ended)
        elif ruling is not None and ruling.allowed:
            self._recorder.disconnect(ruling, 0, 0, entry.failure or GIVEN_UP)
        if caller and connection and entry.failure and not entry.explained:
            if ruling is None:
                self._recorder.note("fault", pid=caller.pid, reason=entry.failure)
            target = join_port(connection.host, connection.port)
            try:
                caller.notify(printable(f"the connection to {target} failed: {entry.failure}"))
            except Exception as error:  # The application's fault must not reach other connections.
                self._recorder.note("fault", reason=mask_text(_cause(error)))


def _cause(error: Exception) -> str:
    if isinstance(error, DialError | BrokerError | OSError):
        return getattr(error, "strerror", None) or str(error)
    return f"{type(error).__name__}: {error}"


def _still_allowed(entry: _Open, policy: PolicySource) -> bool:
    if entry.caller is None or entry.ruling is None:
        return True
    port = entry.ruling.connection.port
    for name, approved in entry.approved.items():
        verdict = policy.judge_host(entry.caller.connection(name, port), entry.caller.grant)
        action = verdict.action if verdict else "ask"
        needs_more = (action == "ask" and not approved) or (verdict and verdict.opened)
        # On a connection that is opened already, each request is judged as it comes.
        if action == "deny" or (needs_more and not entry.ruling.verdict.opened):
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
    if entry.opened is not None:
        return entry.opened.has_more_to_send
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
