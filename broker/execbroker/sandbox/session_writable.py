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
        self._sandbox: Writable | None = None
        self._own_folders = workspace.folders
        self.version = 0
        """Rises whenever an answer may have changed. A cache of answers must include it."""

    @property
    def has_sandbox(self) -> bool:
        return self._sandbox is not None

    @property
    def folders(self) -> tuple[str, ...]:
        """The writable folders themselves, without regard to what is protected inside them."""
        return (*self._own_folders, *self._granted.folders)

    def add_sandbox(self, profile: Profile, writable: Writable) -> None:
        self._sandbox, self._own_folders = writable, profile.paths.writable
        self.version += 1

    def add_grant(self, grant: Grant) -> None:
        if grant not in self._grants:
            self._grants.add(grant)
            self._granted = granted_writable(self._grants, self._workspace)
            self.version += 1

    def can_write(self, path: str) -> bool:
        """Whether a sandbox could write, create, replace or re-point `path`. Doubt means yes."""
        return self._granted.can_write(path) or bool(
            self._sandbox and self._sandbox.can_write(path)
        )
