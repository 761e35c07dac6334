"""Telling a person's keys from what a terminal sends by itself. No I/O."""

from __future__ import annotations

import re

_STRING = rb"\x1b[\]P_^X][^\x07\x1b\r]*"  # No reply holds an Enter, so Alt-] hides no more keys.
_SEQUENCE = re.compile(
    rb"\x1b\[M...|\x1b\[(?!M)[0-?]*[ -/]*[@-~]|%s(?:\x07|\x1b\\)" % _STRING, re.S
)
_UNFINISHED = re.compile(rb"(?:\x1b(?:\[M.{0,2}|\[[0-?]*[ -/]*)?|%s\x1b?)\Z" % _STRING, re.S)
# These are the arrows, the editing and function keys, a paste, and any key in kitty's protocol.
_KEY = re.compile(rb"\x1b\[[\d;:]*[ABCDFHZu~]")
_KITTY = re.compile(rb"\x1b\[(\d{1,7})[\d:]*(?:;(\d{0,3})(?::(\d))?)?(?:;[\d:]*)?u")
_SHIFT, _LOCKS, _RELEASE = 1, 64 | 128, b"3"
_FUNCTION_KEYS = range(0xE000, 0xF900)
_PASTED = b"\x1b[201~"
_LINE_ENDS, _ERASE = b"\r\n\x03\x15", b"\x08\x7f"  # with Ctrl-C and Ctrl-U
_LONGEST_UNFINISHED = 256


def _plain(found: re.Match[bytes]) -> bytes:
    """What a sequence does to a line of text, as one byte. NUL is a key that does nothing to it."""
    if found[0] == _PASTED:
        return b"k"
    if (key := _KITTY.fullmatch(found[0])) and key[3] != _RELEASE:
        code, held = int(key[1]), (int(key[2] or 1) - 1) & ~_LOCKS
        if not held and code < 128:
            return bytes([code])
        if held in (0, _SHIFT) and code not in _FUNCTION_KEYS:
            return b"k"
    return b"\0" if _KEY.fullmatch(found[0]) else b""


class Keys:
    def __init__(self) -> None:
        self.count = 0
        """It rises when input holds a key. Replies and reports of focus or the mouse are none."""
        self.written = 0
        """About how much text has been typed since the last Enter."""
        self._unfinished = b""

    def follow(self, data: bytes) -> None:
        data = self._unfinished + data
        rest = _SEQUENCE.sub(_plain, data)
        tail = _UNFINISHED.search(rest)
        self._unfinished = tail[0] if tail else b""
        self.count += len(rest) > len(self._unfinished)
        for byte in rest[: len(rest) - len(self._unfinished)]:
            if byte in _LINE_ENDS:
                self.written = 0
            elif byte in _ERASE:
                self.written = max(self.written - 1, 0)
            elif byte >= 0x20 and byte & 0xC0 != 0x80:  # The rest of a UTF-8 character is none.
                self.written += 1
        if len(self._unfinished) > _LONGEST_UNFINISHED:
            self._unfinished = self._unfinished[:2] + self._unfinished[-1:]
