"""Byte streams on the event loop, for the few connections whose bytes must be changed on the way.

The relay moves bytes between two TCP sockets in the kernel. A *bridge* gives it such a socket, and
does the work behind it, such as TLS with a proxy.
"""

from __future__ import annotations

import re
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from ...base.tasks import Starter
from ..accepting import Work, reset

_LONGEST_HEAD = 1 << 16
_PIECE = 1 << 16
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class Stream(ByteStream):
    """A non-blocking socket, which it does not own. It never reads more than it is asked for."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._sending = anyio.Lock(fast_acquire=True)  # TLS also sends while it receives.

    async def peek(self) -> bytes:
        await anyio.wait_readable(self.sock)
        return self.sock.recv(4096, socket.MSG_PEEK)

    async def receive(self, max_bytes: int = _PIECE) -> bytes:
        await anyio.wait_readable(self.sock)
        if not (data := self.sock.recv(max_bytes)):
            raise anyio.EndOfStream
        return data

    async def exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += self.sock.recv(min(size - len(data), len(await self._more())))
        return data

    async def head(self) -> bytes:
        """Read up to the empty line and no further, since another protocol's bytes may follow."""
        head = b""
        while len(head) < _LONGEST_HEAD:
            waiting = await self._more()
            if end := _END_OF_HEAD.search(head + waiting):
                return head + self.sock.recv(end.end() - len(head))
            head += self.sock.recv(len(waiting))
        raise OSError("its message is too long")

    async def _more(self) -> bytes:
        if not (waiting := await self.peek()):
            raise OSError("it closed the connection too early")
        return waiting

    async def send(self, item: bytes) -> None:
        async with self._sending:
            while item:
                await anyio.wait_writable(self.sock)
                item = item[self.sock.send(item, socket.MSG_NOSIGNAL) :]

    async def send_eof(self) -> None:
        with suppress(OSError):  # The peer may have gone, which the other direction will show.
            self.sock.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        await self.send_eof()


async def pour(source: ByteStream, sink: ByteStream) -> None:
    async for data in source:
        await sink.send(data)
    # TLS cannot end one direction, so the connection beneath it does.
    beneath = sink.transport_stream if isinstance(sink, TLSStream) else sink
    await beneath.send_eof()


class Bridges:
    def __init__(self, start: Starter) -> None:
        self._start = start
        self.sending = 0
        """How many have yet to pass on all that their client sent."""

    def open(
        self,
        work: Callable[[Stream], Awaitable[None]],
        far: socket.socket | None = None,
        failed: Callable[[str], None] = lambda cause: None,
    ) -> socket.socket:
        """A socket whose other end `work` serves. Once this returns, it owns `far`.

        If the work fails, both sides are reset, so that neither takes a part for the whole.
        """
        given, near = _connected_pair()

        async def serve() -> None:
            end: Callable[[socket.socket], None] = reset
            try:
                await work(Stream(near))
                end = socket.socket.close
            except* (ConnectionResetError, BrokenPipeError, anyio.BrokenResourceError):
                pass  # A reset by either side is passed on, and is no failure of the broker's.
            except* (OSError, anyio.EndOfStream) as errors:
                failed(cause_of(errors))
            finally:
                for sock in filter(None, (near, far)):
                    end(sock)

        self._start(serve)
        return given

    async def both_ways(self, up: Work, down: Work) -> None:
        async def counted() -> None:
            self.sending += 1
            try:
                await up()
            finally:
                self.sending -= 1

        async with anyio.create_task_group() as group:
            group.start_soon(counted)
            await down()

    async def join(self, client: ByteStream, server: ByteStream) -> None:
        await self.both_ways(lambda: pour(client, server), lambda: pour(server, client))


async def with_tls(sock: socket.socket, context: ssl.SSLContext, name: str | None) -> TLSStream:
    """TLS as the client of the server `name`, or with None, as the server."""
    try:
        return await TLSStream.wrap(
            Stream(sock),
            server_side=name is None,
            hostname=name,
            ssl_context=context,
            standard_compatible=False,
        )
    except ssl.SSLCertVerificationError as error:
        cause = f"its certificate is not trusted: {error.verify_message.rstrip('.')}"
        raise OSError(f"{cause}. Name its authority's file in SSL_CERT_FILE") from None
    except (anyio.BrokenResourceError, anyio.EndOfStream):
        raise OSError("it gave up the TLS handshake") from None


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return getattr(error, "strerror", None) or str(error) or "it closed the connection too early"


def _connected_pair() -> tuple[socket.socket, socket.socket]:
    """Two TCP sockets on the machine's loopback, where a connection is made without waiting."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as undo:
        listener.settimeout(1)
        first = undo.enter_context(socket.create_connection(listener.getsockname(), 1))
        second, peer = listener.accept()
        undo.enter_context(second)
        if peer != first.getsockname():
            raise OSError("another program has connected to a port of execbroker's")
        for sock in (first, second):
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        undo.pop_all()
    return first, second
