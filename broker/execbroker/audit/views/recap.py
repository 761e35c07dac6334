"""A few lines on what a session denied, escalated and reached. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from ...base.text import quote
from ..reader import Record
from . import wording
from .context import link, refused

_MOST_NAMED = 4
_LONGEST = 60


def _entry(record: Record) -> tuple[str, str] | None:
    event = record["event"]
    if event == "connect":
        return "refused hosts" if refused(record) else "reached", wording.endpoint(record)
    if event == "file" and refused(record):
        path = quote(str(record.get("path")))
        return "refused writes", path if len(path) <= _LONGEST else f"...{path[3 - _LONGEST :]}"
    if event == "exec" and refused(record):
        return "denied", wording.command(record)
    # The first command is the agent itself.
    if event == "exec" and record.get("action") == "escalate" and record.get("parent") is not None:
        return "escalated", wording.command(record)
    return None


def recap(records: Iterable[Record]) -> Iterator[str]:
    headings = ("denied", "escalated", "reached", "unreachable", "refused hosts", "refused writes")
    found: dict[str, Counter[str]] = {heading: Counter() for heading in headings}
    connections: dict[int | None, str] = {}
    for record in records:
        if entry := _entry(record):
            heading, words = entry
            words = words if len(words) <= _LONGEST else f"{words[: _LONGEST - 3]}..."
            found[heading][words] += 1
            if heading == "reached":
                connections[record["seq"]] = words
        elif record["event"] == "disconnect":
            host = connections.pop(link(record, "connect"), None)
            if host and record.get("failure") and not record.get("received"):
                found["reached"] -= Counter([host])
                found["unreachable"][host] += 1
    for heading, counts in found.items():
        commonest = counts.most_common(_MOST_NAMED)
        named = [words if n == 1 else f"{words} ({n} times)" for words, n in commonest]
        if len(counts) > _MOST_NAMED:
            named.append(f"and {len(counts) - _MOST_NAMED} more")
        if named or heading in headings[:3]:
            yield f"{heading}: {', '.join(named) or 'nothing'}"
