"""What a command has set on the terminal, so that a question can undo it and put it back. No I/O.

The command writes these sequences itself, and can mislead this module. That can spoil only its own
screen, since `approval/prompt.py` resets whatever could hide a question.
"""

from __future__ import annotations

import re

_SETTING = re.compile(rb"\x1b(?:\[([?>]?)([\d;]{0,64})([hlmr])|c)")
_UNFINISHED = re.compile(
    rb"(?:\x1b(?:\[[0-?]*[ -/]*|[\]P_^X][^\x07\x1b]*\x1b?|[ -/]*)"
    rb"|[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z"
)
_LONGEST_UNFINISHED = 4096

_ALTERNATE_SCREENS = (47, 1047, 1049)
# These make the terminal send text of its own: for the mouse, the focus, a paste, a change of
# colour scheme and a change of size.
_REPORTS = (9, 1000, 1001, 1002, 1003, 1004, 2004, 2031, 2048)
_WRAP, _CURSOR = 7, 25
_KEPT = frozenset((*_REPORTS, _WRAP, _CURSOR))

_CANCEL = b"\x18\x1b\\"  # ends a sequence that was left open
_CLEAR = b"\x1b[r\x1b[0m\x1b[H\x1b[2J"


class Screen:
    def __init__(self) -> None:
        self.alternate = False
        self.margins = b""
        self._modes: dict[int, bool] = {}  # in the order set, since the last mouse mode wins
        self._other_keys = b""  # xterm's modifyOtherKeys
        self._unfinished = b""

    def follow(self, output: bytes) -> None:
        output = self._unfinished + output
        for found in _SETTING.finditer(output):
            kind, numbers, final = found.groups()
            if final is None:  # a full reset
                self.alternate, self.margins, self._other_keys = False, b"", b""
                self._modes.clear()
            elif kind == b"?" and final in b"hl":
                for number in filter(None, numbers.split(b";")):
                    self._set(int(number), final == b"h")
            elif (kind, final) == (b">", b"m") and numbers.partition(b";")[0] in (b"4", b""):
                self._other_keys = found[0]
            elif (kind, final) == (b"", b"r"):
                self.margins = found[0] if numbers else b""
        rest = _UNFINISHED.search(output[-_LONGEST_UNFINISHED:])
        self._unfinished = rest[0] if rest else b""

    def _set(self, mode: int, on: bool) -> None:
        if mode in _ALTERNATE_SCREENS:
            self.alternate = on
        elif mode in _KEPT:
            self._modes.pop(mode, None)
            self._modes[mode] = on

    def suspend(self, whole: bool) -> bytes:
        """Make keys arrive as plain text. With `whole`, also give the question an empty screen."""
        parts = [_CANCEL, *(b"\x1b[?%dl" % mode for mode in _REPORTS if self._modes.get(mode))]
        if self._other_keys:
            parts.append(b"\x1b[>4;0m")
        if whole:
            parts += b"\x1b7" if self.alternate else b"\x1b[?1049h", _CLEAR
        return b"".join(parts)

    def undo(self) -> bytes:
        """Put back what a command has left set, because it was ended before it could."""
        parts = [self.suspend(whole=False), b"\x1b[0m"]
        if self.margins:
            parts.append(b"\x1b7\x1b[r\x1b8")
        if self.alternate:
            parts.append(b"\x1b[?1049l")
        parts += (b"\x1b[?%dh" % mode for mode in (_WRAP, _CURSOR) if not self._modes.get(mode, 1))
        return b"".join(parts)

    def resume(self, whole: bool) -> bytes:
        """Undo `suspend`. A program on the alternate screen must then draw it again."""
        parts = []
        if whole:
            parts.append(_CLEAR + b"\x1b8" if self.alternate else b"\x1b[?1049l")
        if self.margins:  # Setting them moves the cursor.
            parts += b"\x1b7", self.margins, b"\x1b8"
        parts += (b"\x1b[?%d%c" % (mode, b"lh"[on]) for mode, on in self._modes.items())
        return b"".join((*parts, self._other_keys, self._unfinished))
