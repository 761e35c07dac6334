"""An upstream HTTP proxy: its address, the hosts that bypass it, and the CONNECT exchange."""

from __future__ import annotations

import re
import socket
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

import anyio

from ..base.hostnames import join_port

_LONGEST_REPLY = 1 << 16
_END_OF_HEAD = re.compile(rb"\n\r?\n")


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    credentials: bytes | None = field(default=None, repr=False)
    bypass: tuple[str, ...] = ()

    @classmethod
    def choose(cls, setting: str | None, environ: Mapping[str, str]) -> Proxy | None:
        """The proxy that `setting` names, or if that is None, the one in `environ`.

        A ValueError says what is wrong with the URL, and never quotes it: it may hold a password.
        """
        url = setting
        if url is None:
            url = environ.get("https_proxy") or environ.get("HTTPS_PROXY") or ""
        if not (url := url.strip()):
            return None
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError("the proxy must have the form http://[USER:PASSWORD@]HOST[:PORT]")
        if parts.scheme != "http":
            raise ValueError(f"the proxy's URL must start with http://, not {parts.scheme}://")
        credentials = None
        if parts.username is not None:
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        bypass = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
        return cls(host, port or 80, credentials, tuple(bypass.lower().replace(",", " ").split()))

    def serves(self, host: str, port: int) -> bool:
        """Whether NO_PROXY leaves this canonical host to the proxy."""
        return not any(_covers(entry, host, port) for entry in self.bypass)

    async def tunnel(self, sock: socket.socket, host: str, port: int) -> None:
        """Turn `sock`, a new connection to the proxy, into one to `host`, or raise OSError."""
        import h11

        target = join_port(host, port)
        headers = [(b"Host", target.encode())]
        if self.credentials is not None:
            headers.append((b"Proxy-Authorization", b"Basic " + b64encode(self.credentials)))
        exchange = h11.Connection(h11.CLIENT)
        request = exchange.send(h11.Request(method="CONNECT", target=target, headers=headers))
        exchange.send(h11.EndOfMessage())
        while request:
            await anyio.wait_writable(sock)
            request = request[sock.send(request, socket.MSG_NOSIGNAL) :]
        reply: object = None
        while not isinstance(reply, h11.Response):
            exchange.receive_data(await _read_head(sock))
            try:
                reply = exchange.next_event()
            except h11.ProtocolError:
                raise OSError("its answer is not HTTP") from None
        if reply.status_code == 407:
            raise OSError("it wants a user and password that it knows (status 407)")
        if reply.status_code >= 300:
            raise OSError(f"it answered with status {reply.status_code}")


async def _read_head(sock: socket.socket) -> bytes:
    """Read up to the empty line and no further, since the server's first bytes may follow."""
    head = b""
    while len(head) < _LONGEST_REPLY:
        await anyio.wait_readable(sock)
        if not (waiting := sock.recv(4096, socket.MSG_PEEK)):
            raise OSError("it closed the connection without an answer")
        if end := _END_OF_HEAD.search(head + waiting):
            return head + sock.recv(end.end() - len(head))
        head += sock.recv(len(waiting))
    raise OSError("its answer is too long")


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY covers a host. A name covers the names below it."""
    if entry.count(":") == 1 or "]:" in entry:
        entry, _, only_port = entry.rpartition(":")
        if only_port != str(port):
            return False
    if entry == "*":
        return True
    try:
        address = ip_address(host)
    except ValueError:
        return f".{host}".endswith("." + entry.lstrip("*").strip("."))
    try:
        return address in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return False
