"""What every backend offers. The defaults suit one that uses the machine's own programs."""

from __future__ import annotations

import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import ClassVar, Protocol

from msgspec import Struct

from ..base import locations
from ..base.ending import Ending
from ..base.text import printable
from ..settings import Settings
from .profile import Profile
from .workspace import Workspace
from .writable import Writable


class Upkeep(Protocol):
    """For a sandbox that loses its protection of a file when that is replaced from outside."""

    root: str
    """After `attach`, a path under which the broker sees the files as the sandbox does."""

    def attach(self) -> int:
        """Call this once the sandbox runs, and watch the descriptor with edge-triggered epoll.

        It reports an event whenever a protection may have lapsed. The caller must not close it.
        This can be slow, and can be called again.
        """

    def is_due(self, settled: bool) -> bool:
        """Whether `renew` may have something to do. This is quick, and doubt means yes."""

    def renew(self, settled: bool) -> None:
        """Protect again what has lapsed, or raise. If `settled`, protect what was deleted too."""

    def dot_folder_for(self, path: str) -> str | None:
        """The folder at or above the closed `path` that could be a tool's own, if there is one."""

    def draft(self, profile: Profile, folder: str, held: ExitStack) -> Callable[[], None]:
        """Get ready to show `folder` as `profile` has it, or raise. This opens nothing.

        The result opens it, and is good until `held` closes. If that raises, end the sandbox.
        """

    def forget(self, profile: Profile, folder: str) -> None:
        """Go over to `profile`, which lacks a folder that the machine no longer has."""


class Launch(Struct):
    """A command to spawn once, in a new session, with these descriptors besides the caller's."""

    argv: list[str]
    pass_fds: tuple[int, ...] = ()
    upkeep: Upkeep | None = None
    shell: str | None = None
    """The sandbox's shell, if it does not have the machine's. It is known after `connect`."""
    own_network: bool = False
    """Whether it has a network of its own, with only loopback, whose lookups go to the broker."""
    bars_user_namespaces: bool = False
    """Whether no command can get other mounts or rights than its keeper has."""
    after_spawn: Callable[[], object] | None = None
    """Closes the descriptors that only the command needs. Leaving the context does so too."""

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
    """Code outside `backends/` asks what a backend can do, and never which one it is."""

    name: ClassVar[str]
    confines: ClassVar[bool] = True
    """Whether it keeps commands from anything at all."""
    follows_table: ClassVar[bool] = True
    """Whether the table of paths says what commands can read and write."""
    mounts: ClassVar[bool] = False
    """Whether it can close a path inside a writable folder, and put one file in another's place."""
    denies_access: ClassVar[bool] = False
    """Whether it refuses with "Permission denied", which the keeper cannot foresee."""
    overlays: ClassVar[bool] = False
    """Whether it can lay a workspace's changes, or an agent's state, over the home folder."""
    shares_tmp: ClassVar[bool] = False
    """Whether the session's sandboxes have a /tmp that is theirs alone."""
    opens_folders: ClassVar[bool] = False
    """Whether it can open a folder in a sandbox that is running."""
    has_image: ClassVar[bool] = False
    """Whether its programs come from an image, and not from the machine."""
    has_own_cgroup: ClassVar[bool] = False
    """Whether it may confine commands to a cgroup that they must not leave."""
    no_network: ClassVar[str] = ""
    """Why it has no network of its own, if it has none."""

    def __init__(
        self, workspace: Workspace | None = None, settings: Settings | None = None
    ) -> None:
        """It takes no program from `workspace`."""
        self._settings = settings or Settings()

    @abstractmethod
    def launch(self, profile: Profile, command: Sequence[str]) -> AbstractContextManager[Launch]:
        """Prepare a sandbox for `command`. Leave the context only when the sandbox has ended."""

    @abstractmethod
    def explain(self, stderr: str) -> str:
        """The cause of a failed start, and its fix."""

    @abstractmethod
    def gaps(self) -> list[str]:
        """What this backend cannot enforce on this machine."""

    def refusal(self) -> str | None:
        """Why it can start no sandbox on this machine, if a quick trial can tell."""
        return None

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """A command's variables inside, given those that it would have on the machine."""
        return variables

    def image_files(self, patterns: Sequence[str]) -> dict[str, tuple[str, bytes]]:
        """The real path and the content of each of its image's files that these globs match."""
        return {}

    @classmethod
    def cannot_enforce_hosts(cls) -> str:
        return f"hosts and exposed ports need bubblewrap or a container, and {cls.no_network}"

    @classmethod
    def writable(cls, profile: Profile) -> Writable:
        """What a sandbox with this profile can write."""
        if not cls.confines:
            return Writable.unknown()
        return Writable(profile) if cls.mounts else Writable.of(profile.paths.writable)


def own_words(stderr: str) -> str:
    """What a program that failed has said, on one line."""
    return "; ".join(map(printable, stderr.strip().splitlines())) or "it gave no reason"


def reach_of(workspace: Workspace | None) -> Writable:
    """Where a sandbox could have left a program, which must therefore never run outside."""
    return Writable.of([*(workspace.folders if workspace else ()), locations.cache_dir()])


def trusted_program(name: str, folders: Iterable[str], reach: Writable) -> str | None:
    found = filter(None, (shutil.which(name, path=folder) for folder in folders))
    safe = [path for path in found if not reach.can_write(path)]
    # The system's comes first: another project's sandbox may have written to PATH.
    return min(safe, key=Writable.unknown().can_write, default=None)
