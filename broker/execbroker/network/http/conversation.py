"""The requests of one opened connection, in order: read, judge, then pass on or refuse.

This runs in the connection's own thread. The server is dialled only once a request is allowed, and
its connection serves no other client. A redirect goes back to the client like any response.
"""

from __future__ import annotations

import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Protocol, TypeVar

import h11

from ...base.hostnames import join_port
from ...base.text import printable
from ...decision.requests import RequestRuling
from ...errors import BrokerError
from ...traffic import HostRequest, Push, repository_name
from ..addresses import DialError
from ..git_push import Commands
from ..relay import GREETING_SECONDS
from .channel import Channel, Cut, Waiter
from .desk import Desk, Permit
from .echoes import Echoed, searchable
from .handshake import (
    NoHandshake,
    greet_client,
    greet_server,
    server_refusal,
    way_round,
    why_distrusted,
)
from .head import BadRequest, Head, head_too_long, vetted
from .intent import RECEIVE_PACK, Intent, intent_of
from .passing import Passing, ServerFailed, Side

T = TypeVar("T")

_PARTING_SECONDS = 2.0  # for a client to stop sending, so that a reset does not destroy our answer


class Loop(Protocol):
    def call(self, errand: Callable[[], Awaitable[T]]) -> T: ...

    def will_wait(self) -> None: ...


