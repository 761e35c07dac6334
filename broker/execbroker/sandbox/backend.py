"""What every backend offers. The defaults suit one that uses the machine's own programs."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from ..base.ending import Ending
from .profile import Profile


class Upkeep(Protocol):
    """For a sandbox that loses its protection of a file when that is replaced from outside."""

    root: str
    """After `attach`, a path under which the broker sees the files as the sandbox does."""

    def attach(self) -> int:
        """Call this once the sandbox runs, and watch the descriptor with edge-triggered epoll.

        It reports an event whenever a protection may have lapsed. The caller must not close it.
        """

    def reprotect(self, settled: bool) -> None:
        """Protect again what has lapsed, or raise. If `settled`, protect what was deleted too."""


class Launch(Struct):
    """A command to spawn once, in a new session, with these descriptors besides the caller's."""

    argv: list[str]
    pass_fds: tuple[int, ...] = ()
    upkeep: Upkeep | None = None
    shell: str | None = None
    """The sandbox's shell, if it does not have the machine's. It is known after `connect`."""
    own_network: bool = False
    """Whether it has a network of its own, with only loopback, whose lookups go to the broker."""

    async def connect(self, inherited: socket.socket) -> socket.socket | None:
        """Wait for the keeper to connect, if it cannot inherit the other end of `inherited`.

        Returns the socket to use instead, if any. Raises OSError if the command ends first.
        """
        return None

    def expiry(self) -> str | None:
        """Why the sandbox has ended, if it reached a limit of its own."""
        return None

    def explain(self, ending: Ending) -> Ending:
        """Add to a command's ending what only the backend can know."""
        return ending

    def abandon(self) -> None:
        """Make a keeper that has not connected yet give up."""

    def close(self, status: int) -> None:
        """Clean up after the spawned command, which ended with `status`. This may be slow."""


class Backend(ABC):
    name: str

    @abstractmethod
    def launch(self, profile: Profile, command: Sequence[str]) -> AbstractContextManager[Launch]:
        """Prepare a sandbox for `command`. Leave the context only when the sandbox has ended."""

    @abstractmethod
    def explain(self, stderr: str) -> str:
        """The cause of a failed start, and its fix."""

    @abstractmethod
    def gaps(self) -> list[str]:
        """What this backend cannot enforce on this machine."""

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """A command's variables inside, given those that it would have on the machine."""
        return variables
