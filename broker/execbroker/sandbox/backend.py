"""What every backend offers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from .profile import Profile


class Upkeep(Protocol):
    """For a sandbox whose protection of a file lapses when the host replaces that file."""

    def attach(self) -> int:
        """Call once the sandbox runs. The descriptor, not the caller's, has an edge at a lapse."""

    def reprotect(self, settled: bool) -> None:
        """Protect again what has lapsed, or raise. If `settled`, what was deleted as well."""


class Launch(Struct, frozen=True):
    """A command to spawn once, in a new session, with these descriptors besides the caller's."""

    argv: list[str]
    pass_fds: tuple[int, ...] = ()
    upkeep: Upkeep | None = None


class Backend(Protocol):
    name: str

    def launch(self, profile: Profile, command: Sequence[str]) -> AbstractContextManager[Launch]:
        """Prepare a sandbox for `command`. Leave the context only when the sandbox has ended."""

    def explain(self, stderr: str) -> str:
        """The cause of a failed start, and its fix."""

    def gaps(self) -> list[str]:
        """What this backend cannot enforce on this host."""
