"""Answering a client that was told to use the company's proxy, as by git's config or `.npmrc`.

The broker answers in the proxy's place, and learns where the client wants to go. From there on it
is a connection to that host like any other, so the rules judge the host and never the proxy.
"""

from __future__ import annotations

import re
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio
import h11
from msgspec import Struct

from ...base.hostnames import canonical, host_and_port
from ...base.tasks import Starter
from ...base.threads import off_loop
from ...credentials.authority import server_context
from ...policy.hosts.rules import LOCALHOST
from ..accepting import Accepted, Take, Work, reset
from ..http.head import BadRequest, Headers
from ..relay import GREETING_SECONDS
from . import socks
from .requests import pass_requests
from .streams import Bridges, Stream, cause_of, pour, with_tls

_TLS = b"\x16"
_TUNNELLED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_NOT_TUNNELLED = b"HTTP/1.1 502 execbroker made no connection\r\nContent-Length: 0\r\n\r\n"
_CONNECT = re.compile(rb"CONNECT ([!-~]+) HTTP/1\.[01]\r?\n")
_PLAIN = re.compile(rb"[A-Z-]+ (?i:http)://([^/?#@\s]+)")
_OWN_HOP = (b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection")


class Proxied(Struct):
    """A client that waits to hear whether its tunnel is open."""

    sock: socket.socket
    start: Starter
    yes: bytes
    no: bytes
    is_answered: bool = False
    waits = True

    def fetch(self, take: Take) -> None:
        self._answer(self.yes)
        take(self.sock)

    def defer(self, work: Work) -> None:
        self.start(work)

    def refuse(self, error: int = 0) -> None:
        if not self.is_answered:
            self._answer(self.no)
            self.sock.close()

    def _answer(self, text: bytes) -> None:
        self.is_answered = True
        with suppress(OSError):  # So few bytes always fit, and the relay notices a lost client.
            self.sock.send(text, socket.MSG_NOSIGNAL)


Dispatch = Callable[[str, int, Accepted | Proxied], None]


async def answer(
    sock: socket.socket, name: str, start: Starter, carry: Dispatch, failed: Callable[[str], None]
) -> None:
    """`sock` is a client's connection to the proxy `name`. It is owned from here on."""
    bridges = Bridges(start)
    sock.setblocking(False)
    try:
        with anyio.fail_after(GREETING_SECONDS):
            if (await Stream(sock).peek()).startswith(_TLS):
                names = LOCALHOST if name in LOCALHOST else (name,)
                tls = await with_tls(sock, await off_loop(server_context, names), None)
                sock = bridges.open(lambda near: bridges.join(tls, near), sock)
            if not (first := await (client := Stream(sock)).peek()):
                sock.close()  # It only checked that the proxy is there.
                return
            source: Accepted | Proxied
            if first.startswith(socks.VERSION):
                host, port = await socks.hear(client)
                source = Proxied(sock, start, socks.SUCCEEDED, socks.NOT_ALLOWED)
            elif line := _CONNECT.match(head := await client.head()):
                host, port = _endpoint(line[1], 443)
                source = Proxied(sock, start, _TUNNELLED, _NOT_TUNNELLED)
            elif line := _PLAIN.match(head):
                host, port = _endpoint(line[1], 80)
                work = partial(_pass_plain, bridges, client, head, line[1])
                source = Accepted(sock := bridges.open(work, sock, failed), start)
            else:
                raise OSError(
                    "it sent something other than CONNECT or a request for an http:// URL"
                )
        if not port:
            raise OSError("it named no port")
        host = canonical(host)
    except (OSError, ValueError) as error:
        reset(sock)
        failed("it took too long" if isinstance(error, TimeoutError) else cause_of(error))
    except BaseException:
        reset(sock)
        raise
    else:
        carry(host, port, source)


def _endpoint(authority: bytes, usual_port: int) -> tuple[str, int]:
    host, port = host_and_port(authority.decode("ascii"))
    return host, port or usual_port


async def _pass_plain(
    bridges: Bridges, client: Stream, head: bytes, authority: bytes, server: Stream
) -> None:
    """The server is asked to close, since the client's next request may be for another host."""

    def rewrite(request: h11.Request) -> tuple[bytes, Headers]:
        url = re.fullmatch(rb"(?i:http)://([^/?]+)/?(.*)", request.target)
        if url is None or url[1] != authority:
            raise BadRequest("the connection was made for another host")
        kept = [pair for pair in request.headers.raw_items() if pair[0].lower() not in _OWN_HOP]
        return b"/" + url[2], [*kept, (b"Connection", b"close")]

    up = partial(pass_requests, client, server, rewrite, head)
    await bridges.both_ways(up, partial(pour, server, client))
