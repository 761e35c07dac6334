"""What `[paths] protect` and `hide` mean for a path that appears after the session's start."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from ..base.paths import within, within_any
from .protected_names import DEPENDENCIES


class Pattern(Struct, frozen=True):
    folder: str
    """The real folder that it counts from."""
    parts: tuple[str, ...]

    def covers(self, path: str) -> bool:
        """Whether it fits `path` or a folder above that. Installed packages do not count."""
        names = [name for name in path.removeprefix(self.folder).split("/") if name]
        is_package = any(name in DEPENDENCIES and name not in self.parts for name in names)
        return within(path, self.folder) and not is_package and _begins(names, self.parts)

    def may_gain(self, folder: str, known: Sequence[str]) -> bool:
        """Whether `existing` could come to yield a path in `folder` that is not `known` yet."""
        if "**" in self.parts or os.path.join(self.folder, *self.parts) in known:
            return False
        names = folder.removeprefix(self.folder).strip("/").split("/")
        leads_there = all(map(fnmatchcase, names, self.parts)) and within(folder, self.folder)
        return leads_there or within(self.folder, folder)

    def loosely(self) -> str:
        """A pattern for fnmatch(3), in which `*` takes slashes too, that fits at least as much."""
        return re.sub(r"(?:\*\*/|\[.*\]|[*?[])+", "*", os.path.join(self.folder, *self.parts))

    def existing(self, writable: Sequence[str]) -> Iterator[str]:
        """The real paths that fit now. A search at any depth would delay each command too long."""
        if "**" in self.parts:
            return
        rest = "/".join(self.parts)
        for name in (rest, *glob.glob(rest, root_dir=self.folder, include_hidden=True)):
            path = os.path.normpath(os.path.join(self.folder, name))
            real = os.path.realpath(path)
            # A sandbox must not choose, by a link, what another one cannot see.
            if os.path.exists(real) and (real == path or not within_any(path, writable)):
                yield real


def _begins(names: Sequence[str], parts: Sequence[str]) -> bool:
    if not parts:
        return True
    if parts[0] == "**":
        return any(_begins(names[skip:], parts[1:]) for skip in range(len(names)))
    fits = bool(names) and (names[0] == parts[0] or fnmatchcase(names[0], parts[0]))
    return fits and _begins(names[1:], parts[1:])
