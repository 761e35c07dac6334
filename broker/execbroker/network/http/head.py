"""From the head that a client sent to one that every server reads in the same way. No I/O.

What is judged is what is sent, since each request is written anew from a `Head`.
"""

from __future__ import annotations

import re
from urllib.parse import unquote

import h11
from msgspec import Struct

from ...base.hostnames import host_and_port, join_port
from ...policy.hosts.rules import LOCALHOST

Headers = list[tuple[bytes, bytes]]

LONGEST_HEAD = 64 << 10
MOST_HEADERS = 256
READING_METHODS = ("GET", "HEAD", "OPTIONS")

_METHOD = re.compile(r"[A-Z]+(?:-[A-Z]+)*")
_DOT_SEGMENT = re.compile(r"/\.\.?(?:/|$)")
_METHOD_PARAMETER = re.compile(r"(?i)(?:^|[&;])[ +]*(?:[_.]method|\$httpMethod)\b")
_ONLY_ONCE = (b"authorization", b"content-type", b"content-encoding", b"upgrade")
# These are about one hop. A server's proxy would also drop each header that `Connection` names.
_OWN_HOP = frozenset(
    b"connection keep-alive proxy-authorization proxy-connection te trailer upgrade"
    b" http2-settings".split()
)
_OVERRIDES = re.compile(
    rb"x.(?:http.)?method(?:.override)?|x.(?:original|rewrite|forwarded).(?:method|ur[il])"
)


class BadRequest(Exception):
    """A request that no rule is asked about. The message is the cause."""

    def __init__(self, cause: str, status: int = 400) -> None:
        super().__init__(cause)
        self.status = status


class Head(Struct, frozen=True, kw_only=True):
    method: str
    target: str
    name: str
    """The canonical host of the Host header."""
    headers: Headers
    values: dict[bytes, bytes]
    """The client's own headers, by their names in lower case."""
    has_body: bool
    is_websocket: bool
    trick: str
    """How a server might take it for another request than it seems, if there is a way."""

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> str:
        return self.target.partition("?")[2]

    @property
    def content_type(self) -> bytes:
        return self.values.get(b"content-type", b"").partition(b";")[0].strip().lower()


def is_same_host(name: str, host: str) -> bool:
    return name == host or (name in LOCALHOST and host in LOCALHOST)


def vetted(request: h11.Request, host: str, port: int) -> Head:
    """`host` and `port` are what the connection was made to. Raises `BadRequest`."""
    method, target = request.method.decode(), request.target.decode()
    pairs = request.headers.raw_items()
    names = [name.lower() for name, _ in pairs]
    values = {name: pair[1] for name, pair in zip(names, pairs, strict=True)}
    _require_plain_line(method, target)
    _require_plain_headers(names, len(target) + sum(len(k) + len(v) + 4 for k, v in pairs))
    if b"transfer-encoding" in values and request.http_version != b"1.1":
        raise BadRequest("only HTTP/1.1 can have Transfer-Encoding")
    headers = [pair for name, pair in zip(names, pairs, strict=True) if name not in _OWN_HOP]
    if b"host" not in values:  # HTTP/1.0 needs none.
        values[b"host"] = join_port(host, port).encode()
        headers.insert(0, (b"Host", values[b"host"]))
    has_body = b"transfer-encoding" in values or int(values.get(b"content-length", 0)) > 0
    upgrade = values.get(b"upgrade", b"").lower()
    if is_websocket := upgrade == b"websocket" and method == "GET" and not has_body:
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", values[b"upgrade"])]
    elif b"close" in values.get(b"connection", b"").lower():
        headers.append((b"Connection", b"close"))
    trick = ""
    if override := next(filter(_OVERRIDES.fullmatch, names), None):
        trick = f"its header {override.decode()} could make it another request"
    elif _METHOD_PARAMETER.search(unquote(target.partition("?")[2])):
        trick = "its query could change its method"
    elif has_body and method in READING_METHODS:
        trick = f"it is a {method} with a body"
    elif upgrade and not is_websocket:
        trick = "it asks for an upgrade to another protocol than WebSocket"
    return Head(
        method=method,
        target=target,
        name=_name(values[b"host"], host, port),
        headers=headers,
        values=values,
        has_body=has_body,
        is_websocket=is_websocket,
        trick=trick,
    )


def _require_plain_line(method: str, target: str) -> None:
    if not _METHOD.fullmatch(method):
        raise BadRequest("its method is not in capital letters")
    if method in ("CONNECT", "TRACE", "TRACK"):
        raise BadRequest(f"{method} is never passed on to an opened host", 403)
    if not target.startswith("/") or "#" in target:
        raise BadRequest("its target is not a plain path, such as /index.html")
    if _DOT_SEGMENT.search(target.partition("?")[0]):
        raise BadRequest("its path has a `.` or `..` segment")


def _require_plain_headers(names: list[bytes], size: int) -> None:
    if size > LONGEST_HEAD or len(names) > MOST_HEADERS:
        raise head_too_long()
    if b"content-length" in names and b"transfer-encoding" in names:
        raise BadRequest("it has both Content-Length and Transfer-Encoding")
    for name in _ONLY_ONCE:
        if names.count(name) > 1:
            raise BadRequest(f"it has more than one {name.decode().title()} header")
    for name in (b"content_length", b"transfer_encoding", b"content_type", b"content_encoding"):
        if name in names:  # CGI gives it the same name as the real header.
            raise BadRequest(f"a server could misread its header {name.decode()}")


def head_too_long() -> BadRequest:
    limit = f"{LONGEST_HEAD >> 10} KiB and {MOST_HEADERS} headers"
    return BadRequest(f"its head is over the limit of {limit}", 431)


def _name(header: bytes, host: str, port: int) -> str:
    try:
        name, named_port = host_and_port(header.decode("ascii"))
    except ValueError:
        raise BadRequest("its Host header is malformed") from None
    if not is_same_host(name, host) or named_port not in (None, port):
        wanted, made = join_port(name, named_port), join_port(host, port)
        raise BadRequest(f"its Host header names {wanted}, but it was sent to {made}", 403)
    return name
