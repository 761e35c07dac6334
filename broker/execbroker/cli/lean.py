"""Makes the imports of `execbroker run` cheaper, since they are most of a cold start.

It puts off what `run` seldom uses: TLS, anyio's sockets, compression, and most methods of
dataclasses. This changes the whole process, so it is only for one that is execbroker's own.
"""

from __future__ import annotations

import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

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
        if name == "__path__":  # the import system asks whether this is a package
            raise AttributeError(name)
        self.withdraw()
        return getattr(importlib.import_module(_SOCKETS), name)

    def convert_ipv6_sockaddr(self, address: object) -> Any:
        return self.__getattr__("convert_ipv6_sockaddr")(address)

    def withdraw(self) -> None:
        if sys.modules.get(_SOCKETS) is self:
            del sys.modules[_SOCKETS]


def _import_libraries() -> None:
    _import_without("shutil", "bz2", "lzma", "zlib")
    _import_without("asyncio", "ssl")  # forwarding over TLS uses `ssl` directly
    importlib.import_module("anyio")
    late = _LateSockets(_SOCKETS)
    sys.modules.setdefault(_SOCKETS, late)  # an older anyio has imported the real one by now
    try:
        loop = importlib.import_module("anyio._backends._asyncio").backend_class
        # anyio's functions of these names only call the running loop's, and `run` uses asyncio.
        for name in ("wait_readable", "wait_writable"):
            setattr(late, name, partial(getattr(loop, name)))  # anyio cannot relabel a method
    except (ImportError, AttributeError):  # an anyio that is laid out otherwise is only slower
        late.withdraw()


def _compile_late(create: Callable[..., Any], *source: Any, **options: Any) -> Callable[..., Any]:
    compiled = None

    def method(*args: Any, **keywords: Any) -> Any:
        nonlocal compiled
        compiled = compiled or create(*source, **options)
        return compiled(*args, **keywords)

    method.__name__ = source[0]
    return method


@contextmanager
def lean_imports() -> Iterator[None]:
    """A dataclass that is defined in this block compiles each method at its first call."""
    # Python 3.11 and 3.12 compile the methods one by one, here. Later versions are left alone.
    names = vars(dataclasses)
    original = {"_create_fn": names["_create_fn"]} if sys.version_info < (3, 13) else {}
    names.update({name: partial(_compile_late, create) for name, create in original.items()})
    try:
        _import_libraries()
        yield
    finally:
        names.update(original)
