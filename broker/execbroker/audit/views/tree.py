"""One log's execs, with their connections, requests and changed files, drawn as a tree.

There is no I/O here, and no recursion, since a chain can be any length.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..reader import Record
from .context import EFFECTS, link, sequel_of
from .folding import folded
from .layout import Layout
from .listing import Row
from .selection import Filter, Matcher
from .wording import details, duration

# Deeper lines give their depth as a number, so that a long chain's output is not quadratic in size.
_MAX_INDENT = 20


@dataclass(slots=True)
class _Node:
    row: Row
    parent: _Node | None
    shown: bool = False
    children: list[_Node] | None = None


def _marked(records: Iterable[Record], wanted: Filter) -> Iterator[Record]:
    """Set `_matches` on each. A request that does not match must not be counted in a fold."""
    matcher = Matcher(wanted)
    for record in records:
        record["_matches"] = matcher.matches(record)
        if record["_matches"] or record["event"] != "request":
            yield record


def lines(
    records: Iterable[Record], wanted: Filter, layout: Layout, *, fold: bool = True
) -> Iterator[str]:
    """The records that match, under their ancestors. One whose parent is lost becomes a root."""
    nodes: list[_Node] = []
    by_seq: dict[int | None, _Node] = {}
    marked, title = _marked(records, wanted), ""
    for record in folded(marked) if fold else marked:
        event, matches = record["event"], record.pop("_matches")
        if event == "exec" or (event in (*EFFECTS, "turn", "allow") and matches):
            parent = by_seq.get(link(record, "parent" if event == "exec" else "exec"))
            head = f"{record['seq']:5} {layout.verdict_columns(record)}"
            nodes.append(_Node(Row.of(record, head), parent))
            by_seq[record["seq"]] = nodes[-1]
            node = nodes[-1] if matches else None
            while node and not node.shown:
                node.shown, node = True, node.parent
        elif earlier := by_seq.get(sequel_of(record)):
            earlier.row.complete(record)
        elif event == "start":
            title = details(record)

    roots: list[_Node] = []
    for node in nodes:
        if node.shown and node.parent:
            node.parent.children = node.parent.children or []
            node.parent.children.append(node)
        elif node.shown:
            roots.append(node)
    if roots:
        took = "" if layout.narrow else f"{'TOOK':>8}"
        columns = f"  SEQ {'VERDICT':8} {'WHERE':7} {'DECIDED':10} END{took}  "
        if title:
            yield layout.line("", title)
        yield layout.line(columns, "COMMAND")
        yield from _draw(roots, layout, len(columns))


def _draw(roots: list[_Node], layout: Layout, margin: int) -> Iterator[str]:
    fork, corner, stem = ("|- ", "`- ", "|  ") if layout.ascii else ("├─ ", "└─ ", "│  ")
    deepest = _MAX_INDENT
    if layout.width is not None:  # the branches get at most half of the room
        deepest = max(1, min(deepest, (layout.width - margin) // 6))
    stack = [(node, "", 0, True) for node in reversed(roots)]
    while stack:
        node, indent, depth, last = stack.pop()
        branch = (corner if last else fork) if depth else ""
        if depth > deepest:
            branch += f"({depth}) "
        row = node.row
        took = "" if layout.narrow else f"{duration((row.end or {}).get('duration')):>8}"
        head = f"{row.head} {row.status:>3}{took}  {indent}{branch}"
        if 0 < depth <= deepest:
            indent += "   " if last else stem
        stems = " " * margin + indent + (stem if node.children else "   ")
        yield from layout.lines(head, row.final_words, stems)
        children = reversed(node.children or [])
        stack.extend((child, indent, depth + 1, not n) for n, child in enumerate(children))
