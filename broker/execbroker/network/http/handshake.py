"""Starting TLS with the client and with the server, and saying why that failed."""

from __future__ import annotations

import ssl
import time

from ...base.hostnames import canonical, join_port
from ...base.text import quote
from ...credentials.authority import server_context, upstream_context
from ...credentials.certificates.upstream import passed_over
from ...policy.hosts.rules import LOCALHOST, rule_text
from ..greeting import BadGreeting, Greeting
from ..relay import GREETING_SECONDS
from .channel import Channel, Cut, Waiter
from .desk import Desk
from .head import is_same_host

_TLS = b"\x16"


class NoHandshake(Exception):
    """The message is the cause, for the user."""


def way_round(desk: Desk) -> str:
    """What to do about a client or a server that cannot work with the broker in between."""
    host, port, rule = desk.connection.host, desk.connection.port, desk.opened_by()
    how = "leave that part out of starter()" if rule.startswith("starter()") else "remove that"
    return (
        f"{rule} opens {join_port(host, port)} so that its requests can be judged. To pass it"
        f" through unread, {how} and name it only in {rule_text(host, port)}"
    )


def why_distrusted(desk: Desk, or_else: str) -> str:
    """The likely cause, and what to do, if a client will not talk to the broker."""
    if desk.authority_came_late:
        return (
            "perhaps because this session began with no opened host, so that not every program in"
            " it trusts execbroker's certificates. Start a new session"
        )
    return f"perhaps because it pins its certificates or {or_else}. {way_round(desk)}"


def greet_client(client: Channel, desk: Desk, waiter: Waiter) -> tuple[bool, bytes]:
    """Returns whether the client speaks TLS, and if not, the bytes that it began with."""
    deadline, host = time.monotonic() + GREETING_SECONDS, desk.connection.host
    seen, greeting, names = b"", Greeting(), None
    try:
        while names is None:
            if data := client.receive():
                if not (seen := seen + data).startswith(_TLS):
                    return False, seen
                names = greeting.feed(data)
            elif client.ended:
                raise Cut
            else:
                waiter.wait([client], deadline=deadline)
        for name in map(canonical, names):
            if not is_same_host(name, host):
                raise NoHandshake(f"the client then asked for {name}, which is another host")
        client.start_tls(server_context(LOCALHOST if host in LOCALHOST else (host,)), None, seen)
        _complete(client, waiter, deadline)
    except TimeoutError:
        late = f"the client began no request in {GREETING_SECONDS:g} seconds"
        raise NoHandshake(f"{late}, and only HTTP can work here. {way_round(desk)}") from None
    except OSError as error:
        guess = why_distrusted(desk, "does not read SSL_CERT_FILE")
        cause = f"the client gave up the TLS handshake ({tls_cause(error)}), {guess}"
        raise NoHandshake(cause) from None
    except (BadGreeting, ValueError) as error:
        raise NoHandshake(str(error)) from None
    return True, b""


def greet_server(server: Channel, name: str, desk: Desk, waiter: Waiter) -> None:
    try:
        server.start_tls(upstream_context(desk.authorities()), name)
        _complete(server, waiter, time.monotonic() + GREETING_SECONDS)
    except ssl.SSLCertVerificationError as error:
        ignored = ", ".join(map(quote, passed_over(desk.authorities())))
        raise NoHandshake(
            f"the certificate of {name} is not trusted: {error.verify_message.rstrip('.')}. If its"
            " authority is your own, name its file in SSL_CERT_FILE when you start execbroker"
            + (f". A sandbox can write {ignored}, so that does not count" if ignored else "")
        ) from None
    except OSError as error:
        raise NoHandshake(server_refusal(error, desk)) from None


def server_refusal(error: OSError, desk: Desk) -> str:
    return (
        f"TLS with {desk.connection.host} failed ({tls_cause(error)}), perhaps because it wants a"
        f" client's certificate. {way_round(desk)}"
    )


def tls_cause(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "it took too long"
    reason: str | None = getattr(error, "reason", None)
    return reason.lower().replace("_", " ") if reason else error.strerror or str(error)


def _complete(channel: Channel, waiter: Waiter, deadline: float) -> None:
    while not channel.shake_hands():
        waiter.wait([channel], [channel], deadline=deadline)
