"""Whether the person who would answer a session's questions is there."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ..base import atomic, locations

NOT_EXPECTED = "nobody answered, since a question does not wait where CI is set"
LONGEST_IN_VAIN = 60.0  # seconds of waits that were given up, which count as a timeout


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


def presence_of(approver: object) -> Presence | None:
    found = getattr(approver, "presence", None)
    return found if isinstance(found, Presence) else None


class Absence:
    """One session's knowledge that its person is away, which lasts until they give a sign."""

    def __init__(self, presence: Presence) -> None:
        self._presence, self.signs = presence, presence.signs
        self._signs: object = None
        self._in_vain = 0.0  # seconds of waiting since the last sign
        self._counted_until = -math.inf

    @property
    def reason(self) -> str | None:
        """Why a question should not wait, if it should not."""
        if not self._presence.expected:
            return NOT_EXPECTED
        if self._in_vain >= LONGEST_IN_VAIN and self.signs() == self._signs:
            return "nobody answered an earlier question, so this one did not wait"
        return None

    def timed_out(self) -> None:
        self._signs, self._in_vain = self.signs(), math.inf

    def given_up(self, began: float, ended: float) -> None:
        """Most clients and agents stop waiting before the timeout, and then try again."""
        if (signs := self.signs()) != self._signs:
            self._signs, self._in_vain = signs, 0.0
        self._in_vain += ended - max(began, self._counted_until)
        self._counted_until = ended
