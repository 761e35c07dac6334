"""Records as lines of text. Every value may come from the sandbox, or from a forger. No I/O."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...base.text import command_line, printable, quote
from ..chain import ENVELOPE
from ..encoding import to_json
from ..reader import Record

# Up to this much text is buffered, so that an exit status can be shown on the line of its exec.
_WINDOW = 1 << 20
HEADER = f"{'SEQ':>5} {'TIME (UTC)':12} {'VERDICT':8} {'WHERE':7} {'DECIDED':10} END  COMMAND"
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


def text_lines(records: Iterable[Record], *, colour: bool, hold: bool = True) -> Iterator[str]:
    """Yield a line for each record.

    An exit is shown on its exec's line if that is still buffered.
    """
    held: deque[_Row] = deque()
    waiting: dict[int, _Row] = {}
    size = 0
    for count, record in enumerate(records):
        if not count:
            yield HEADER
        of = record.get("exec")
        if record["event"] == "exit" and isinstance(of, int) and of in waiting:
            row = waiting.pop(of)
            row.status, row.awaits = cell(record.get("status")), None
            row.tail += failure(record)
        else:
            row = _row(record, colour)
            held.append(row)
            size += len(row.head) + len(row.tail)
            if row.awaits is not None:
                waiting[row.awaits] = row
        while held and (held[0].awaits is None or size > _WINDOW or not hold):
            row = held.popleft()
            size -= len(row.head) + len(row.tail)
            if row.awaits is not None:
                waiting.pop(row.awaits, None)
            yield str(row)
    yield from map(str, held)


def cell(value: object) -> str:
    return "" if value is None else printable(str(value))


def failure(record: Record) -> str:
    """What to add to an exec's line if its exit record says that it never started."""
    return f"  # failed: {cell(record['failure'])}" if record.get("failure") else ""


def _row(record: Record, colour: bool) -> _Row:
    head = f"{record['seq']:5} {cell(record.get('time'))[11:23]:12} "
    head += verdict_columns(record, colour)
    if record["event"] != "exec":
        return _Row(head, details(record))
    return _Row(head, describe(record), None if record.get("action") == "deny" else record["seq"])


def verdict_columns(record: Record, colour: bool) -> str:
    is_exec = record["event"] == "exec"
    kind = cell(record.get("action") if is_exec else record["event"])
    where = cell(record.get("where")) if is_exec and kind != "deny" else ""
    label, place = f"{kind:8}", f"{where:7}"
    if colour:
        label = f"\x1b[{_COLOURS.get(kind, '0') if is_exec else '2'}m{label}\x1b[0m"
        if where in ("grant", "host"):
            place = f"\x1b[{_COLOURS['escalate']}m{place}\x1b[0m"
    by = cell(record.get("decided_by")) if is_exec else ""
    # The common case stays blank, so that every other stands out.
    decided = f"by {by}" if by and (by, kind) != ("default", "run") else ""
    return f"{label} {place} {decided:10}"


def details(record: Record) -> str:
    """The fields of an event other than an exec."""
    words = _pairs({name: value for name, value in record.items() if name not in ENVELOPE})
    if record["event"] == "start":
        words[:0] = cell(record.get("time"))[:10], f"session={cell(record.get('session'))}"
    return " ".join(words)


def _pairs(fields: Record) -> list[str]:
    return [
        f"{printable(name)}={_value(value)}"
        for name, value in fields.items()
        if value not in (None, "", [])
    ]


def _value(value: object) -> str:
    if isinstance(value, list):
        return "[" + command_line(map(str, value)) + "]"
    if isinstance(value, dict):
        given = ((k, v) for k, v in value.items() if v)
        return "(" + " ".join(printable(k) + _amount(v) for k, v in given) + ")"
    return quote(value) if isinstance(value, str) else cell(value)


def _amount(value: object) -> str:
    if value is True:
        return ""
    return "=" + ",".join(quote(str(v)) for v in (value if isinstance(value, list) else [value]))


def describe(record: Record) -> str:
    """An exec's command, and what allowed or denied it."""
    return command(record) + _why(record)


def command(record: Record) -> str:
    argv = record.get("argv")
    words = list(map(str, argv)) if isinstance(argv, list) else []
    program = str(record.get("program", ""))
    # The caller chooses argv[0] freely, so it must not stand in for another program.
    if words and words[0].rpartition("/")[2] == program.rpartition("/")[2]:
        return command_line(words)
    return f"[{quote(program)}] {command_line(words)}"


def _why(record: Record) -> str:
    notes = [cell(record.get("rule")), cell(record.get("approval"))]
    if grant := record.get("grant"):
        notes.append(f"grant{_value(grant)}")
    if record.get("watch") is False:
        notes.append("unwatched")
    # The reason comes last, since it may quote the sandbox.
    text = ": ".join(filter(None, [", ".join(filter(None, notes)), cell(record.get("reason"))]))
    return f"  # {text}" if text else ""
