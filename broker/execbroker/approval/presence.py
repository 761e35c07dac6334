"""Whether the person who would answer a session's questions is there."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ..base import atomic, locations


def _last_answer() -> Path:
    return locations.state_dir() / "last-answer"


def note_answer() -> None:
    """Tell all of this user's sessions that a person has just answered something."""
    with suppress(OSError):
        atomic.write(_last_answer(), os.urandom(8).hex().encode())


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() in ("true", "1")


class Presence(Struct, frozen=True):
    """The `presence` of an approver whose person can be reached through the inbox.

    Only the questions of such an approver are kept when they are missed.
    """

    expected: bool = True
    """Whether anybody could be there at all."""
    typed: Callable[[], object] = lambda: None
    """Returns a value that changes when the person types."""

    def signs(self) -> object:
        """A value that changes when the person types, or answers any question."""
        try:
            return self.typed(), _last_answer().read_bytes()
        except OSError:
            return self.typed(), None


NOT_EXPECTED = "nobody answered, since CI is set"
