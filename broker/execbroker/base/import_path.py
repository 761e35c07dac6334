"""Keeping this process from importing a module that a command has left on Python's path.

A script's folder, PYTHONPATH and an editable install can each put a workspace there. A new file
would then run outside the sandbox at the next import of its name, even of an optional module.
"""

from __future__ import annotations

import os
import re
import site
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from . import locations
from .paths import within

# What execbroker and its extras depend on, by the names that they are imported with.
NEEDED = (
    *("anyio", "cryptography", "dnslib", "graphql", "h11", "idna", "msgspec", "starlark"),
    *("tomli_w", "wcwidth", "typing_extensions", "mcp"),
)

at_start: list[str] = []
"""The path as it was before `trim`, and as the next start will have it."""
loaded_first: set[str] = set()
"""The modules that were imported from files before `trim`."""

_frozen: dict[str, _FrozenFolder] = {}
_lock = threading.Lock()


def trim() -> None:
    """For the command line: leave only Python's and execbroker's installation on the path."""
    for name, module in list(sys.modules.items()):
        if getattr(getattr(module, "__spec__", None), "has_location", False):
            loaded_first.add(name.partition(".")[0])
    own = {*site.getsitepackages(), site.getusersitepackages(), str(locations.PACKAGE.parent)}
    library = os.path.dirname(os.__file__)
    kept: list[str] = []
    dropped: list[str] = []
    at_start[:] = sys.path
    for entry in sys.path:
        is_pythons = within(entry, library) or re.search(r"/(lib-dynload|python\d+t?\.zip)$", entry)
        (kept if is_pythons or entry in own else dropped).append(entry)
    # Some installations, such as Nix's, have each dependency in a folder of its own.
    is_needed = any(_has(dropped, name) and not _has(kept, name) for name in NEEDED)
    sys.path[:] = [*kept, *dropped] if is_needed else kept


def _has(entries: list[str], name: str) -> bool:
    spec = PathFinder.find_spec(name, entries)
    return spec is not None and spec.has_location  # A plain folder has none.


def freeze(can_write: Callable[[str], bool]) -> None:
    """From now on, each entry of the path that a sandbox can write offers only what it has now."""
    with _lock:
        for entry in [each for each in sys.path if isinstance(each, str)]:
            if (folder := os.path.abspath(entry)) not in _frozen and can_write(folder):
                _frozen[folder] = _FrozenFolder(folder)
                if _hook not in sys.path_hooks:
                    sys.path_hooks.insert(0, _hook)
                for spelling in (entry, folder):
                    sys.path_importer_cache.pop(spelling, None)


def _hook(entry: str) -> Any:
    if (finder := _frozen.get(os.path.abspath(entry))) is None:
        raise ImportError("another hook will take it")
    return finder


class _FrozenFolder:
    """A finder for one entry of the path, which may also be a zip file, or not exist yet."""

    def __init__(self, folder: str) -> None:
        import pkgutil

        self._finder = pkgutil.get_importer(folder)
        self._modules = list(pkgutil.iter_modules([folder]))
        self._with_code = {module.name for module in self._modules}
        self._names: set[str] = set()
        with suppress(OSError):
            self._names.update(os.listdir(folder))

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        last = name.rpartition(".")[2]
        if self._finder is None or not (last in self._with_code or last in self._names):
            return None
        spec = self._finder.find_spec(name, target)
        # A plain folder, such as html/, must not shadow a module by gaining an __init__.py.
        return spec if spec and (last in self._with_code or spec.loader is None) else None

    def iter_modules(self, prefix: str = "") -> list[tuple[str, bool]]:
        return [(prefix + module.name, module.ispkg) for module in self._modules]
