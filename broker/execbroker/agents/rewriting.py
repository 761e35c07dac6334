"""Changing keys in the text of a settings file, so that its comments and layout stay. No I/O."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from . import documents
from .documents import Document, Key
from .merging import Values, values_of

_JSON_TOKEN = re.compile(
    r'//[^\n]*|/\*.*?\*/|("(?:[^"\\]|\\.)*"|[][{}:,]|[^][{}:,\s/]+)', re.DOTALL
)
_TOML_NAME = r"""(?:[\w-]+|"(?:[^"\\]|\\.)*"|'[^']*')"""
_TOML_KEY = re.compile(rf"\s*(\[*)\s*({_TOML_NAME}(?:\s*\.\s*{_TOML_NAME})*)")
_ABSENT = object()


def rewritten(name: str, data: bytes, values: Values) -> bytes:
    """The file with these values. Raises ValueError if any other value would change too."""
    document, text = documents.parse(name, data), data.decode("utf-8-sig")
    in_place = _set_in_toml if name.endswith(".toml") else None
    if in_place is None:
        try:
            documents.parse_json(data)
        except ValueError:
            in_place = _set_in_json
    for key, value in sorted(values.items(), key=lambda pair: bool(pair[1])):  # Removals go first.
        _set(document, key, value)
        if in_place:
            text = in_place(text, key, document)
    if in_place is None:
        text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    result = text.encode(errors="backslashreplace")
    if values_of(documents.parse(name, result)) != values_of(document):
        raise ValueError("its layout does not let the keys change by themselves")
    return result


def _set(table: Document, key: Key, value: str) -> None:
    """A table that a removal empties goes too, since an MCP server with no command is an error."""
    name, rest = key[0], key[1:]
    if rest and (value or isinstance(table.get(name), dict)):
        if not isinstance(inner := table.setdefault(name, {}), dict):
            raise ValueError(f"{name} is no table")
        _set(inner, rest, value)
        if not value and not any(documents.leaves(inner)):
            del table[name]
    elif value:
        if isinstance(old := table.get(name), dict) and any(documents.leaves(old)):
            raise ValueError(f"{name} is a table")
        table[name] = json.loads(value)
    elif not rest and not isinstance(table.get(name), dict):
        table.pop(name, None)


def _at(value: Any, key: Key) -> Any:
    for name in key:
        value = value.get(name, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def _set_in_json(text: str, key: Key, document: Document) -> str:
    """Make the text agree with `document` at `key`."""
    tokens = [token for token in _JSON_TOKEN.finditer(text) if token[1]]
    if not tokens:
        return f"{text}\n{json.dumps(document, indent=2)}\n"
    opening = 0
    for depth, name in enumerate(key, 1):
        value, indent = _at(document, key[:depth]), "\n" + "  " * depth
        new = "" if value is _ABSENT else json.dumps(value, indent=2).replace("\n", indent)
        if (member := dict(_members(tokens, opening)).get(name)) is None:
            at, comma = tokens[opening].end(), "," * (tokens[opening + 1][0] != "}")
            return text[:at] + (new and f"{indent}{json.dumps(name)}: {new}{comma}") + text[at:]
        first, last = member
        if not new:
            before = first - (tokens[last + 1][0] != "," == tokens[first - 1][0])
            last += tokens[last + 1][0] == ","
            kept = text[tokens[before].end() : tokens[first].start()] * (before < first)
            return text[: tokens[before].start()] + kept + text[tokens[last].end() :]
        opening = first + 2
        if depth == len(key) or tokens[opening][0] != "{":
            return text[: tokens[opening].start()] + new + text[tokens[last].end() :]
    return text


def _members(tokens: list[re.Match[str]], opening: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each name in the object that opens there, with its own token and its value's last."""
    at = opening + 1
    while tokens[at][0] != "}":
        last, depth = at + 1, 0
        while last == at + 1 or depth:
            last += 1
            depth += (tokens[last][0] in ("{", "[")) - (tokens[last][0] in ("}", "]"))
        yield json.loads(tokens[at][0]), (at, last)
        at = last + 1 + (tokens[last + 1][0] == ",")


class _Statement(NamedTuple):
    text: str
    table: Key
    key: Key | None = None
    """What it assigns, from the top. A header has its table's key, and a comment has none."""
    is_header: bool = False


def _statements(text: str) -> Iterator[_Statement]:
    table: Key = ()
    lines = ""
    for line in text.removesuffix("\n").split("\n") if text else ():
        lines += line + "\n"
        with suppress(tomllib.TOMLDecodeError):  # The value goes on in the next line.
            tomllib.loads(lines)
            if found := _TOML_KEY.match(lines):
                ((key, _),) = documents.leaves(tomllib.loads(f"{found[2]} = 0"))
                table = key if found[1] else table
                yield _Statement(lines, table, key if found[1] else table + key, bool(found[1]))
            else:
                yield _Statement(lines, table)
            lines = ""


def _set_in_toml(text: str, key: Key, document: Document) -> str:
    """Make the text agree with `document` at `key`."""

    def assignment(table: Key, key: Key) -> str:
        value = _at(document, key)
        return "" if value is _ABSENT else f"{_dotted(key[len(table) :])} = {_inline(value)}\n"

    def is_gone(each: _Statement) -> bool:
        """Whether it is in a table that has been removed, or in the list of tables at `key`."""
        if each.key is None or not (table := each.table):
            return False
        if table[: len(key)] == key:
            return True
        return any(
            table[:depth] == key[:depth] and _at(document, key[:depth]) is _ABSENT
            for depth in range(1, len(key))
        )

    statements = [each for each in _statements(text) if not is_gone(each)]
    texts = [each.text for each in statements]
    home, at, shared = tuple[str, ...](), 0, 0
    for index, (old, table, own, is_header) in enumerate(statements):
        if own and not is_header and key[: len(own)] == own:
            new = assignment(table, own)
            texts[index] = new and new[:-1] + _comment(old) + "\n"
            return "".join(texts)
        if own and key[: len(table)] == table:
            common = max(n for n in range(len(key)) if own[:n] == key[:n])
            if common >= shared:
                home, at, shared = table, index + 1, common
    if (new := assignment(home, key)) and shared == len(home) < len(key) - 1:
        return f"{''.join(texts)}\n[{_dotted(key[:-1])}]\n{assignment(key[:-1], key)}"
    return "".join([*texts[:at], new, *texts[at:]])


def _comment(statement: str) -> str:
    for found in re.finditer(r"[ \t]*#(?=[^\n]*\n\Z)", statement):
        with suppress(tomllib.TOMLDecodeError):  # That one is in a string.
            tomllib.loads(statement[: found.start()])
            return statement[found.start() : -1]
    return ""


def _dotted(key: Key) -> str:
    return ".".join(n if re.fullmatch(r"[\w-]+", n, re.ASCII) else _inline(n) for n in key)


def _inline(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{_dotted((name,))} = {_inline(each)}" for name, each in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)
