"""A timeout that does not run while a person is being asked."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio


class Clock:
    """A timeout that can be stopped."""

    def __init__(self) -> None:
        self._scope = anyio.CancelScope()
        self._left = math.inf
        self._stops = 0

    def limit(self, seconds: float) -> anyio.CancelScope:
        """A scope that is cancelled once the clock has run for so long."""
        self._left = seconds
        self._resume()
        return self._scope

    def _resume(self) -> None:
        if not self._stops:
            self._scope.deadline = anyio.current_time() + self._left

    @contextmanager
    def stopped(self) -> Iterator[None]:
        if not self._stops:
            self._left = self._scope.deadline - anyio.current_time()
            self._scope.deadline = math.inf
        self._stops += 1
        try:
            yield
        finally:
            self._stops -= 1
            self._resume()
