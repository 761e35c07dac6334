"""Choosing a backend. `auto` means bubblewrap, and on the command line failing that Landlock."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property

from ..base.text import quote
from ..errors import SandboxError
from ..settings import Settings
from .backend import Backend
from .backends.bwrap import Bubblewrap
from .backends.landlock import Landlock
from .backends.none import NoSandbox
from .profile import Profile
from .workspace import Workspace
from .writable import Writable


def choose_backend(
    name: str,
    workspace: Workspace | None = None,
    settings: Settings | None = None,
    fallback: Fallback | None = None,
) -> Backend:
    """`auto` never means `none`, and no program is taken from `workspace`."""
    match name:
        case "auto" if fallback is not None:
            return fallback.backend(workspace)
        case "auto" | "bwrap":
            return Bubblewrap(workspace)
        case "landlock":
            return Landlock()
        case "none":
            return NoSandbox()
        case "container":
            from .backends.container import Container  # Most sessions never need this module.

            settings = settings or Settings()
            return Container(
                workspace, settings.image, settings.engine, settings.lifetime, settings.limits
            )
    raise SandboxError(
        f"unknown sandbox {quote(name)}: choose from auto, bwrap, landlock, container, none"
    )


class Fallback:
    """Lets `auto` move from bubblewrap to Landlock, once and for good. `notify` is told why."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._cause: str | None = None
        self._told = False

    @property
    def taken(self) -> bool:
        return self._cause is not None

    def backend(self, workspace: Workspace | None) -> Backend:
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
            self._notify(f"{self._cause}. Using Landlock instead, under which {gaps}")
        return landlock

    def is_needed(self, workspace: Workspace) -> bool:
        """Whether this machine refuses bubblewrap, which may take a trial run to find out.

        A failed launch is no proof: a command could leave files that make the next one fail, in
        order to get the weaker sandbox.
        """
        if self._cause is None:
            try:
                self._cause = Bubblewrap(workspace).refusal()
            except SandboxError as error:
                self._cause = str(error)
        return self._cause is not None


class UndecidedWritable(Writable):
    """For `check`, which starts no sandbox. bubblewrap is tried only if the answer needs it."""

    def __init__(self, profile: Profile, fallback: Fallback) -> None:
        super().__init__(profile)
        self._under_landlock = Writable.of(profile.writable)
        self._fallback, self._workspace = fallback, profile.workspace

    @cached_property
    def _falls_back(self) -> bool:
        return self._fallback.is_needed(self._workspace)

    def can_write(self, path: str | os.PathLike[str]) -> bool:
        return super().can_write(path) or (
            self._under_landlock.can_write(path) and self._falls_back
        )
