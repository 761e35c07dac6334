"""Limits on the descriptors and memory that one session's requests may hold in the broker.

The manual's page on limits gives the figures.
"""

from __future__ import annotations

import resource
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import BrokerError
from ..model import ExecRequest

MAX_WAITING = 1024
MAX_DESCRIPTORS = 4096
MAX_BYTES = 64 * 1024 * 1024
FIRST_FRAME = 10  # seconds
_RESERVE = 64  # descriptors that are always left free for the application, across all sessions
_PER_STRING = 64  # bytes that Python spends on a string besides its text


class OverLimit(BrokerError):
    """A request is refused because it needs too many resources, whatever the policy says."""


def _descriptor_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2**31 if soft == resource.RLIM_INFINITY else soft


def weight(request: ExecRequest) -> int:
    strings = (request.path, request.program, request.cwd, *request.shebang, *request.argv)
    return sum(map(len, strings)) + _PER_STRING * len(strings)


def require_reserve(newest: int) -> None:
    """Raise `OverLimit` if the descriptor `newest` is one of those reserved for the application.

    A new descriptor gets the lowest free number, so all below `newest` are in use.
    """
    limit = _descriptor_limit()
    if newest >= limit - min(_RESERVE, limit // 8):
        raise OverLimit(f"the broker is near its limit of {limit} descriptors (`ulimit -n`)")


class Budget:
    def __init__(self) -> None:
        self._descriptors = 0
        self._bytes = 0
        self._waiting = 0

    def change(self, descriptors: int, size: int) -> None:
        """Add to the amounts in use, or subtract if negative. If this raises, nothing changes."""
        if descriptors > 0:
            share = min(_descriptor_limit() // 2, MAX_DESCRIPTORS)
            if self._descriptors + descriptors > share:
                raise OverLimit(
                    f"too many open requests: a session's may hold {share} of the broker's"
                    " descriptors"
                )
        if size > 0 and self._bytes + size > MAX_BYTES:
            raise OverLimit(f"too many open requests: a session's may hold {MAX_BYTES >> 20} MiB")
        self._descriptors += descriptors
        self._bytes += size

    @contextmanager
    def waiting(self, request: ExecRequest | None) -> Iterator[None]:
        """Count the request against the budget while it waits for a verdict."""
        if self._waiting >= MAX_WAITING:
            raise OverLimit(f"too many open requests: {MAX_WAITING} wait for a verdict already")
        self.change(0, size := weight(request) if request else 0)
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
            self.change(0, -size)


class Share:
    """A part of a budget, which is returned when its last holder releases it."""

    def __init__(self, budget: Budget, descriptors: int, size: int) -> None:
        budget.change(descriptors, size)
        self._budget = budget
        self._descriptors = descriptors
        self._size = size
        self._holders = 1

    def resize(self, descriptors: int, size: int) -> None:
        self._budget.change(descriptors - self._descriptors, size - self._size)
        self._descriptors, self._size = descriptors, size

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.resize(0, 0)
