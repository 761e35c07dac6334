"""Keeping a thousand downloads from burying the rest of a log. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..reader import Record
from .context import is_routine_read, link

SHOWN = 5
"""So many of one program's reads from one host are shown before the rest are only counted."""

_MOST_PROGRAMS = 1024
_ALIKE = ("host", "port", "scheme", "credential", "credentials", "rule")
_Owner = tuple[str, int | None]


@dataclass(slots=True)
class _Run:
    last: Record
    count: int = 0


def folded(records: Iterable[Record]) -> Iterator[Record]:
    """The records, less most of the reads that were allowed with no question.

    When a program ends, its last read stands for those left out, and has their number as `_more`.
    """
    runs: dict[_Owner, dict[str, _Run]] = {}

    def rest(owner: _Owner) -> Iterator[Record]:
        for run in runs.pop(owner, {}).values():
            if run.count > SHOWN:
                yield run.last | {"_more": run.count - SHOWN - 1}

    for record in records:
        event = record["event"]
        if is_routine_read(record):
            field = "connect" if link(record, "exec") is None else "exec"
            own = runs.setdefault((field, link(record, field)), {})
            run = own.setdefault(repr([record.get(name) for name in _ALIKE]), _Run(record))
            run.last, run.count = record, run.count + 1
            if len(runs) > _MOST_PROGRAMS:
                yield from rest(next(iter(runs)))
            if run.count > SHOWN:
                continue
        elif event in ("exit", "disconnect"):
            field = "exec" if event == "exit" else "connect"
            yield from rest((field, link(record, field)))
        elif event in ("start", "seal"):
            for owner in list(runs):
                yield from rest(owner)
        yield record
    for owner in list(runs):
        yield from rest(owner)
