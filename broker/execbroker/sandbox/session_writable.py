"""A session's one answer to the question "could a sandbox have written this?"."""

from __future__ import annotations

from collections.abc import Iterable

from ..model import Grant
from .grants import granted_writable
from .profile import Profile
from .workspace import Workspace
from .writable import Writable


class SessionWritable:
    """What the session's sandbox can write, together with every sandbox that a grant widens."""

    def __init__(self, workspace: Workspace, grants: Iterable[Grant]) -> None:
        self._workspace = workspace
        self._grants = set(grants)
        self._granted = granted_writable(self._grants, workspace)
        self._sandboxes: list[Writable] = []
        self._own_folders = workspace.folders
        self.relied_on: dict[str, str] = {}
        """The paths that were accepted because no sandbox can write them, each with what it is."""
        self.version = 0
        """Rises whenever an answer may have changed. A cache of answers must include it."""

    @property
    def has_sandbox(self) -> bool:
        return bool(self._sandboxes)

    @property
    def folders(self) -> tuple[str, ...]:
        """The writable folders themselves, without regard to what is protected inside them."""
        return (*self._own_folders, *self._granted.folders)

    def add_sandbox(self, profile: Profile, writable: Writable) -> None:
        """A later one adds to the first, which alone knows what has been replaced since."""
        self._sandboxes.append(writable)
        self.add_folders(profile)

    def add_folders(self, profile: Profile) -> None:
        self._own_folders = profile.paths.writable
        self.version += 1

    def add_grant(self, grant: Grant) -> None:
        if grant not in self._grants:
            self._grants.add(grant)
            self._granted = granted_writable(self._grants, self._workspace)
            self.version += 1

    def can_write(self, path: str) -> bool:
        """Whether a sandbox could write, create, replace or re-point `path`. Doubt means yes."""
        return self._granted.can_write(path) or any(s.can_write(path) for s in self._sandboxes)
