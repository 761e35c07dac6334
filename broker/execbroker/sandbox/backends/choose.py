"""Choosing a backend. `auto` means bubblewrap, and never a weaker one."""

from __future__ import annotations

from ...base.text import quote
from ...errors import SandboxError
from ...settings import FIRST_CHOICE, SANDBOXES, Settings
from ..backend import Backend
from ..workspace import Workspace
from .bwrap import Bubblewrap
from .unmanaged import NoSandbox


def backend_named(name: str) -> type[Backend]:
    """The kind that a name in the settings stands for."""
    name = FIRST_CHOICE["sandbox"] if name == "auto" else name
    if name == "container":
        from .container import Container  # Most sessions need neither of these modules.

        return Container
    if name == "landlock":
        from .landlock import Landlock

        return Landlock
    kinds = {kind.name: kind for kind in (Bubblewrap, NoSandbox)}
    if name not in kinds:
        raise SandboxError(f"unknown sandbox {quote(name)}: choose from {', '.join(SANDBOXES)}")
    return kinds[name]


def choose_backend(
    name: str, workspace: Workspace | None = None, settings: Settings | None = None
) -> Backend:
    """A backend that is ready to launch."""
    return backend_named(name)(workspace, settings)
