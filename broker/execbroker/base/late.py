"""Putting off the parts of a session that most commands never use."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeVar, cast

T = TypeVar("T")


class _Late:
    def __init__(self, make: Callable[[], object]) -> None:
        self._made = cache(make)

    def __getattr__(self, name: str) -> object:
        return getattr(self._made(), name)


def late(make: Callable[[], T]) -> T:
    """Stands for what `make` returns, and calls that when an attribute is first read.

    It is for an object of which only methods are used, and only from the event loop.
    """
    return cast(T, _Late(make))
