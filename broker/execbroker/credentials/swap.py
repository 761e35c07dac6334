"""Putting real values in the place of placeholders, in a request that is about to leave."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote

from ..base.hostnames import join_port
from ..base.text import printable
from ..model import Grant
from ..policy.hosts.rules import LOCALHOST
from ..secrets import known
from ..traffic import HostRequest
from .headers import Headers, swapped, tokens_in
from .key import Key

_IN_PATH = -1  # This stands where a header's index would.
_PATH_SAFE = "%:@!$&'()*+,;="


class Swap:
    """`Keyring` describes the methods. Each takes the keys that are in force."""

    def __init__(self) -> None:
        self.revealed: dict[str, Mapping[bytes, bytes]] = {}
        """For each host. A mapping is replaced and never changed, since other threads read it."""
        self._sent_as: dict[bytes, bytes] = {}
        """The client's own text for each filler that has stood for a value in responses."""

    def spent_by(
        self, keys: Sequence[Key], request: HostRequest, headers: Headers, grant: Grant | None
    ) -> tuple[str, ...]:
        headers = self._restored(headers)
        own = [key for key in keys if key.holder is None or key.holder == grant]
        return tuple(dict.fromkeys(key.name for key in _chosen(own, request, headers).values()))

    async def swap(
        self, keys: Sequence[Key], request: HostRequest, headers: Headers, target: bytes
    ) -> tuple[Headers, bytes]:
        headers = self._restored(headers)
        for at, key in _chosen(_judged(keys, request), request, headers).items():
            placeholder, secret = key.placeholder.encode(), await key.secret()
            if at == _IN_PATH:
                real = quote(secret.value, _PATH_SAFE).encode()
                target, forms = _in_prefix(target, key, real), {real: placeholder}
            else:
                name, value = headers[at]
                value, forms = swapped(value, placeholder, secret)
                headers[at] = name, value
            forms |= dict.fromkeys(_spellings(secret.value), placeholder)
            self._reveal(request.connection.host, forms)
        return headers, target

    def _filler(self, length: int, own: bytes) -> bytes:
        """A forge echoes the login for Git LFS to send again, so a filler must work as one."""
        filler = os.urandom(length).hex().encode()[:length]
        if own:
            self._sent_as[filler] = own
        return filler

    def _restored(self, headers: Headers) -> Headers:
        """The headers, with what the client first sent in the place of each filler."""
        restored = list(headers)
        for at, (name, value) in enumerate(headers if self._sent_as else ()):
            scheme, space, token = value.rpartition(b" ")
            if own := self._sent_as.get(token.rstrip(b"=")):
                padding = b"=" * (-len(own) % 4) if scheme.lower() == b"basic" else b""
                restored[at] = name, scheme + space + own + padding
        return restored

    def _reveal(self, host: str, forms: Mapping[bytes, bytes]) -> None:
        before = self.revealed.get(host, {})
        new = {
            real: stand_in if len(stand_in) == len(real) else self._filler(len(real), stand_in)
            for real, stand_in in forms.items()
            # To replace a word such as "admin" would spoil the downloads that have it.
            if real not in before and known.is_distinctive(real.decode(errors="replace"))
        }
        if new:
            known.add(*(real.decode(errors="replace") for real in new))
            # A server on the loopback could echo under one name what it got under another.
            names = LOCALHOST if host in LOCALHOST else (host,)
            self.revealed |= {name: {**before, **new} for name in names}

    def unauthorized(
        self, keys: Sequence[Key], request: HostRequest, headers: Headers
    ) -> str | None:
        headers = self._restored(headers)
        spent = _chosen(_judged(keys, request), request, headers).values()
        for key in spent:
            key.value.forget()
        if spent:
            return None
        # Of the keys that share a placeholder, one for this host has the most to say.
        for key in sorted(keys, key=lambda key: not key.is_for(request.connection.host)):
            if cause := _why_unswapped(key, request, headers):
                server = join_port(request.connection.host, request.connection.port)
                return printable(f"{server} answered 401, and {cause}")
        return None


def _judged(keys: Sequence[Key], request: HostRequest) -> list[Key]:
    return [key for key in keys if key.name in request.credentials]


def _chosen(keys: Sequence[Key], request: HostRequest, headers: Headers) -> dict[int, Key]:
    """The key to swap in each header, by its index, and in the path."""
    chosen: dict[int, Key] = {}
    for key in keys:
        for at in _places(key, request, headers):
            is_nearer = at not in chosen or len(key.prefix) > len(chosen[at].prefix)
            if is_nearer and key.obstacle(request) is None:
                chosen[at] = key
    return chosen


def _places(key: Key, request: HostRequest, headers: Headers) -> Iterator[int]:
    if key.in_path and key.placeholder in request.path:
        yield _IN_PATH
    for at, (name, value) in enumerate(headers):
        if name.lower() == key.header and key.placeholder.encode() in tokens_in(value):
            yield at


def _in_prefix(target: bytes, key: Key, real: bytes) -> bytes:
    prefix = key.prefix.rstrip("/").encode()
    if not target.startswith(prefix):
        return target
    return prefix.replace(key.placeholder.encode(), real, 1) + target[len(prefix) :]


def _spellings(value: str) -> Iterator[bytes]:
    """The value as it is, and as a server would echo it in a URL or in JSON."""
    in_json = json.dumps(value)[1:-1]
    for text in (value, quote(value, ""), in_json, in_json.replace("/", "\\/")):
        yield text.encode()


def _why_unswapped(key: Key, request: HostRequest, headers: Headers) -> str | None:
    if not key.value.exists:
        return None if key.obstacle(request) else key.unusable(key.value.problem)
    placeholder = key.placeholder.encode()
    names = [name for name, value in headers if any(placeholder in t for t in tokens_in(value))]
    if not names and key.placeholder not in request.url:
        return None
    cause = key.obstacle(request)
    if cause is None and key.in_path:
        cause = "it is swapped only in the URL's path"
    elif cause is None and key.header not in map(bytes.lower, names):
        found = f"the header {names[0].decode('latin-1')}" if names else "the URL"
        cause = f"it was in {found}, and is swapped only in the header {key.credential.header}"
    elif cause is None and any(True for _ in _places(key, request, headers)):
        cause = "only the agent itself may use it"
    elif cause is None:
        cause = "it must be the header's whole value, follow a word such as Bearer, or be in Basic"
    return f"got only the placeholder of {key.name}: {cause}"
