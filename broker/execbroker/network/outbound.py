"""Where a command's lookup or connection goes: nowhere, to the session's sandbox, or out."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from ipaddress import ip_network
from typing import TYPE_CHECKING

import anyio

from ..base.hostnames import as_address, canonical, join_port, split_port
from ..base.text import printable
from ..base.threads import off_loop
from ..keeper.held import HeldCall
from ..keeper.places import Place
from ..model import Grant
from ..policy.hosts.rules import LOCALHOST
from ..setup import Setup
from ..wire.budget import OverLimit, Share
from . import dns
from .accepting import Accepted, reset
from .caller import Caller, Requests
from .redirect import Held
from .sandbox_side import Inside
from .sockets import Endpoint, is_loopback, listening_on_machine

if TYPE_CHECKING:
    from .connections import Connections, Rival
    from .dial import Opener
    from .proxies.clients import Proxied

_OWN_ADDRESS = str(dns.MADE_UP[1])
_USUAL_PORTS = frozenset({22, 80, 443})  # Without the tracer, only these can show a refusal.
_FRESH = 0.25  # seconds for which a list of the machine's listeners is used again


class Outbound:
    def __init__(
        self,
        setup: Setup,
        requests: Requests,
        connections: Callable[[], Connections],
        insides: dict[Place, Inside],
        exposed_ports: set[int],
        opened_ports: Callable[[], dict[int, Inside]],
    ) -> None:
        self._setup = setup
        self._requests = requests
        self._connections = connections
        self._insides = insides
        self._exposed_ports, self._opened_ports = exposed_ports, opened_ports
        self._names = dns.NameTable()
        self._machine: tuple[float, set[int]] = (float("-inf"), set())

    @cached_property
    def _proxies(self) -> set[Endpoint]:
        from .proxies.address import known_proxies

        return known_proxies(self._setup.settings.network.proxy, os.environ)

    def _proxy_ports(self, host: str) -> set[int]:
        return {port for name, port in self._proxies if name == host}

    async def answer(self, inside: Inside, query: bytes) -> bytes | None:
        """Denied names resolve too, so that the refusal can name the program and the port."""
        asked: dict[str, str] = {}

        def address_of(name: str) -> str | None:
            if name.rpartition(".")[2] == "localhost":
                return "127.0.0.1"
            if name.rpartition(".")[2] == "invalid" or name == socket.gethostname().lower():
                return None
            return asked.setdefault(name, self._names.address_of(name))

        reply = dns.answer(query, address_of)
        if inside.untraced is not None:
            for name, address in asked.items():
                await self._listen_for(inside, name, address)
        return reply

    async def _listen_for(self, inside: Inside, name: str, address: str) -> None:
        assert inside.untraced is not None
        ports = self._setup.policy.ports(name, inside.place.grant) | self._proxy_ports(name)
        for port in ports | _USUAL_PORTS:
            try:
                await inside.sockets.add_address()
                await inside.untraced.listen_for_name(address, port)
            except (OSError, OverLimit) as error:
                if port in ports:
                    cause = getattr(error, "strerror", None) or error
                    inside.notify(f"{name}:{port} cannot be reached without the tracer: {cause}")

    async def listen_ahead(self, inside: Inside) -> None:
        """Without the tracer, listen for what a client reaches with no lookup."""
        assert inside.untraced is not None
        grant, untraced = inside.place.grant, inside.untraced
        for addresses, ports in self._setup.policy.addresses(grant):
            await untraced.listen_in(addresses, ports)
        for host, port in self._proxies:
            if address := as_address(host):
                await untraced.listen_in(ip_network(address), [port])
        local = set(self._setup.policy.local_ports(grant)) | self._proxy_ports("localhost")
        if (session := self._session_for(inside)) is None:
            local -= self._exposed_ports  # A command is expected to listen there.
        else:
            local |= {
                port for port in await session.sockets.listening() if self._shares(grant, port)
            }
        for port in local:
            await untraced.listen_at("127.0.0.1", port)
            with suppress(OSError):  # The kernel may have no IPv6.
                await untraced.listen_at("::1", port)

    def accepted(self, inside: Inside, client: socket.socket, at: Endpoint) -> None:
        """A connection from an unknown program."""
        if (caller := inside.unknown_caller()) is None:
            client.close()
        elif inside.place.fresh and is_loopback(at[0]):
            inside.start(self._accepted_locally, inside, caller, client, at)
        else:
            self._carry_accepted(inside, caller, client, at)

    async def _accepted_locally(
        self, inside: Inside, caller: Caller, client: socket.socket, at: Endpoint
    ) -> None:
        if server := await self._in_session(inside, at[1]):
            self._connections().join(Accepted(client, inside.start), server)
        else:
            self._carry_accepted(inside, caller, client, at)

    def _carry_accepted(
        self, inside: Inside, caller: Caller, client: socket.socket, at: Endpoint
    ) -> None:
        if (target := (self._host(at[0]), at[1])) in self._proxies:
            inside.start(self._as_proxy, inside, caller, target, client)
        else:
            accepted = Accepted(client, inside.start)
            self._connections().carry(caller, caller.connection(*target), None, accepted)

    async def _as_proxy(
        self, inside: Inside, caller: Caller, proxy: Endpoint, client: socket.socket | Exception
    ) -> None:
        from .proxies import clients

        def carry(host: str, port: int, source: Accepted | Proxied) -> None:
            connection = caller.connection(self._host(host), port)
            self._connections().carry(caller, connection, None, source)

        def failed(cause: str) -> None:
            caller.notify(printable(f"a client of the proxy {join_port(*proxy)} failed: {cause}"))

        if isinstance(client, Exception):
            return
        try:
            share = Share(self._requests.budget, 3, 0)
        except OverLimit as error:
            reset(client)
            return failed(str(error))
        try:
            await clients.answer(client, proxy[0], inside.start, carry, failed)
        finally:
            share.release()

    def stopped(self, inside: Inside, caller: Caller, call: HeldCall) -> None:
        """A traced program is held at `connect`."""
        (address,), (port, _, certain) = call.strings, call.numbers
        if address == _OWN_ADDRESS:
            call.reply()
        elif not is_loopback(address):
            self._take(inside, caller, call, errno.ENETUNREACH)
        elif certain and not inside.place.fresh and self._allowed(caller, address, port):
            self._take(inside, caller, call, errno.ECONNREFUSED)
        else:
            call.defer(partial(self._to_loopback, inside, caller, call), errno.ECONNREFUSED)

    async def _to_loopback(self, inside: Inside, caller: Caller, call: HeldCall) -> None:
        """A try at a port where nothing listens at all, as a test's wait makes, is not recorded."""
        (address,), (port, _, certain) = call.strings, call.numbers
        if not certain and port in await inside.sockets.listening():
            call.reply()
        elif server := await self._in_session(inside, port):
            self._connections().join(Held(call, inside.steering, errno.ECONNREFUSED, True), server)
        elif self._allowed(caller, address, port):
            self._take(inside, caller, call, errno.ECONNREFUSED)
        elif await self._on_machine(inside, port):
            self._take(inside, caller, call, errno.ECONNREFUSED, partial(_own_server, inside, port))
        else:
            call.reply()

    def _take(
        self,
        inside: Inside,
        caller: Caller,
        call: HeldCall,
        refusal: int,
        rival: Rival | None = None,
    ) -> None:
        (address,), (port, blocks, _) = call.strings, call.numbers
        if (target := (self._host(address), port)) in self._proxies:
            answer = partial(inside.start, self._as_proxy, inside, caller, target)
            Held(call, inside.steering, refusal, False).fetch(answer)
            return
        connection = caller.connection(*target)
        ruling = self._requests.connect_at_once(connection, caller)
        if ruling is not None and not ruling.allowed:
            call.reply(refusal)
            return
        # To hold a non-blocking connect is to freeze its event loop, so only a local dial may.
        waits = bool(blocks) or (ruling is not None and is_loopback(address))
        client = Held(call, inside.steering, refusal, waits)
        self._connections().carry(caller, connection, ruling, client, rival)

    def _host(self, address: str) -> str:
        if address in LOCALHOST:
            return "localhost"
        return self._names.name_of(address) or canonical(address)

    def _allowed(self, caller: Caller, address: str, port: int) -> bool:
        if (target := (self._host(address), port)) in self._proxies:
            return True
        verdict = self._setup.policy.judge_host(caller.connection(*target), caller.grant)
        return verdict is not None and verdict.action == "allow"

    async def _on_machine(self, inside: Inside, port: int) -> bool:
        """Whether a server outside has this port. One in a sandbox for one command counts too.

        The session's own ports do not, which stay open for a moment after their server has gone.
        """
        if holder := (own := self._opened_ports()).get(port):
            return holder is not inside and holder.place.fresh
        # A server that has just gone must not cause a question, so a yes is looked up anew.
        if port in self._machine[1] or anyio.current_time() > self._machine[0] + _FRESH:
            found = await off_loop(listening_on_machine)
            self._machine = anyio.current_time(), found.keys() - own - self._opened_ports().keys()
        return port in self._machine[1]

    def _session_for(self, inside: Inside) -> Inside | None:
        """The session's own sandbox, if `inside` is another."""
        others = self._insides.values() if inside.place.fresh else ()
        return next((other for other in others if not other.place.fresh), None)

    def _shares(self, grant: Grant | None, port: int) -> bool:
        """Whether a command in a sandbox of its own may reach this port of the session's.

        If its grant names the port, it means the machine's, and the session must not pose as that.
        """
        hosts = [split_port(each) for each in grant.hosts] if grant else []
        if any(host.lower() in LOCALHOST and named == port for host, named in hosts):
            return False
        return bool(hosts) or port in self._exposed_ports

    async def _in_session(self, inside: Inside, port: int) -> Opener | None:
        session = self._session_for(inside)
        if session is not None and self._shares(inside.place.grant, port):
            with suppress(OSError):
                if address := (await session.sockets.listening()).get(port):
                    return partial(session.sockets.connect, address, port)
        return None


async def _own_server(inside: Inside, port: int) -> Opener:
    """Wait until a command listens at this port. Its clients may have been a moment early."""
    while True:
        await anyio.sleep(_FRESH)
        with suppress(OSError):
            if address := (await inside.sockets.listening()).get(port):
                return partial(inside.sockets.connect, address, port)
