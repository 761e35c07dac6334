"""A few lines on what a session denied, escalated and reached. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from ..reader import Record
from . import wording
from .context import refused

_MOST_NAMED = 4
_LONGEST = 60


def _entry(record: Record) -> tuple[str, str] | None:
    event = record["event"]
    if event == "connect":
        return "refused hosts" if refused(record) else "reached", wording.endpoint(record)
    if event == "file" and refused(record):
        return "refused writes", wording.change(record)
    if event == "exec" and refused(record):
        return "denied", wording.command(record)
    # The first command is the agent itself.
    if event == "exec" and record.get("action") == "escalate" and record.get("parent") is not None:
        return "escalated", wording.command(record)
    return None


def recap(records: Iterable[Record]) -> Iterator[str]:
    headings = ("denied", "escalated", "reached", "refused hosts", "refused writes")
    found: dict[str, Counter[str]] = {heading: Counter() for heading in headings}
    for heading, words in filter(None, map(_entry, records)):
        found[heading][words if len(words) <= _LONGEST else f"{words[: _LONGEST - 3]}..."] += 1
    for heading, counts in found.items():
        commonest = counts.most_common(_MOST_NAMED)
        named = [words if n == 1 else f"{words} ({n} times)" for words, n in commonest]
        if len(counts) > _MOST_NAMED:
            named.append(f"and {len(counts) - _MOST_NAMED} more")
        if named or not heading.startswith("refused"):
            yield f"{heading}: {', '.join(named) or 'nothing'}"
