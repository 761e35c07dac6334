"""The places in a header's value where a whole token can stand. No I/O."""

from __future__ import annotations

import binascii
import re
from collections.abc import Iterator

from .login import Secret

Headers = list[tuple[bytes, bytes]]

_AFTER_SCHEME = re.compile(rb"([\w.+-]+[ \t]+)(\S+)")


def tokens_in(value: bytes) -> Iterator[bytes]:
    """The whole value, what follows a scheme such as Bearer, and Basic's user and password."""
    yield value
    if found := _AFTER_SCHEME.fullmatch(value):
        yield found[2]
        yield from _basic(found)[::2]


def swapped(value: bytes, placeholder: bytes, secret: Secret) -> tuple[bytes, dict[bytes, bytes]]:
    """`value` with the secret in the placeholder's place, which `tokens_in` must have found.

    The second result maps each encoding in which the secret now stands to what the client sent.
    """
    real = secret.value.encode()
    if value == placeholder:
        return real, {}
    found = _AFTER_SCHEME.fullmatch(value)
    assert found is not None
    scheme, token = found.groups()
    if token == placeholder:
        # npm's `_auth` is Basic's own encoding, so a server could echo the password in it.
        inner = _basic(_AFTER_SCHEME.fullmatch(scheme + real))[2:]
        return scheme + real, dict.fromkeys(inner, b"")
    user, colon, password = _basic(found)
    if password == placeholder:
        own = real if user == placeholder else user
        user, password = (own if secret.user is None else secret.user.encode()), real
    else:
        user = real
    encoded = binascii.b2a_base64(user + colon + password, newline=False)
    return scheme + encoded, {encoded.rstrip(b"="): token.rstrip(b"=")}


def _basic(found: re.Match[bytes] | None) -> tuple[bytes, ...]:
    """The user, the colon and the password, or nothing if the scheme is not Basic."""
    if found is None or found[1].rstrip().lower() != b"basic":
        return ()
    try:
        return binascii.a2b_base64(found[2], strict_mode=True).partition(b":")
    except binascii.Error:
        return ()
