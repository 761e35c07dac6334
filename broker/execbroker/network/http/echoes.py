"""Taking real credentials out of responses, in case a server repeats what it was sent. No I/O.

This is a second line of defence. It cannot find a value that the server has transformed.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from .head import Headers

_HARMLESS = 4  # So few bytes of a value may pass, so that a stream which pauses is not held up.
_MOST_HELD = 1 << 20
_PIECE = 1 << 18
_GZIP = (b"gzip", b"x-gzip")


class Echoed(Exception):
    """A compressed response holds a credential, where it cannot be replaced."""


def searchable(headers: Headers) -> Headers:
    """A request's headers, less the offer of any compression that cannot be searched here."""

    def offered(value: bytes) -> bytes:
        codings = [each.strip() for each in value.split(b",")]
        kept = [each for each in codings if each.partition(b";")[0].strip().lower() in _GZIP]
        return b", ".join(kept) or b"identity"

    return [
        (name, offered(value) if name.lower() == b"accept-encoding" else value)
        for name, value in headers
        if name.lower() != b"sec-websocket-extensions"
    ]


class Replacer:
    """Replaces each key of `values` in a stream with its text, which has the same length."""

    def __init__(self, values: Mapping[bytes, bytes]) -> None:
        self._values = sorted(values.items(), key=lambda pair: -len(pair[0]))
        self._context = max(map(len, values)) - 1
        self._tail = b""
        self.held = 0
        """How many of the last bytes wait, since they may be the start of a value."""
        self.found = False

    def whole(self, text: bytes) -> bytes:
        for real, stand_in in self._values:
            if real in text:
                text, self.found = text.replace(real, stand_in), True
        return text

    def feed(self, data: bytes) -> bytes:
        given = len(self._tail) - self.held
        text = self.whole(self._tail + data)
        self._tail = text[max(0, len(text) - self._context) :]
        self.held = min(len(text) - given, max(self._begun(*pair) for pair in self._values))
        return text[given : len(text) - self.held]

    def finish(self) -> bytes:
        rest, self.held = self._tail[len(self._tail) - self.held :], 0
        return rest

    def _begun(self, real: bytes, stand_in: bytes) -> int:
        """How much of `real` the stream ends with, if that is enough to matter."""
        shared = next((at for at, byte in enumerate(real) if byte != stand_in[at]), 0)
        start = real[: shared + _HARMLESS]
        at = -1
        while (at := self._tail.find(start, at + 1)) >= 0:
            if real.startswith(self._tail[at:]):
                return len(self._tail) - at
        return 0


class GzipWatcher:
    """Passes compressed bytes on as they are, once it has seen that they hold no value."""

    def __init__(self, values: Mapping[bytes, bytes]) -> None:
        self._plain = Replacer(values)
        self._inflater = zlib.decompressobj(wbits=31)
        self._held = b""
        self._is_gzip = True

    def feed(self, data: bytes) -> bytes:
        self._held += data
        try:
            self._inflate(data)
        except zlib.error:  # It is a part of a file, or is wrongly labelled.
            self._is_gzip = False
        if self._plain.found or (self._plain.held and len(self._held) > _MOST_HELD):
            raise Echoed
        return b"" if self._plain.held and self._is_gzip else self.finish()

    def finish(self) -> bytes:
        rest, self._held = self._held, b""
        return rest

    def _inflate(self, data: bytes) -> None:
        while self._is_gzip and ((piece := self._inflater.decompress(data, _PIECE)) or data):
            self._plain.feed(piece)
            data = self._inflater.unconsumed_tail
            if self._inflater.eof:
                data, self._inflater = self._inflater.unused_data, zlib.decompressobj(wbits=31)


def body_filter(values: Mapping[bytes, bytes], headers: Headers) -> Replacer | GzipWatcher:
    encodings = (value.lower() for name, value in headers if name.lower() == b"content-encoding")
    return GzipWatcher(values) if any(each in _GZIP for each in encodings) else Replacer(values)