class _Held:
    """As much of a body as was read to judge its request. It is sent on later."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.was_read = False


class Conversation:
    def __init__(self, client: Channel, desk: Desk, waiter: Waiter, loop: Loop) -> None:
        self._client = Side(client, h11.SERVER)
        self._desk, self._waiter, self._loop = desk, waiter, loop
        self._secure = False
        self._is_head = False
        self._requests = 0
        self.server: Side | None = None
        self.owes = True
        """Whether the client may have sent something that the server has yet to get."""
        self.failure = ""
        self.reached = False
        """Whether any request got as far as the server."""

    def run(self) -> None:
        """Closes both sides before it returns."""
        orderly = False
        try:
            with suppress(Cut, OSError, h11.RemoteProtocolError):
                try:
                    self._converse()
                except NoHandshake as error:
                    self._fail(str(error))
                self._part()
                orderly = True
        finally:
            self._client.channel.close(reset=not orderly)
            self._drop_server(reset=not orderly)

    def _converse(self) -> None:
        client = self._client
        self._secure, start = greet_client(client.channel, self._desk, self._waiter)
        if start:
            client.http.receive_data(start)
        client.take_in()  # A request can come with the end of the handshake.
        while request := self._next_request():
            self._requests += 1
            self._is_head = request.method == b"HEAD"
            self._attend(request)
            if self.server and self.server.is_between_requests:
                self.server.http.start_next_cycle()
            elif self.server and self.server.http.our_state is not h11.IDLE:
                self._drop_server(reset=False)
            if not client.is_between_requests:
                return
            client.http.start_next_cycle()

    def _next_request(self) -> h11.Request | None:
        client, deadline = self._client, None
        while True:
            self._flush()
            try:
                event = client.http.next_event()
            except h11.RemoteProtocolError as error:
                self._refuse_unreadable(error)
                return None
            if isinstance(event, h11.Request) and event.http_version.startswith(b"1."):
                return event
            if isinstance(event, h11.Request):
                raise NoHandshake(f"the client speaks only HTTP/2. {way_round(self._desk)}")
            if event is not h11.NEED_DATA:
                self._explain_silence()
                return None
            if deadline is None and client.http.trailing_data[0]:
                deadline = time.monotonic() + GREETING_SECONDS
            self.owes = False
            idle = [self.server.channel] if self.server else []
            news = self._waiter.wait([client.channel, *idle], deadline=deadline)
            self.owes = True
            if client.channel in news:
                client.take_in()
            elif news and not self._server_is_usable():
                self._drop_server(reset=False)
                if idle[0].ended and deadline is None:
                    return None  # A client may be waiting for the server to close.

    def _attend(self, given: h11.Request) -> None:
        connection, held = self._desk.connection, _Held()
        path, _, query = given.target.decode().partition("?")

        def described(intent: Intent) -> HostRequest:
            push = None
            if commands := intent.commands:
                repository = repository_name(connection.host, path.removesuffix(RECEIVE_PACK))
                push = Push(repository, commands.refs, commands.options)
            return HostRequest(
                connection=connection,
                scheme="https" if self._secure else "http",
                method=given.method.decode(),
                path=path,
                query=query,
                reads=intent.reads,
                push=push,
            )

        try:
            head, limited = vetted(given, connection.host, connection.port), self._desk.is_limited()
            if head.trick and limited:
                raise BadRequest(head.trick, 403)
            intent = intent_of(head, self._body(held), limited)
        except BadRequest as bad:
            ruling = self._loop.call(partial(self._desk.refuse, described(Intent(False)), str(bad)))
            self._answer(bad.status, ruling.notice, close=True)
            return
        if head.trick:
            intent = intent._replace(reads=False)
        request = described(intent)
        try:
            self._waiter.require_uncut()
            permit = self._desk.permit_by_rule(
                request, head.headers, head.target.encode()
            ) or self._loop.call(partial(self._decide, request, head))
            if isinstance(permit, RequestRuling):
                self._refuse(permit, intent.commands)
            else:
                self._pass_on(permit, head, held)
        except (DialError, NoHandshake) as error:
            # With any response, `curl -o` would save our text as the file, and succeed.
            self._fail(str(error))
            raise Cut from None
        except BrokerError as error:
            self._drop_server(reset=True)
            self._answer(502, self._fail(str(error)))

    async def _decide(self, request: HostRequest, head: Head) -> Permit | RequestRuling:
        # Without TLS, a client that has only finished sending looks like one that has left.
        on_wait = self._loop.will_wait if self._secure else lambda: None
        ruling = await self._desk.judge(request, head.headers, on_wait)
        if not ruling.allowed:
            return ruling
        return await self._desk.permit(ruling, head.headers, head.target.encode())

    def _body(self, held: _Held) -> Iterator[bytes]:
        """The body as it arrives. What is read is added to `held`."""
        client, held.was_read = self._client, True
        if client.http.they_are_waiting_for_100_continue:
            client.send(h11.InformationalResponse(status_code=100, headers=[], reason=b"Continue"))
        while client.http.their_state is h11.SEND_BODY:
            event = client.http.next_event()
            if isinstance(event, h11.Data):
                held.data += event.data
                yield bytes(event.data)
            elif event is h11.NEED_DATA:
                self._waiter.wait([client.channel], [client.channel])
                client.take_in()

    def _pass_on(self, permit: Permit, head: Head, held: _Held) -> None:
        server, headers = self._reach(permit.ruling, head.name), permit.headers
        if secrets := self._desk.revealed():
            headers = searchable(headers)
        if held.was_read:  # The client has had its 100 already, if it wanted one.
            headers = [each for each in headers if each[0].lower() != b"expect"]
        try:
            request = h11.Request(method=head.method, target=permit.target, headers=headers)
        except h11.LocalProtocolError:  # Its message would quote the value.
            raise BrokerError("a credential's value cannot be sent in an HTTP request") from None

        def heard(status: int) -> None:
            if status == HTTPStatus.UNAUTHORIZED:
                request = permit.ruling.request
                self._loop.call(partial(self._desk.unauthorized, request, head.headers))

        start: list[h11.Event] = [h11.Data(bytes(held.data))] if held.data else []
        if self._client.http.their_state is not h11.SEND_BODY:
            start.append(h11.EndOfMessage())
        passing = Passing(self._client, server, self._waiter, secrets, heard, self._all_sent)
        try:
            passing.run([request, *start])
        except Echoed:
            self._fail("its compressed response held a real credential, so it was cut off")
            raise Cut from None
        except ServerFailed as failed:
            self._server_failed(failed.cause)

    def _all_sent(self) -> None:
        self.owes = False

    def _server_failed(self, cause: Exception) -> None:
        """As far as it can, the client sees what it would have seen without the broker."""
        assert self.server is not None
        http, closed = self._client.http, self.server.channel.ended
        if http.our_state is h11.SEND_RESPONSE and isinstance(cause, ssl.SSLError):
            raise NoHandshake(server_refusal(cause, self._desk))
        if http.our_state is h11.SEND_RESPONSE and not closed and not isinstance(cause, OSError):
            raise DialError("the server's answer is not HTTP/1.1, or its head is too long")
        self._flush()
        if not closed or http.their_http_version == b"1.0":  # That one takes a close for the end.
            raise Cut

    def _reach(self, ruling: RequestRuling, name: str) -> Side:
        if self.server is None or not self._server_is_usable():
            self._drop_server(reset=False)
            sock = self._loop.call(partial(self._desk.dial, ruling.verdict.exact))
            self.server = Side(Channel(sock), h11.CLIENT)
            if self._secure:
                greet_server(self.server.channel, name, self._desk, self._waiter)
            self.reached = True
        return self.server

    def _server_is_usable(self) -> bool:
        """A server that has closed while idle, or has said something unasked, is not."""
        assert self.server is not None
        channel = self.server.channel
        try:
            said = channel.receive() or self.server.http.trailing_data[0]
        except OSError:
            return False
        return not (said or channel.ended or channel.broken)

    def _drop_server(self, *, reset: bool) -> None:
        if (server := self.server) is not None:
            self.server = None
            if not (reset := reset or server.channel.blocked):
                server.channel.end()
            server.channel.close(reset=reset)

    def _refuse(self, ruling: RequestRuling, commands: Commands | None) -> None:
        if commands is None:
            self._answer(403, ruling.notice)
            return
        self._skip_body()  # git reads no report until it has sent its whole pack.
        report = commands.refusal(ruling.verdict.reason or "the policy does not allow it")
        self._respond(200, b"application/x-git-receive-pack-result", report, close=False)

    def _refuse_unreadable(self, error: h11.RemoteProtocolError) -> None:
        """h11's own message is not used, since it quotes what was sent."""
        if self._client.channel.ended and "closed" in str(error):
            return
        if error.error_status_hint == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
            cause = f"a request was refused, as {head_too_long()}"
        else:
            cause = f"the client sent something that is not valid HTTP/1.1. {way_round(self._desk)}"
        self._is_head = False
        self._answer(error.error_status_hint, self._fail(cause), close=True)

    def _explain_silence(self) -> None:
        """Some clients check the certificate, or the protocol, only after the handshake."""
        if self._secure and not self._requests:
            guess = why_distrusted(self._desk, "needs HTTP/2")
            line = f"a client closed its connection before any request, {guess}"
            self._loop.call(partial(self._desk.tell, line))

    def _fail(self, cause: str) -> str:
        """Keep `cause` for the log, and tell the user before the client can act on it."""
        connection, self.failure = self._desk.connection, self.failure or cause
        line = f"the connection to {join_port(connection.host, connection.port)} failed: {cause}"
        self._loop.call(partial(self._desk.tell, line))
        return line

    def _answer(self, status: int, line: str, *, close: bool = False) -> None:
        """The broker's own response. A client with more to send is told to stop."""
        http = self._client.http
        while not close and http.their_state is h11.SEND_BODY:
            close = http.next_event() is h11.NEED_DATA
        text = f"execbroker: {printable(line)}\n".encode()
        self._respond(status, b"text/plain; charset=utf-8", text, close=close)

    def _respond(self, status: int, kind: bytes, body: bytes, *, close: bool) -> None:
        headers = [(b"Content-Type", kind), (b"Content-Length", b"%d" % len(body))]
        headers += [(b"X-Content-Type-Options", b"nosniff"), (b"Cache-Control", b"no-store")]
        headers += [(b"Connection", b"close")] * close
        head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
        self._client.send(head, *([] if self._is_head else [h11.Data(body)]), h11.EndOfMessage())

    def _skip_body(self) -> None:
        client = self._client
        while client.http.their_state is h11.SEND_BODY:
            if client.http.next_event() is h11.NEED_DATA:
                self._waiter.wait([client.channel], [client.channel])
                client.take_in()

    def _flush(self) -> None:
        channel = self._client.channel
        while channel.blocked:
            self._waiter.wait(writing=[channel])
        if channel.broken:
            raise Cut

    def _part(self) -> None:
        """Read on for as long as the client sends, since many read only once they have finished."""
        channel, self.owes = self._client.channel, False
        with suppress(Cut):
            self._flush()
        channel.end()
        with suppress(OSError):
            while not channel.ended:
                self._waiter.wait([channel], deadline=time.monotonic() + _PARTING_SECONDS)
                channel.receive()
