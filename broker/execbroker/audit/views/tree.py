"""One log's execs, drawn as a tree. No I/O, and no recursion: a chain can be any length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..reader import Record
from . import listing
from .selection import Filter

HEADER = f"{'SEQ':>5} {'VERDICT':8} {'WHERE':7} {'DECIDED':10} END {'TOOK':>7}  COMMAND"
# Deeper lines give their depth as a number, so that a long chain's output is not quadratic in size.
_MAX_INDENT = 20


@dataclass(slots=True)
class _Node:
    head: str
    tail: str
    parent: _Node | None
    status: str = ""
    took: str = ""
    shown: bool = False
    children: list[_Node] | None = None


def duration(seconds: object) -> str:
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
        return ""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def lines(records: Iterable[Record], wanted: Filter, *, colour: bool, plain: bool) -> Iterator[str]:
    """The execs that match, under their ancestors. One whose parent is lost becomes a root."""
    nodes: list[_Node] = []
    by_seq: dict[int, _Node] = {}
    title = ""
    for record in records:
        event = record["event"]
        of = record.get("parent" if event == "exec" else "exec")
        other = by_seq.get(of) if isinstance(of, int) else None
        if event == "exec":
            head = f"{record['seq']:5} {listing.verdict_columns(record, colour)}"
            nodes.append(_Node(head, listing.describe(record), other))
            by_seq[record["seq"]] = nodes[-1]
            node = nodes[-1] if wanted.matches(record) else None
            while node and not node.shown:
                node.shown, node = True, node.parent
        elif event == "exit" and other:
            other.status = listing.cell(record.get("status"))
            other.tail += listing.failure(record)
            other.took = duration(record.get("duration"))
        elif event == "start":
            title = listing.details(record)

    roots: list[_Node] = []
    for node in nodes:
        if node.shown and node.parent:
            node.parent.children = node.parent.children or []
            node.parent.children.append(node)
        elif node.shown:
            roots.append(node)
    if roots:
        yield from filter(None, [title, HEADER])
        yield from _draw(roots, plain)


def _draw(roots: list[_Node], plain: bool) -> Iterator[str]:
    fork, corner, stem = ("|- ", "`- ", "|  ") if plain else ("├─ ", "└─ ", "│  ")
    stack = [(node, "", 0, True) for node in reversed(roots)]
    while stack:
        node, indent, depth, last = stack.pop()
        branch = (corner if last else fork) if depth else ""
        if depth > _MAX_INDENT:
            branch += f"({depth}) "
        yield f"{node.head} {node.status:>3} {node.took:>7}  {indent}{branch}{node.tail}"
        if 0 < depth <= _MAX_INDENT:
            indent += "   " if last else stem
        children = reversed(node.children or [])
        stack.extend((child, indent, depth + 1, not n) for n, child in enumerate(children))
