"""Choosing a backend. `auto` means bubblewrap, and on the command line failing that Landlock."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property

from ...base.text import quote
from ...errors import SandboxError
from ...settings import SANDBOXES, Settings
from ..backend import Backend
from ..profile import Profile
from ..workspace import Workspace
from ..writable import Writable
from .bwrap import Bubblewrap
from .landlock import Landlock
from .unmanaged import NoSandbox


def backend_named(name: str, fallback: Fallback | None = None) -> type[Backend]:
    """The kind that a name in the settings stands for by now. `auto` never means `none`."""
    if name == "container":
        from .container import Container  # Most sessions never need this module.

        return Container
    kinds = {kind.name: kind for kind in (Bubblewrap, Landlock, NoSandbox)}
    kinds["auto"] = Landlock if fallback and fallback.taken else Bubblewrap
    if name not in kinds:
        raise SandboxError(f"unknown sandbox {quote(name)}: choose from {', '.join(SANDBOXES)}")
    return kinds[name]


def choose_backend(
    name: str,
    workspace: Workspace | None = None,
    settings: Settings | None = None,
    fallback: Fallback | None = None,
) -> Backend:
    """A backend that is ready to launch."""
    if name == "auto" and fallback is not None:
        return fallback.backend(workspace)
    return backend_named(name)(workspace, settings)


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
        self._under_landlock = Landlock.writable(profile)
        self._fallback, self._workspace = fallback, profile.workspace

    @cached_property
    def _falls_back(self) -> bool:
        return self._fallback.is_needed(self._workspace)

    def can_write(self, path: str | os.PathLike[str]) -> bool:
        return super().can_write(path) or (
            self._under_landlock.can_write(path) and self._falls_back
        )
