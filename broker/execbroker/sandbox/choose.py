"""From a backend's name to the backend."""

from __future__ import annotations

from collections.abc import Callable

from ..base.text import quote
from ..errors import SandboxError
from .backend import Backend
from .backends.bwrap import Bubblewrap
from .backends.landlock import Landlock
from .backends.none import NoSandbox
from .workspace import Workspace


def _container(
    workspace: Workspace | None,
    image: str | None = None,
    engine: str = "auto",
    lifetime: float | None = None,
) -> Backend:
    from .backends.container import Container  # large, and most sessions never need it

    return Container(workspace, image, engine, lifetime)


_BACKENDS: dict[str, Callable[[Workspace | None], Backend]] = {
    "auto": Bubblewrap,
    "bwrap": Bubblewrap,
    "landlock": lambda workspace: Landlock(),
    "container": _container,
    "none": lambda workspace: NoSandbox(),
}


def choose_backend(
    name: str,
    workspace: Workspace | None = None,
    *,
    image: str | None = None,
    engine: str = "auto",
    lifetime: float | None = None,
) -> Backend:
    """`auto` never means `none`. No program is taken from `workspace`."""
    if name not in _BACKENDS:
        raise SandboxError(f"unknown sandbox {quote(name)}: choose from {', '.join(_BACKENDS)}")
    if name == "container":
        return _container(workspace, image, engine, lifetime)
    return _BACKENDS[name](workspace)
