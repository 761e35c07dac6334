"""The patterns for paths, repositories and branches, in which only `*` is special. No I/O.

A rule that allows matches narrowly: as it is written. One that restricts matches widely: whatever a
lenient server could take for the same thing.
"""

from __future__ import annotations

import re
from functools import lru_cache
from urllib.parse import quote, unquote

_Pieces = tuple[str, ...]
"""The text between a pattern's stars."""


def matches(pattern: str, text: str) -> bool:
    """`*` stands for any characters, slashes included."""
    return _fits(tuple(pattern.split("*")), text)


def _fits(pieces: _Pieces, text: str) -> bool:
    """Unlike a regular expression, this never backtracks over a path that the sandbox chose."""
    if len(pieces) == 1:
        return text == pieces[0]
    at, end = len(pieces[0]), len(text) - len(pieces[-1])
    if at > end or not text.startswith(pieces[0]) or not text.endswith(pieces[-1]):
        return False
    for piece in pieces[1:-1]:
        if (at := text.find(piece, at, end)) < 0:
            return False
        at += len(piece)
    return True


@lru_cache(maxsize=1024)
def _spellings(pattern: str) -> frozenset[_Pieces]:
    """The pattern as it is written, decoded and encoded, since a path is judged in each form."""
    # npm's clients write the slash of a scoped name as %2F.
    scoped = re.sub(r"(/@[^/]+)/", r"\1%2F", pattern, count=1)
    return frozenset(
        tuple(_upper_escapes(spell(piece)) for piece in each.split("*"))
        for each in (pattern, scoped)
        for spell in (str, unquote, lambda piece: quote(piece, safe="/%@:+,=!$&'()"))
    )


def _upper_escapes(text: str) -> str:
    return re.sub(r"%[0-9a-fA-F]{2}", lambda found: found[0].upper(), text) if "%" in text else text


def _folded(text: str) -> str:
    return (re.sub(r"//+", "/", text) if "//" in text else text).casefold()


def path_is(pattern: str, path: str) -> bool:
    path = _upper_escapes(path)
    return any(_fits(pieces, path) for pieces in _spellings(pattern))


def path_may_be(pattern: str, path: str) -> bool:
    """This sees through letter case, doubled slashes and a trailing slash."""
    bare = _folded(path).rstrip("/")
    return any(
        _fits(tuple(map(_folded, pieces)), each)
        for pieces in _spellings(pattern)
        for each in (bare, f"{bare}/")
    )


def bare_repository(path: str) -> str:
    return path.strip("/").removesuffix(".git")


def repository_is(pattern: str, path: str) -> bool:
    """Here `*` stays within one part, or `forge/*` would reach the forge's API with its login."""
    name = bare_repository(path)
    parts = name.split("/")
    return all(parts) and len(parts) == pattern.count("/") + 1 and path_is(pattern, name)


def repository_may_be(pattern: str, path: str) -> bool:
    # git's own server also finds `app` as `app/.git`, `app.git/.git` and, over SSH, `~/app`.
    name = _folded(path).strip("/").removeprefix("~/")
    names = [name]
    for suffix in ("/.git", ".git", ".git"):
        names.append(names[-1].removesuffix(suffix))
    return any(path_may_be(pattern, each) for each in dict.fromkeys(names))
