"""Connecting to an allowed host from outside the sandbox, without blocking the loop."""

from __future__ import annotations

import errno
import os
import socket
import struct
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio

from ..base.tasks import Starter
from .addresses import DialError, GuardedAddress, Kind, classify, guard, unwrapped
from .proxies.address import Proxy

if TYPE_CHECKING:
    from .proxies.streams import Bridges

DIAL_SECONDS = 30.0
"""The longest that the lookup, the connection and a proxy's answer may take together."""
_HEAD_START = 0.25  # of each address over the next, so that a dead IPv6 route costs little
_LOOKUPS_AT_ONCE = 16

Resolver = Callable[[str], Awaitable[Sequence[str]]]
Opener = Callable[[], Awaitable[socket.socket]]
_Check = Callable[[Sequence[str]], list[str]]


class Dialler:
    """`pins` maps canonical names to addresses, which are dialled directly and unguarded."""

    def __init__(
        self,
        start: Starter,
        pins: Mapping[str, str] | None = None,
        proxy_for: Callable[[int], Proxy | None] = lambda port: None,
        resolver: Resolver | None = None,
    ) -> None:
        self._pins = pins or {}
        self._start = start
        self._proxy_for = proxy_for
        self._bridges: Bridges | None = None
        self._resolve = resolver or self._look_up
        self._lookups: anyio.CapacityLimiter | None = None

    def dial(
        self,
        host: str,
        port: int,
        *,
        exact: bool,
        named: Callable[[str], bool],
        denied: Callable[[str], str | None] = lambda address: None,
        failed: Callable[[str], None] = lambda cause: None,
    ) -> socket.socket | Opener:
        """A non-blocking socket that is connected to the canonical `host`, or a DialError.

        If that takes any waiting, the result is a function that must be awaited for the same.
        `exact` and `named` are those of `addresses.guard`. A name is looked up once, and only an
        address that passed the guard is dialled. A proxy gets the name, and looks it up itself.
        `denied` gives the rule, if any, that forbids an address whichever name leads to it.
        `failed` gets the cause if a connection through a proxy is reset later on.
        """

        def checked(found: Sequence[str]) -> list[str]:
            passed = guard(host, found, exact=exact, named=named, is_own=is_own)
            return _not_denied(host, passed, denied)

        try:
            if pinned := self._pins.get(host):
                server = _connect_in_turn(_not_denied(host, [pinned], denied), port)
            else:
                server = self._choose_way(host, port, checked, failed)
        except (GuardedAddress, OSError) as error:
            raise _explained(host, error) from None
        return server if isinstance(server, socket.socket) else partial(_in_time, host, server)

    @property
    def is_sending(self) -> bool:
        """Whether some client's last bytes are still on their way to a proxy."""
        return self._bridges is not None and self._bridges.sending > 0

    def _choose_way(
        self, host: str, port: int, checked: _Check, failed: Callable[[str], None]
    ) -> socket.socket | Opener:
        proxy = self._proxy_for(port)
        proxy = proxy if proxy and proxy.serves(host, port) else None
        if addresses := _without_lookup(host):
            addresses = checked(addresses)
            # A proxy would take these for its own loopback or its own link.
            if not proxy or classify(addresses[0]) not in (Kind.PUBLIC, Kind.PRIVATE):
                return _connect_in_turn(addresses, port)
        if proxy:
            return partial(self._through, proxy, host, port, checked, failed)
        return partial(self._by_name, host, port, checked)

    async def _addresses(self, host: str) -> Sequence[str]:
        return _without_lookup(host) or await self._resolve(host)

    async def _by_name(self, host: str, port: int, checked: _Check) -> socket.socket:
        return await _connect_to_any(checked(await self._addresses(host)), port)

    async def _through(
        self, proxy: Proxy, host: str, port: int, checked: _Check, failed: Callable[[str], None]
    ) -> socket.socket:
        from .proxies.streams import Bridges
        from .proxies.upstream import Passage

        async def to_proxy() -> socket.socket:
            pinned = self._pins.get(proxy.host)
            addresses = [pinned] if pinned else await self._addresses(proxy.host)
            return await _connect_to_any(addresses, proxy.port)

        async def directly() -> socket.socket:
            try:
                return await _in_time(host, partial(self._by_name, host, port, checked))
            except DialError as error:
                raise OSError(str(error)) from None

        self._bridges = self._bridges or Bridges(self._start)
        # Without the h of socks5h, the name is looked up on this machine.
        target = checked(await self._addresses(host))[0] if proxy.scheme == "socks5" else host
        passage = Passage(proxy, host, port, to_proxy, directly, self._bridges, failed)
        return await passage.open(target)

    async def _look_up(self, host: str) -> list[str]:
        # A limiter of our own keeps slow lookups from filling the application's pool of threads.
        self._lookups = self._lookups or anyio.CapacityLimiter(_LOOKUPS_AT_ONCE)
        found = await anyio.to_thread.run_sync(
            lambda: socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM),
            abandon_on_cancel=True,
            limiter=self._lookups,
        )
        return [str(entry[4][0]) for entry in found]


