"""The ways in which servers read the path of a URL."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from urllib.parse import unquote

MOST_READINGS = 64

_AMBIGUOUS = re.compile(r"[%;\\]|//|/\.\.?(?:/|$)")


def _without_dots(path: str) -> str:
    resolved = "/" + posixpath.normpath(path).lstrip("/")
    return resolved + "/" * (path.endswith(("/", "/.", "/..")) and resolved != "/")


_STEPS: tuple[Callable[[str], str], ...] = (
    lambda path: unquote(path, errors="surrogateescape"),
    lambda path: re.sub(r";[^/]*", "", path),
    lambda path: path.replace("\\", "/"),
    lambda path: re.split(r"[?#\0]", path, maxsplit=1)[0],
    lambda path: re.sub(r"^//+[^/]*/?", "/", path),  # A parser of URLs takes this for a host.
    _without_dots,
)


def readings(path: str) -> list[str]:
    """`path`, then each other path that some server, or a chain of them, could take it for.

    Raises ValueError if there are more than MOST_READINGS.
    """
    found = [path]
    for each in found if _AMBIGUOUS.search(path) else ():
        found += [other for other in dict.fromkeys(s(each) for s in _STEPS) if other not in found]
        if len(found) > MOST_READINGS:
            raise ValueError(f"its path can be read in more than {MOST_READINGS} ways")
    return found
