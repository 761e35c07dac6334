"""Passing one allowed request on and its response back, both at once and neither buffered."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import h11

from .channel import Channel, Cut, Waiter
from .echoes import GzipWatcher, Replacer, body_filter
from .head import LONGEST_HEAD

_FRAMING = frozenset({b"content-length", b"transfer-encoding"})


class Side:
    """A channel, and the state of HTTP on it."""

    def __init__(self, channel: Channel, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.channel = channel
        self.http = h11.Connection(role, LONGEST_HEAD)

    def take_in(self) -> None:
        if data := self.channel.receive():
            self.http.receive_data(data)
        if self.channel.ended:
            self.http.receive_data(b"")

    def send(self, *events: h11.Event) -> None:
        write = self.http.send_with_data_passthrough
        self.channel.send(b"".join(part for event in events for part in write(event) or ()))

    @property
    def is_between_requests(self) -> bool:
        return self.http.our_state is h11.DONE and self.http.their_state is h11.DONE


class ServerFailed(Exception):
    """The server's side ended or went wrong before its response was whole."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


class Passing:
    """`secrets` are taken out of the response. `heard` gets its status before the client does.

    `sent` is called once the server has all of the request that it will take.
    """

    def __init__(
        self,
        client: Side,
        server: Side,
        waiter: Waiter,
        secrets: Mapping[bytes, bytes],
        heard: Callable[[int], None],
        sent: Callable[[], None],
    ) -> None:
        self._client, self._server, self._waiter = client, server, waiter
        self._secrets, self._heard, self._sent = secrets, heard, sent
        self._filter: Replacer | GzipWatcher | None = None
        self._answered = self._switched = False

    def run(self, start: list[h11.Event]) -> None:
        """`start` is the request's head, and as much of its body as has been read."""
        client, server = self._client, self._server
        near, far = client.channel, server.channel
        server.send(*start, *self._more_of_request())
        listens = True
        while True:
            uploading = client.http.their_state is h11.SEND_BODY
            if far.broken or not (uploading or far.blocked):
                self._sent()
            if self._switched:
                return self._relay()
            is_over = self._answered and (not uploading or far.broken or far.ended)
            if is_over and not near.blocked and (far.ended or not far.blocked):
                if far.abrupt and client.http.our_state is h11.MUST_CLOSE:
                    near.end(abruptly=True)  # The client decides whether its body is whole.
                return None
            if near.ended and not far.blocked and not far.broken:
                far.end(abruptly=near.abrupt)  # The server sees what it would without us.
            reading = [near] * (listens and not near.ended and not far.blocked)
            reading += [far] * (not far.ended and not near.blocked)
            news = self._waiter.wait(reading, (near, far))
            if near.broken:
                raise Cut
            if near in news and near in reading:
                client.take_in()
                server.send(*self._more_of_request())
                listens = uploading or not client.http.trailing_data[0]  # The next one must wait.
            if far in news and far in reading:
                self._pass_response()

    def _more_of_request(self) -> list[h11.Event]:
        events: list[h11.Event] = []
        while self._client.http.their_state is h11.SEND_BODY:
            event = self._client.http.next_event()
            if isinstance(event, h11.Data):
                events.append(event)
            elif isinstance(event, h11.EndOfMessage):
                events.append(h11.EndOfMessage())  # Trailers were not judged, so they are dropped.
            else:
                break
        return events

    def _pass_response(self) -> None:
        events: list[h11.Event] = []
        try:
            self._server.take_in()
            while not (self._answered or self._switched):
                if not isinstance(event := self._server.http.next_event(), h11.Event):
                    break
                events += self._for_client(event)
            else:
                # Whatever a server says after its response belongs to no request.
                self._server.channel.ended |= not events
        except (OSError, h11.RemoteProtocolError) as error:
            if not self._answered:
                raise ServerFailed(error) from None
            self._server.channel.ended = True
        finally:
            self._client.send(*events)

    def _for_client(self, event: h11.Event) -> list[h11.Event]:
        if isinstance(event, h11.Data):
            if self._filter is None:
                return [event]
            data = self._filter.feed(bytes(event.data))
            return [h11.Data(data)] if data else []  # An empty chunk would end the body.
        is_old = self._client.http.their_http_version == b"1.0"
        if isinstance(event, h11.EndOfMessage):
            self._answered = True
            rest = self._filter.finish() if self._filter else b""
            trailers = [] if is_old else self._cleaned(event.headers.raw_items())
            return [*([h11.Data(rest)] if rest else []), h11.EndOfMessage(headers=trailers)]
        if not isinstance(event, h11.Response | h11.InformationalResponse):
            raise ConnectionResetError
        if (status := event.status_code) >= 200:
            self._heard(status)
            if _FRAMING.isdisjoint(name for name, _ in event.headers):
                # The body lasts until the close. This keeps h11 from putting it in chunks, whose
                # end would tell the client that it is whole, which we cannot know.
                self._client.http.their_http_version = b"1.0"
        elif status == 101:
            self._switched = True
        elif is_old:
            return []
        # h11 writes only HTTP/1.1, which has to say that the connection will close.
        closes = status >= 200 and event.http_version == b"1.0"
        if not self._secrets and event.http_version == b"1.1":
            return [event]
        headers, reason = event.headers.raw_items(), event.reason
        headers += [(b"Connection", b"close")] * closes
        if self._secrets:
            self._filter = body_filter(self._secrets, headers)
            reason = Replacer(self._secrets).whole(reason)
        return [type(event)(status_code=status, reason=reason, headers=self._cleaned(headers))]

    def _cleaned(self, headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        if not self._secrets or not headers:
            return headers
        clean = Replacer(self._secrets).whole
        return [(clean(name), clean(value)) for name, value in headers]

    def _relay(self) -> None:
        """The server has accepted a WebSocket, so from here on the bytes are not HTTP."""
        near, far = self._client.channel, self._server.channel
        replacer = Replacer(self._secrets) if self._secrets else None
        far.send(self._client.http.trailing_data[0])
        down = self._server.http.trailing_data[0]
        while True:
            if replacer:
                down = replacer.feed(down) + (replacer.finish() if far.ended else b"")
            near.send(down)
            for source, sink in ((near, far), (far, near)):
                if source.ended and not sink.blocked and not sink.broken:
                    sink.end(abruptly=source.abrupt)
            reading = [
                source
                for source, sink in ((near, far), (far, near))
                if not (source.ended or sink.blocked or sink.broken)
            ]
            if not (reading or near.blocked or far.blocked):
                return
            news = set(self._waiter.wait(reading, (near, far))).intersection(reading)
            far.send(near.receive() if near in news else b"")
            down = far.receive() if far in news else b""
