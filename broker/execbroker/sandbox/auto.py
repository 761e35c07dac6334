"""`auto` where a person will read the notice: bubblewrap, and failing that Landlock."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property

from ..errors import SandboxError
from .backend import Backend
from .backends.bwrap import Bubblewrap
from .backends.landlock import Landlock
from .profile import Profile
from .workspace import Workspace
from .writable import Writable


class Auto:
    """The choice of one server. It only ever moves from bubblewrap to Landlock."""

    def __init__(self) -> None:
        self._cause: str | None = None
        self._told = False

    @property
    def fell_back(self) -> bool:
        return self._cause is not None

    def backend(self, workspace: Workspace, notify: Callable[[str], None]) -> Backend:
        if self._cause is None:
            try:
                return Bubblewrap(workspace)
            except SandboxError as error:
                self._cause = str(error)
        landlock = Landlock()
        if not self._told:
            try:
                gaps = "; ".join(landlock.gaps())
            except SandboxError as error:
                raise SandboxError(f"{self._cause}. {error}") from None
            self._told = True
            notify(f"{self._cause}. Using Landlock instead, under which {gaps}")
        return landlock

    def refused(self, workspace: Workspace) -> bool:
        """Whether this host refuses bubblewrap. It may take a trial run.

        A failed launch is no proof: a command could leave files that make the next one fail, to
        get the weaker sandbox.
        """
        if self._cause is None:
            try:
                self._cause = Bubblewrap(workspace).refusal()
            except SandboxError as error:
                self._cause = str(error)
        return self._cause is not None


class UndecidedWritable(Writable):
    """For `check`, which starts no sandbox. bubblewrap is tried only if the answer needs it."""

    def __init__(self, profile: Profile, auto: Auto) -> None:
        super().__init__(profile)
        self._without_holes = Writable.of(profile.writable)
        self._auto, self._workspace = auto, profile.workspace

    @cached_property
    def _refused(self) -> bool:
        return self._auto.refused(self._workspace)

    def can_write(self, path: str | os.PathLike[str]) -> bool:
        return super().can_write(path) or (self._without_holes.can_write(path) and self._refused)
