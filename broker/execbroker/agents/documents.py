"""The keys of an agent's own settings files. No I/O."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

Key = tuple[str, ...]
Document = dict[str, Any]

_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])", re.DOTALL)
_ASSIGNMENT = re.compile(r"""(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*["']?([^\s"']*)""")
_ABSENT = object()


def parse(name: str, data: bytes) -> Document:
    """TOML, a .env file, or JSON with comments, as the name says. Raises ValueError."""
    text = data.decode("utf-8-sig")
    if name.endswith(".toml"):
        return tomllib.loads(text)
    if name.endswith(".env"):
        return dict(_ASSIGNMENT.findall(text))
    return parse_json(_LAST_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text)).encode())


def parse_json(data: bytes) -> Document:
    """Plain JSON only, since saving a file would lose its comments. Raises ValueError."""
    try:
        document = json.loads(data.strip() or b"{}")
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def leaves(document: Document) -> Iterator[tuple[Key, Any]]:
    """Each value that is not a table, with its key."""
    tables: list[tuple[Key, Document]] = [((), document)]
    while tables:
        above, table = tables.pop()
        for name, value in table.items():
            if isinstance(value, dict):
                tables.append(((*above, name), value))
            else:
                yield (*above, name), value


def is_among(key: Key, patterns: Iterable[str]) -> bool:
    """Whether a pattern names this key, or a table that holds it."""
    return any(
        len(parts) <= len(key) and all(map(fnmatchcase, key, parts))
        for parts in (pattern.split(".") for pattern in patterns)
    )


def texts(document: Document, patterns: Iterable[str]) -> list[str]:
    found = (value for key, value in leaves(document) if is_among(key, patterns))
    return [value for value in found if isinstance(value, str) and value]


def changes(before: Document, after: Document) -> dict[Key, Any]:
    """What `apply` needs to turn one into the other. Removals come first."""
    old, new = dict(leaves(before)), dict(leaves(after))
    removed = {key: _ABSENT for key in old if key not in new}
    return removed | {key: value for key, value in new.items() if old.get(key, _ABSENT) != value}


def apply(document: Document, changed: Mapping[Key, Any]) -> None:
    """A value that stands where a change needs a table is kept, and the change is dropped."""
    for key, value in changed.items():
        if value is _ABSENT:
            _remove(document, key)
            continue
        table: Any = document
        for name in key[:-1]:
            table = table.setdefault(name, {}) if isinstance(table, dict) else None
        if isinstance(table, dict):
            table[key[-1]] = value


def extend(document: Document, more: Document) -> None:
    """Add to its tables and lists. Any other value that it has stays."""
    for name, value in more.items():
        own = document.setdefault(name, value)
        if own is value:
            continue
        if isinstance(own, dict) and isinstance(value, dict):
            extend(own, value)
        elif isinstance(own, list) and isinstance(value, list):
            own += value


def _remove(table: Document, key: Key) -> None:
    """A table that this empties goes too."""
    if len(key) == 1:
        table.pop(key[0], None)
    elif isinstance(inner := table.get(key[0]), dict) and inner:
        _remove(inner, key[1:])
        if not inner:
            del table[key[0]]
