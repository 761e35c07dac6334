"""What a sandbox holds in the place of a real value."""

from __future__ import annotations

import os
import string

from ..secrets.shapes import public_prefix

_PREFIX, _LENGTH = "execbroker_", 40  # for a value that has not been fetched yet
_FEWEST_RANDOM = 8
_ALPHABET = string.ascii_letters + string.digits


def placeholder_for(value: str | None) -> str:
    """Random text with the value's public prefix and its length, since clients check both."""
    prefix = _PREFIX if value is None else public_prefix(value)
    size = max((_LENGTH if value is None else len(value)) - len(prefix), _FEWEST_RANDOM)
    return prefix + "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in os.urandom(size))


class Placeholders:
    """One session's placeholders."""

    def __init__(self) -> None:
        self._made: dict[str, str] = {}

    def of(self, key: str, value: str | None = None) -> str:
        """The same text for each call with this key. The first call's `value` gives it its form."""
        if key not in self._made:
            self._made[key] = placeholder_for(value)
        return self._made[key]
