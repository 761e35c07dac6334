"""Applying the agent's change to something that the user may have changed meanwhile. No I/O."""

from __future__ import annotations

import difflib
import json
import stat
from collections.abc import Iterator

from msgspec import Struct

from ..base.content import Content
from ..filestops.edits import Edit
from . import documents
from .documents import Document, Key

Values = dict[Key, str]
"""Each value of a settings file as JSON text. Empty text stands for a key that is absent."""


class KeyChange(Struct, frozen=True):
    path: str
    key: Key
    before: str
    after: str
    syntax: str
    """The ending of the agent's name for the file. `path` may be a link's target, with another."""


def values_of(document: Document) -> Values:
    leaves = documents.leaves(document)
    return {key: json.dumps(value, sort_keys=True, default=str) for key, value in leaves}


def merged_value(change: KeyChange, now: str) -> str | None:
    """The key's new value, or None if that would overwrite another change. Lists merge by item."""
    if now in (change.before, change.after):
        return change.after
    before, after, items = (json.loads(text or "[]") for text in (change.before, change.after, now))
    if not all(isinstance(each, list) for each in (before, after, items)):
        return None
    items = [item for item in items if item in after or item not in before]
    items += [item for item in after if item not in before and item not in items]
    return json.dumps(items, sort_keys=True) if items or (now and change.after) else ""


def merged_file(edit: Edit, now: Content) -> Content | None:
    """The file's new content, or None if that would overwrite another change."""
    if now in (edit.before, edit.after):
        return edit.after
    base = edit.before if edit.before.kind else now._replace(data=b"")
    if any(each.kind != stat.S_IFREG or b"\0" in each.data for each in (base, edit.after, now)):
        return None
    if not edit.before.kind and not edit.path.endswith(".md"):
        return None  # Two new notes can follow each other, and two new scripts cannot.
    lines, result, done = base.data.splitlines(keepends=True), list[bytes](), 0
    hunks = dict.fromkeys([*_hunks(lines, now.data), *_hunks(lines, edit.after.data)])
    for start, end, text in sorted(hunks, key=lambda hunk: hunk[:2]):
        if start < done:
            return None
        result += [*lines[done:start], text]
        done = end
    *whole, last = [b"", *filter(None, [*result, *lines[done:]])]
    data = b"".join(part.removesuffix(b"\n") + b"\n" for part in whole if part) + last
    return Content(
        stat.S_IFREG, now.mode if edit.after.mode == base.mode else edit.after.mode, data
    )


def _hunks(lines: list[bytes], data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each range of `lines` that `data` replaces, with the new text."""
    new = data.splitlines(keepends=True)
    old, now = ([line.removesuffix(b"\n") for line in each] for each in (lines, new))
    for tag, start, end, first, last in difflib.SequenceMatcher(None, old, now).get_opcodes():
        if tag != "equal":
            yield start, end, b"".join(new[first:last])
