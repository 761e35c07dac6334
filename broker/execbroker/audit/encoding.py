"""Strict JSON that keeps bytes which are not UTF-8. No I/O.

Strict parsers reject or mangle a lone surrogate. So such a byte is written as U+FFFD and two hex
digits, and a real U+FFFD is doubled. A string stays a string, whatever it holds.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

import msgspec

_MARK = "\ufffd"
_MARK_UTF8 = _MARK.encode()
_UNSAFE = "[\ufffd\ud800-\udfff]"  # slow to compile, and seldom needed
_ESCAPED = "\ufffd(\ufffd|[89a-f][0-9a-f])"

_encode = msgspec.json.Encoder(enc_hook=os.fspath).encode
_decode = msgspec.json.Decoder().decode


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:
        return f"{_MARK}{code & 0xFF:02x}"
    # Any other surrogate stands for no byte. Only text from the application can hold one.
    return _MARK * 2 if match[0] == _MARK else f"\\u{code:04x}"


def _unescape(match: re.Match[str]) -> str:
    return _MARK if match[1] == _MARK else chr(0xDC00 + int(match[1], 16))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value


def to_json(value: object) -> bytes:
    """One line of JSON as the log has it, without the newline."""
    try:
        data = _encode(value)
        if data.isascii() or _MARK_UTF8 not in data:
            return data
    except UnicodeEncodeError:
        pass
    plain = msgspec.to_builtins(value, enc_hook=os.fspath)
    return _encode(_map_strings(plain, lambda text: re.sub(_UNSAFE, _escape, text)))


def from_json(data: bytes) -> Any:
    """The inverse of `to_json`."""
    value = _decode(data)
    if data.isascii() or _MARK_UTF8 not in data:
        return value
    return _map_strings(value, lambda text: re.sub(_ESCAPED, _unescape, text))
