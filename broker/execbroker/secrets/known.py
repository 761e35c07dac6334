"""The values that are secret however they look, because the broker has seen where they are kept.

Every session of the process shares them. To have a credential masked everywhere, call `add`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import quote, unquote

from .search import Span, find, is_secret
from .shapes import is_path

Source = Callable[[], Collection[str]]

# A value from a sandbox's file is left alone after these, since it is part of a path or a host.
_IN_PLACE = r"""(?:(?<![^\s\0='"])(?:~|\.\.?)?/[^\s\0]*|://(?:[\w.-]*\.)?)\Z"""

_values: set[str] = set()
_sources: list[Source] = []


def parts_of(value: str) -> list[str]:
    """What is secret in a value: the password of a URL and the like, or else all of it."""
    spans = find(value, trusted=True)
    return [value[start:end] for start, end in spans] or [value.strip()]


def add(*values: str) -> None:
    """Mask these from now on, wherever they appear. No sandbox may have chosen them.

    A value such as `postgres` or `1234` is left out, since it appears for other reasons too.
    """
    for part in (part for value in values for part in parts_of(value)):
        if is_distinctive(part):
            _values.update((part, unquote(part), quote(part, "", errors="surrogateescape")))


def is_distinctive(value: str) -> bool:
    """Whether text that holds this secret is unlikely to hold it by chance."""
    common = len(value) < 12 and (value.isdigit() or (value.isalpha() and value[1:].islower()))
    return len(value) >= 6 and not common and not is_path(value)


@contextmanager
def in_session(env: Mapping[str, str], source: Source) -> Iterator[None]:
    """Add the secrets in `env`, and meanwhile also mask what `source` returns.

    A sandbox may have chosen the latter, so each of them is masked only as a word of its own.
    """
    add(*(value for name, value in env.items() if is_secret(name, value)))
    _sources.append(source)
    try:
        yield
    finally:
        _sources.remove(source)


def places(text: str) -> Iterator[Span]:
    # Other threads add values and sources, so the loops run over copies.
    for value in tuple(_values):
        if value in text:
            yield from _each(value, text)
    for source in tuple(_sources):
        for value in source():
            if value in text:
                yield from (span for span in _each(value, text) if _stands_alone(text, *span))


def _each(value: str, text: str) -> Iterator[Span]:
    end = 0
    while (start := text.find(value, end)) >= 0:
        yield start, (end := start + len(value))


def _stands_alone(text: str, start: int, end: int) -> bool:
    before = text[max(0, start - 128) : start]
    joined = before[-1:].isalnum() and not re.search(r"(?<![^\s\0])-\w\Z", before)
    return not (joined or text[end : end + 1].isalnum() or re.search(_IN_PLACE, before))
