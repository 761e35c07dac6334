"""Importing the libraries of `execbroker run` without TLS, anyio's sockets and compression.

This changes the whole process, so it is only for one that is execbroker's own. Whatever is left out
can still be imported later.
"""

from __future__ import annotations

import importlib
import os
import sys
from functools import partial
from types import ModuleType
from typing import Any

KNOWN_ANYIO = ("4.16.0",)
"""`_LateSockets` uses private names of anyio, so it is only for the releases that are listed here.

Before you add one, check that its `wait_readable` and `wait_writable` only call the loop's own.
"""

_SOCKETS = "anyio._core._sockets"


def _import_without(name: str, *optional: str) -> None:
    """Import a module as on a Python that lacks `optional`. Other code can still import those."""
    hidden = [each for each in optional if each not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module(name)
    finally:
        for each in hidden:
            del sys.modules[each]


class _LateSockets(ModuleType):
    """Stands in for anyio's sockets until more is wanted than a wait for a descriptor."""

    def __getattr__(self, name: str) -> Any:
        if name == "__path__":  # The import system asks whether this is a package.
            raise AttributeError(name)
        self.withdraw()
        return getattr(importlib.import_module(_SOCKETS), name)

    def convert_ipv6_sockaddr(self, address: object) -> Any:
        return self.__getattr__("convert_ipv6_sockaddr")(address)

    def withdraw(self) -> None:
        if sys.modules.get(_SOCKETS) is self:
            del sys.modules[_SOCKETS]


def anyio_is_known() -> bool:
    """This goes by the name of the installer's folder, since `importlib.metadata` is slow."""
    import anyio

    packages = os.path.dirname(os.path.dirname(anyio.__file__))
    return any(os.path.isdir(f"{packages}/anyio-{each}.dist-info") for each in KNOWN_ANYIO)


def import_libraries() -> None:
    _import_without("shutil", "bz2", "lzma", "zlib")
    if not anyio_is_known() or _SOCKETS in sys.modules:
        return
    _import_without("asyncio", "ssl")  # Forwarding over TLS uses `ssl` directly.
    late = sys.modules[_SOCKETS] = _LateSockets(_SOCKETS)
    try:
        loop = importlib.import_module("anyio._backends._asyncio").backend_class
        for name in ("wait_readable", "wait_writable"):
            setattr(late, name, partial(getattr(loop, name)))  # anyio cannot relabel a method.
    except (ImportError, AttributeError):  # An anyio that has been patched is only slower.
        late.withdraw()
