"""Records as lines of text. Every value may come from the sandbox, or from a forger. No I/O."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..text import command_line, printable, quote
from .chain import ENVELOPE
from .encoding import to_json
from .reader import Record

# How much text is held back in the hope of putting an exec's status on its own line.
_WINDOW = 1 << 20
_COLOURS = {"run": "32", "escalate": "1;33", "deny": "1;31"}


@dataclass(slots=True)
class _Row:
    head: str
    tail: str
    awaits: int | None = None
    """The exec whose exit would fill in the status."""
    status: str = ""

    def __str__(self) -> str:
        return f"{self.head} {self.status:>3}  {self.tail}".rstrip()


def json_line(record: Record) -> str:
    """The record as JSON, with nothing in it that a terminal would act on."""
    text = to_json(record).decode()
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _json_escape(char) for char in text)


def _json_escape(char: str) -> str:
    return "\\u007f" if char == "\x7f" else json.dumps(char)[1:-1]


def text_lines(records: Iterable[Record], *, colour: bool) -> Iterator[str]:
    """A line for each record, except that an exit joins its exec if that is still held."""
    held: deque[_Row] = deque()
    waiting: dict[int, _Row] = {}
    size = 0
    for count, record in enumerate(records):
        if not count:
            yield f"{'SEQ':>5} {'TIME (UTC)':12} {'VERDICT':8} {'WHERE':7} END  COMMAND"
        of = record.get("exec")
        if record["event"] == "exit" and isinstance(of, int) and of in waiting:
            row = waiting.pop(of)
            row.status, row.awaits = _text(record.get("status")), None
        else:
            row = _row(record, colour)
            held.append(row)
            size += len(row.head) + len(row.tail)
            if row.awaits is not None:
                waiting[row.awaits] = row
        while held and (held[0].awaits is None or size > _WINDOW):
            row = held.popleft()
            size -= len(row.head) + len(row.tail)
            if row.awaits is not None:
                waiting.pop(row.awaits, None)
            yield str(row)
    yield from map(str, held)


def _text(value: object) -> str:
    return "" if value is None else printable(str(value))


def _row(record: Record, colour: bool) -> _Row:
    is_exec = record["event"] == "exec"
    kind = _text(record.get("action") if is_exec else record["event"])
    denied = kind == "deny"
    label = f"{kind:8}"
    if colour:
        label = f"\x1b[{_COLOURS.get(kind, '0') if is_exec else '2'}m{label}\x1b[0m"
    where = _text(record.get("where")) if is_exec and not denied else ""
    head = f"{record['seq']:5} {_text(record.get('time'))[11:23]:12} {label} {where:7}"
    if is_exec:
        return _Row(head, _command(record) + _why(record), None if denied else record["seq"])
    details = [
        f"{printable(name)}={quote(value) if isinstance(value, str) else _text(value)}"
        for name, value in record.items()
        if name not in ENVELOPE and value is not None
    ]
    if record["event"] == "start":
        details[:0] = _text(record.get("time"))[:10], f"session={_text(record.get('session'))}"
    return _Row(head, " ".join(details))


def _command(record: Record) -> str:
    argv = record.get("argv")
    words = list(map(str, argv)) if isinstance(argv, list) else []
    program = str(record.get("program", ""))
    # The caller chooses argv[0] freely, so it must not stand in for another program.
    if words and words[0].rpartition("/")[2] == program.rpartition("/")[2]:
        return command_line(words)
    return f"[{quote(program)}] {command_line(words)}"


def _why(record: Record) -> str:
    notes = [_text(record.get(name)) for name in ("rule", "approval", "reason")]
    return "  # " + ": ".join(filter(None, notes)) if any(notes) else ""