def denying_rule(address: str, denied: Callable[[str], str | None]) -> str | None:
    """A rule may deny the address as it is dialled, or the IPv4 address that it wraps."""
    return denied(address) or (denied(str(unwrapped(address))) if ":" in address else None)


def _not_denied(host: str, addresses: list[str], denied: Callable[[str], str | None]) -> list[str]:
    rules = {address: denying_rule(address, denied) for address in addresses}
    if passed := [address for address in addresses if not rules[address]]:
        return passed
    raise GuardedAddress(f"{host} resolves to {addresses[0]}, which {rules[addresses[0]]} denies")


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _without_lookup(host: str) -> list[str]:
    if host == "localhost":
        return ["127.0.0.1", "::1"]
    with suppress(OSError):
        socket.inet_pton(_family(host), host)
        return [host]
    return []


def is_own(address: str) -> bool:
    """Whether the kernel routes `address` to this machine itself. The question sends no packet."""
    rtm_newroute, rtm_getroute, nlm_f_request, rta_dst, rtn_local = 24, 26, 1, 1, 2
    family = _family(address)
    packed = socket.inet_pton(family, address)
    body = struct.pack("=BB10xHH", family, 8 * len(packed), 4 + len(packed), rta_dst) + packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("=IHH8x", 16 + len(body), rtm_getroute, nlm_f_request) + body)
        reply = kernel.recv(4096)
    # With no route to the address, the reply is an error message instead.
    return int.from_bytes(reply[4:6], sys.byteorder) == rtm_newroute and reply[23] == rtn_local


def _explained(host: str, error: GuardedAddress | OSError) -> DialError:
    if isinstance(error, GuardedAddress):
        return DialError(str(error))
    return DialError(f"cannot reach {host}: {error.strerror or error}")


async def _in_time(host: str, server: Opener) -> socket.socket:
    try:
        with anyio.move_on_after(DIAL_SECONDS):
            return await server()
    except (GuardedAddress, OSError) as error:
        raise _explained(host, error) from None
    raise DialError(f"cannot reach {host}: no answer in {DIAL_SECONDS:g} seconds")


def _connect_in_turn(addresses: Sequence[str], port: int) -> socket.socket | Opener:
    """Try each address once the last has failed. On loopback that seldom takes any waiting."""
    address, *rest = addresses
    sock = socket.socket(_family(address), socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    code = sock.connect_ex((address, port))
    if code == errno.EINPROGRESS:  # It may be over already, which asking again shows.
        code = sock.connect_ex((address, port))
    if code == errno.EALREADY:
        return partial(_await_answer, sock, rest, port)
    return _instead_of(sock, code, rest, port) if code else sock


def _instead_of(
    failed: socket.socket, code: int, rest: Sequence[str], port: int
) -> socket.socket | Opener:
    """If the other addresses fail at once too, the error is that of the first."""
    failed.close()
    if rest:
        with suppress(OSError):
            return _connect_in_turn(rest, port)
    raise OSError(code, os.strerror(code))


async def _await_answer(sock: socket.socket, rest: Sequence[str], port: int) -> socket.socket:
    try:
        await anyio.wait_writable(sock)
    except BaseException:
        sock.close()
        raise
    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return await opened(_instead_of(sock, code, rest, port)) if code else sock


async def opened(server: socket.socket | Opener) -> socket.socket:
    return server if isinstance(server, socket.socket) else await server()


async def _connect_to_any(addresses: Sequence[str], port: int) -> socket.socket:
    """Try the addresses in turn, overlapping the slow ones, and keep the first that answers."""
    if len(addresses) == 1:
        return await opened(_connect_in_turn(addresses, port))
    connected: list[socket.socket] = []
    errors: list[OSError] = []

    async def attempt(address: str, failed: anyio.Event) -> None:
        try:
            connected.append(await opened(_connect_in_turn([address], port)))
            group.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with anyio.create_task_group() as group:
            for address in addresses:
                group.start_soon(attempt, address, failed := anyio.Event())
                with anyio.move_on_after(_HEAD_START):
                    await failed.wait()
        if not connected:
            raise errors[0]
        return connected.pop(0)
    finally:
        for spare in connected:
            spare.close()
