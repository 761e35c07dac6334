"""Plain HTTP has a proxy's form, `GET http://host/path`, and a server's, `GET /path`."""

from __future__ import annotations

from collections.abc import Callable

import anyio
import h11

from ..http.head import LONGEST_HEAD, BadRequest, Headers
from .streams import Stream

Rewrite = Callable[[h11.Request], tuple[bytes, Headers]]
"""Gives a request's new target and headers, or raises `BadRequest`."""


async def pass_requests(
    client: Stream, server: Stream, rewrite: Rewrite, ahead: bytes = b""
) -> None:
    """Write each of the client's requests anew. No byte passes that is not part of one."""
    try:
        while True:
            reader = h11.Connection(h11.SERVER, max_incomplete_event_size=LONGEST_HEAD)
            if ahead:
                reader.receive_data(ahead)
            if not isinstance(request := await _next(reader, client), h11.Request):
                break
            target, headers = rewrite(request)
            writer = h11.Connection(h11.CLIENT)
            head = writer.send(h11.Request(method=request.method, target=target, headers=headers))
            # The response is passed on unread, so it must be in the client's own version.
            await server.send(head.replace(b"1.1\r\n", request.http_version + b"\r\n", 1))
            while isinstance(data := await _next(reader, client), h11.Data):
                await server.send(writer.send(data))
            await server.send(writer.send(h11.EndOfMessage()))
            ahead = reader.trailing_data[0]
    except BadRequest as error:
        raise OSError(f"a request was refused, since {error}") from None
    except h11.ProtocolError:  # Its message would quote a header, which may hold a secret.
        raise OSError("a request was malformed or cut short") from None
    await server.send_eof()


async def _next(reader: h11.Connection, client: Stream) -> object:
    while (event := reader.next_event()) is h11.NEED_DATA:
        try:
            reader.receive_data(await client.receive())
        except anyio.EndOfStream:
            reader.receive_data(b"")
    return event
