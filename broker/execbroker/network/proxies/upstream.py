"""The way through a proxy to an allowed host."""

from __future__ import annotations

import re
import socket
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import h11

from ...base.hostnames import join_port
from ...base.threads import off_loop
from ...credentials.authority import upstream_context
from ..accepting import reset
from ..http.echoes import Replacer
from ..http.head import Headers, vetted
from . import socks
from .address import Proxy
from .requests import pass_requests
from .streams import Bridges, Stream, cause_of, with_tls

Opener = Callable[[], Awaitable[socket.socket]]

_FIRST_WORD_SECONDS = 1.0  # A client that says nothing for so long waits for the server to speak.
_PLAIN_HTTP = re.compile(rb"[A-Z]+ /")
_TLS = b"\x16"


class Declined(OSError):
    """An HTTP proxy will not open a tunnel."""


@dataclass(frozen=True)
class Passage:
    """One connection's way through `proxy`."""

    proxy: Proxy
    host: str
    port: int
    to_proxy: Opener
    directly: Opener
    bridges: Bridges
    failed: Callable[[str], None]
    """Gets the cause of a failure that comes after `open` has returned."""

    async def open(self, target: str) -> socket.socket:
        """`target` is the host as the proxy is to hear of it. Raises OSError."""
        try:
            with self._blamed(), ExitStack() as undo:
                sock = undo.enter_context(await self._reach())
                if self.proxy.scheme.startswith("socks"):
                    await socks.ask(sock, target, self.port, self.proxy.login)
                else:
                    await tunnel(self.proxy, sock, target, self.port)
                undo.pop_all()
                return sock
        except Declined as error:
            if self.port == 443:
                raise
            return self.bridges.open(partial(self._without_tunnel, error), failed=self.failed)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = Declined if isinstance(error, Declined) else OSError
            name = join_port(self.proxy.host, self.proxy.port)
            raise kind(f"the proxy {name} failed: {cause_of(error)}") from None

    async def _reach(self) -> socket.socket:
        sock = await self.to_proxy()
        if self.proxy.scheme != "https":
            return sock
        try:
            tls = await with_tls(sock, await off_loop(upstream_context), self.proxy.host)
            return self.bridges.open(lambda near: self.bridges.join(near, tls), sock, self.failed)
        except BaseException:
            sock.close()
            raise

    async def _without_tunnel(self, declined: Declined, client: Stream) -> None:
        """Many proxies tunnel only to 443. This does what the client itself would have done."""
        first = b""
        with anyio.move_on_after(None if self.port == 80 else _FIRST_WORD_SECONDS):
            if not (first := await client.peek()):
                return
        if self.port == 80 or _PLAIN_HTTP.match(first):
            with self._blamed():
                server, carry = await self._reach(), self._forward
        elif self.proxy.is_required or first.startswith(_TLS):
            raise declined
        else:  # A database's client or ssh knows of no proxy.
            server, carry = await self.directly(), self._join
        try:
            await carry(client, Stream(server))
        except BaseException:
            reset(server)
            raise
        server.close()

    async def _join(self, client: Stream, server: Stream) -> None:
        await self.bridges.join(client, server)

    async def _forward(self, client: Stream, server: Stream) -> None:
        authority = join_port(self.host, self.port).removesuffix(":80")

        def rewrite(request: h11.Request) -> tuple[bytes, Headers]:
            head = vetted(request, self.host, self.port)
            return f"http://{authority}{head.target}".encode(), head.headers + _login(self.proxy)

        async def answers() -> None:
            # A proxy's error page may quote the request, and with it the proxy's password.
            codes = {value.split()[1].rstrip(b"=") for _, value in _login(self.proxy)}
            hider = Replacer({code: b"*" * len(code) for code in codes}) if codes else None
            async for data in server:
                await client.send(hider.feed(data) if hider else data)
            await client.send(hider.finish() if hider else b"")
            await client.send_eof()

        await self.bridges.both_ways(partial(pass_requests, client, server, rewrite), answers)


def _login(proxy: Proxy) -> Headers:
    if proxy.login is None:
        return []
    return [(b"Proxy-Authorization", b"Basic " + b64encode(b":".join(proxy.login)))]


async def tunnel(proxy: Proxy, sock: socket.socket, host: str, port: int) -> None:
    """Turn `sock`, a new connection to an HTTP proxy, into one to `host`, or raise OSError."""
    stream, target = Stream(sock), join_port(host, port)
    headers = [(b"Host", target.encode()), *_login(proxy)]
    exchange = h11.Connection(h11.CLIENT)
    await stream.send(exchange.send(h11.Request(method="CONNECT", target=target, headers=headers)))
    exchange.send(h11.EndOfMessage())
    reply: object = None
    while not isinstance(reply, h11.Response):
        exchange.receive_data(await stream.head())
        try:
            reply = exchange.next_event()
        except h11.ProtocolError:
            raise OSError("its answer is not HTTP") from None
    if reply.status_code == 407:
        raise OSError("it wants a user and password that it knows (status 407)")
    if reply.status_code >= 300:
        kind = Declined if reply.status_code in (400, 403, 405, 501) else OSError
        raise kind(f"it answered with status {reply.status_code}")
