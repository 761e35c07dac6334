"""The host names in a client's first bytes: the TLS server name, or those of an HTTP request.

Bytes that only might begin a greeting are not held back, so no other protocol ever waits here. That
is safe because a server can do nothing with one byte of TLS or with part of a request line.
"""

from __future__ import annotations

import re
from urllib.parse import urlsplit

LONGEST_GREETING = 1 << 17

_ALERT, _HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 21, 22, 1, 0
# These are as lenient as the most lenient server, so that odd spacing hides no request.
_METHOD = rb"\s*+([-!#$%&'*+.^_`|~0-9A-Za-z]++)"
_UNFINISHED_LINE = re.compile(rb"\s*+|" + _METHOD + rb"(?:[ \t\v\f\r][^\n]*+)?")
_FIRST_LINE = re.compile(_METHOD + rb"[ \t\v\f\r]([^\n]*+)\n")
_ABSOLUTE = re.compile(rb"[A-Za-z][-+.A-Za-z0-9]*+://")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
# Headers that no two parsers could read differently: `Host` first and only there, and no body.
_PLAIN_HEADERS = re.compile(
    rb"host: ([-\w.]++)(?::\d++)?\r\n"
    rb"(?:(?!host:|content-length:|transfer-encoding:)[-\w]++:[ -~]*+\r\n)*+\r\n",
    re.IGNORECASE,
)


class BadGreeting(Exception):
    """The bytes are TLS or HTTP, but the host that they ask for cannot be told."""


class Greeting:
    """Reads one connection's first bytes, however they are split."""

    def __init__(self) -> None:
        self._seen = bytearray()
        self._hello = bytearray()
        self._read_to = 0
        self._request: tuple[bytes, bytes] | None = None
        self.recognised = False
        """Whether this is TLS or HTTP. From then on, bytes must wait until the names are known."""

    def feed(self, data: bytes) -> list[str] | None:
        """The names as the client spelled them, which may be none, or None if more must come."""
        self._seen += data[: LONGEST_GREETING - len(self._seen)]
        tls = self._seen and self._seen[0] in (_ALERT, _HANDSHAKE)
        names = self._tls() if tls else self._http(len(data))
        if names is None and len(self._seen) == LONGEST_GREETING:
            # A long line of another protocol must pass, but it could hide a request line.
            if self.recognised or re.match(rb"\s|[A-Z]++\s++(/|\w++://)", self._seen):
                raise BadGreeting(f"the first {LONGEST_GREETING >> 10} KiB name no host")
            return []
        return names

    def _tls(self) -> list[str] | None:
        seen, hello = self._seen, self._hello
        if len(seen) < 2:
            return None
        if seen[1] != 3:
            return []
        self.recognised = True
        # A hello may be spread over any number of records.
        while len(hello) < 4 or len(hello) < 4 + int.from_bytes(hello[1:4]):
            start = self._read_to + 5
            end = start + int.from_bytes(seen[start - 2 : start])
            if len(seen) < end:
                return None
            hello += seen[start:end]
            if seen[self._read_to] != _HANDSHAKE or not hello or hello[0] != _CLIENT_HELLO:
                raise BadGreeting("the TLS connection does not start with a hello")
            self._read_to = end
        return _server_names(_Fields(bytes(hello[1:])).vector(3))

    def _http(self, new: int) -> list[str] | None:
        seen = self._seen
        if self._request is None:
            if not (line := _FIRST_LINE.match(seen)):
                return None if _UNFINISHED_LINE.fullmatch(seen) else []
            method, words = bytes(line[1]), bytes(line[2]).split()
            if len(words) < 2 or not words[-1].upper().startswith(b"HTTP/"):
                # HTTP/0.9 has neither a version nor headers.
                return _target(method, words[0]) if method == b"GET" and len(words) == 1 else []
            self.recognised = True
            self._request, self._read_to = (method, words[0]), line.end()
        if not (end := _END_OF_HEAD.search(seen, max(self._read_to - 1, len(seen) - new - 2))):
            return None
        return _target(*self._request) + _host_header(bytes(seen[self._read_to : end.end()]))


class _Fields:
    """Takes TLS's fields from the front of a message."""

    def __init__(self, data: bytes) -> None:
        self.rest = data

    def take(self, size: int) -> bytes:
        if size > len(self.rest):
            raise BadGreeting("the TLS hello is malformed")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def vector(self, length_size: int) -> _Fields:
        return _Fields(self.take(int.from_bytes(self.take(length_size))))


def _server_names(hello: _Fields) -> list[str]:
    hello.take(2 + 32)  # the version and the random bytes
    for length_size in (1, 2, 1):  # the session, the cipher suites and the compression methods
        hello.vector(length_size)
    names = []
    extensions = hello.vector(2) if hello.rest else hello
    while extensions.rest:
        kind, body = int.from_bytes(extensions.take(2)), extensions.vector(2)
        if kind == _SERVER_NAME:
            entries = body.vector(2)
            while entries.rest:
                entries.take(1)
                names.append(entries.vector(2).rest.decode("latin-1"))
    if len(names) > 1:
        raise BadGreeting("the TLS hello has several server names")
    return names


def _target(method: bytes, target: bytes) -> list[str]:
    """A server prefers a host in the request line to the one in the header, so both count."""
    if scheme := _ABSOLUTE.match(target):
        return _host_of(re.split(rb"[/?#]", target[scheme.end() :], maxsplit=1)[0])
    return _host_of(target) if method.upper() == b"CONNECT" else []


def _host_header(headers: bytes) -> list[str]:
    """h11 costs more than the rest of the relay's work on a short request, so few wait for it."""
    if plain := _PLAIN_HEADERS.fullmatch(headers):
        return [plain[1].decode().lower()]
    return _parsed_host_header(headers)


def _parsed_host_header(headers: bytes) -> list[str]:
    import h11

    # h11 refuses request lines that servers take, such as one with UTF-8, so it gets a plain one.
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(b"GET / HTTP/1.0\r\n" + headers)
    try:
        request = parser.next_event()
    except h11.ProtocolError:  # Its message would quote a header, which may hold a secret.
        request = None
    # Some servers end a line at a lone carriage return, and would see a header that h11 does not.
    if not isinstance(request, h11.Request) or headers.count(b"\r") != headers.count(b"\r\n"):
        raise BadGreeting("the HTTP request's headers are malformed")
    return _host_of(next((value for name, value in request.headers if name == b"host"), b""))


def _host_of(authority: bytes) -> list[str]:
    if not authority:
        return []
    try:
        if re.fullmatch(rb"(\[[0-9A-Fa-f:.]+\]|[-\w.]+)(:\d*)?", authority):
            return [urlsplit(f"//{authority.decode()}").hostname or ""]
    except ValueError:
        pass
    raise BadGreeting("the HTTP request's host is malformed")
