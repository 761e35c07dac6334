"""What every backend offers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from .profile import Profile


@dataclass(frozen=True)
class Launch:
    """A command to spawn once, in a new session, with these descriptors besides the caller's."""

    argv: list[str]
    pass_fds: tuple[int, ...] = ()


class Backend(Protocol):
    name: str

    def launch(self, profile: Profile, command: Sequence[str]) -> AbstractContextManager[Launch]:
        """Prepare a sandbox for `command`. Leave the context only when the sandbox has ended."""

    def explain(self, stderr: str) -> str:
        """The cause of a failed start, and its fix."""

    def gaps(self) -> list[str]:
        """What this backend cannot enforce on this host."""
