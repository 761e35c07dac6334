"""Records as lines of text, in the log's order. No I/O."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..encoding import to_json
from ..reader import Record
from . import wording
from .context import EFFECTS, awaits_hash, refused, sequel_of
from .layout import Layout
from .wording import Words, cell

# Up to this much text is buffered, so that an exit status can be shown on the line of its exec.
_WINDOW = 1 << 20


@dataclass(slots=True)
class Row:
    """A record, together with the later records that complete it."""

    head: str
    """The columns before its exit status."""
    record: Record
    words: Words
    awaits_end: bool
    awaits_hash: bool
    end: Record | None = None
    """Its `exit` or `disconnect`."""

    @classmethod
    def of(cls, record: Record, head: str) -> Row:
        # Only a writable program's words change when its hash comes, so the rest keep little.
        kept = record if record.get("writable") else {"seq": record["seq"]}
        awaits_end = record["event"] in ("exec", "connect") and not refused(record)
        return cls(head, kept, wording.describe(record), awaits_end, awaits_hash(record))

    def complete(self, sequel: Record) -> None:
        if sequel["event"] != "program":
            kept = ("event", "status", "duration", "sent", "received", "failure")
            self.end = {name: sequel[name] for name in kept if name in sequel}
            self.awaits_end = False
            return
        self.awaits_hash = False
        if self.record.get("writable"):
            late = {name: sequel[name] for name in ("sha256", "_written") if name in sequel}
            self.words = wording.describe(self.record | late)

    @property
    def status(self) -> str:
        return cell(self.end.get("status")) if self.end else ""

    @property
    def final_words(self) -> Words:
        ending = wording.ending(self.end) if self.end else ""
        return Words(self.words.what, ", ".join(filter(None, [ending, self.words.notes])))


def json_line(record: Record) -> str:
    """The record as JSON, with nothing in it that a terminal would act on."""
    text = to_json(record).decode()
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _json_escape(char) for char in text)


def _json_escape(char: str) -> str:
    return "\\u007f" if char == "\x7f" else json.dumps(char)[1:-1]


def text_lines(records: Iterable[Record], layout: Layout, *, hold: bool = True) -> Iterator[str]:
    """Yield a line for each record.

    An exit, a disconnect or a hash is shown on the line that it completes, if that is still
    buffered.
    """
    held: deque[tuple[Row, int]] = deque()  # each with its size
    by_seq: dict[int | None, Row] = {}
    size = 0
    for count, record in enumerate(records):
        if not count:
            time = "" if layout.narrow else f"{'TIME (UTC)':13}"
            yield layout.line(f"  SEQ {time}{'VERDICT':8} {'WHERE':7} {'DECIDED':10} END  COMMAND")
        if earlier := by_seq.get(sequel_of(record)):
            earlier.complete(record)
        else:
            row = _row(record, layout)
            held.append((row, length := len(row.head) + sum(map(len, row.words))))
            size += length
            if record["event"] in ("exec", "connect"):
                by_seq[record["seq"]] = row
        while held:
            first, length = held[0]
            if hold and size <= _WINDOW and (first.awaits_end or first.awaits_hash):
                break
            held.popleft()
            size -= length
            by_seq.pop(first.record["seq"], None)
            yield from _lines(first, layout)
    for row, _ in held:
        yield from _lines(row, layout)


def _row(record: Record, layout: Layout) -> Row:
    time = "" if layout.narrow else f"{cell(record.get('time'))[11:23]:13}"
    row = Row.of(record, f"{record['seq']:5} {time}{layout.verdict_columns(record)}")
    if record["event"] in EFFECTS:
        notes = filter(None, [f"from {wording.author(record)}", row.words.notes])
        row.words = Words(row.words.what, ", ".join(notes))
    return row


def _lines(row: Row, layout: Layout) -> Iterator[str]:
    return layout.lines(f"{row.head} {row.status:>3}  ", row.final_words)
