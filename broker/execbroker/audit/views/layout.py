"""Fitting lines to a terminal. No I/O."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from ...base.text import cells
from ..reader import Record
from . import wording
from .context import JUDGED

_COLOURS = {"run": "32", "allow": "32", "escalate": "1;33", "deny": "1;31", "refused": "1;31"}
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")


@dataclass(frozen=True, slots=True)
class Layout:
    width: int | None = None
    """None if lines may be of any length."""
    colour: bool = False
    ascii: bool = False

    @property
    def narrow(self) -> bool:
        """Whether a view should leave out its least needed column."""
        return self.width is not None and self.width < 100

    def paint(self, text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self.colour else text

    def line(self, head: str, text: str = "", code: str = "") -> str:
        """`head` and as much of `text` as fits. Only `head` may hold colours."""
        if self.width is not None:
            room = self.width - _width(head)
            if room < 4:
                head, text, room = "", _COLOUR_CODE.sub("", head) + text, self.width
            text = self.cut(text, room)
        return (head + (self.paint(text, code) if code else text)).rstrip()

    def cut(self, text: str, room: int) -> str:
        mark = "..." if self.ascii else "…"
        if self.ascii:
            text = text.encode("ascii", "backslashreplace").decode()
        if cells(text) <= room:
            return text
        if (room := room - len(mark)) < 0:
            return ""
        kept = text[: bisect_right(range(len(text)), room, key=lambda i: cells(text[: i + 1]))]
        return kept + " " * (room - cells(kept)) + mark  # The space is for half a wide character.

    def lines(self, head: str, words: wording.Words, stems: str = "") -> Iterator[str]:
        """One line, or two if the notes do not fit, so that a long command cannot hide them.

        `stems` continues a tree's branches through the second line.
        """
        what, notes = words
        whole = f"{what}  # {notes}" if notes else what
        if self.width is None or not notes or _width(head) + cells(whole) <= self.width:
            yield self.line(head, whole)
        else:
            yield self.line(head, what)
            yield self.line(stems or " " * _width(head), f"# {notes}")

    def verdict_columns(self, record: Record) -> str:
        kind, where = wording.verdict(record), wording.place(record)
        judged = record["event"] in JUDGED
        label = self.paint(f"{kind:8}", _COLOURS.get(kind, "0" if judged else "2"))
        place = f"{where:7}"
        if where in ("grant", "host"):
            place = self.paint(place, _COLOURS["escalate"])
        by = wording.cell(record.get("decided_by")) if judged else ""
        # The common case stays blank, so that every other stands out.
        decided = f"by {by}" if by and (by, kind) != ("default", "run") else ""
        # A long event name may run on into the columns that it leaves empty.
        return f"{label} {place} {decided:10}" if judged else label + " " * (27 - max(8, len(kind)))


def _width(head: str) -> int:
    return cells(_COLOUR_CODE.sub("", head))
