"""A few lines on what a session denied, escalated, reached and sent. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator

from ...base.text import quote
from ..reader import Record
from . import wording
from .context import link, refused

_MOST_NAMED = 4
_LONGEST = 60
_LONGEST_REQUEST = 160
_ALWAYS = ("denied", "escalated", "reached")
_REFUSALS = ("refused hosts", "refused requests", "refused reads", "refused writes")
_HEADINGS = (*_ALWAYS, "pushed", "sent", "unreachable", *_REFUSALS)


def _entry(record: Record) -> tuple[str, str] | None:
    event = record["event"]
    if event == "connect" and refused(record):
        return "refused hosts", wording.endpoint(record)
    if event == "request" and refused(record):
        return "refused requests", wording.request(record)
    if event == "request" and record.get("push"):
        return "pushed", wording.request(record).removeprefix("push ")
    if event == "request" and not record.get("reads"):
        return "sent", wording.request(record)
    if event == "file" and refused(record):
        path = quote(str(record.get("path")))
        heading = "refused reads" if record.get("change") == "read" else "refused writes"
        return heading, path if len(path) <= _LONGEST else f"...{path[3 - _LONGEST :]}"
    if event == "exec" and refused(record):
        return "denied", wording.command(record)
    # The first command is the agent itself.
    if event == "exec" and record.get("action") == "escalate" and record.get("parent") is not None:
        return "escalated", wording.command(record)
    return None


def _reaching(record: Record) -> int | None:
    """The `seq` of the connection that this takes to its server, or over SSH that of the exec.

    A connection to an opened host ends at the broker until a request on it is allowed.
    """
    if refused(record):
        return None
    if record["event"] == "request":
        return link(record, "connect") or link(record, "exec")
    return (
        link(record, "seq") if record["event"] == "connect" and not record.get("opened") else None
    )


def _cut(words: str, longest: int) -> str:
    return words if len(words) <= longest else f"{words[: longest - 3]}..."


def recap(records: Iterable[Record], always: Container[str] = _ALWAYS) -> Iterator[str]:
    """The headings in `always` get a line even if there is nothing under them."""
    found: dict[str, Counter[str]] = {heading: Counter() for heading in _HEADINGS}
    connections: dict[int | None, str] = {}
    for record in records:
        if (seq := _reaching(record)) is not None and seq not in connections:
            connections[seq] = _cut(wording.endpoint(record), _LONGEST)
            found["reached"][connections[seq]] += 1
        if entry := _entry(record):
            heading, words = entry
            longest = _LONGEST_REQUEST if record["event"] == "request" else _LONGEST
            found[heading][_cut(words, longest)] += 1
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
        if named or heading in always:
            yield f"{heading}: {', '.join(named) or 'nothing'}"
