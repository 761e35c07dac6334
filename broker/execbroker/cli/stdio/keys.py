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
_LONGEST_UNFINISHED = 256


class Keys:
    def __init__(self) -> None:
        self.count = 0
        """It rises when input holds a key. Replies and reports of focus or the mouse are none."""
        self._unfinished = b""

    def follow(self, data: bytes) -> None:
        data = self._unfinished + data
        rest = _SEQUENCE.sub(lambda found: b"k" if _KEY.fullmatch(found[0]) else b"", data)
        tail = _UNFINISHED.search(rest)
        self._unfinished = tail[0] if tail else b""
        self.count += len(rest) > len(self._unfinished)
        if len(self._unfinished) > _LONGEST_UNFINISHED:
            self._unfinished = self._unfinished[:2] + self._unfinished[-1:]
