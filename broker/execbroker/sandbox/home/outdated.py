"""Dropping what a workspace has installed, once the user has changed the same thing outside.

The workspace's copy would otherwise hide the newer one for good. A program or a package goes as a
whole, since half of each version would not work. Sandboxes may be writing meanwhile, so nothing is
moved through a link.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from ...base.paths import open_folder, within
from ..profile import Overlay

SHELVES = ("bin", "site-packages", "node_modules", "tools", "venvs")
"""Each entry of a folder with such a name is one program or package."""
_DEEPEST = 24
_Names = tuple[str, ...]


def drop_outdated(overlay: Overlay, trash: str) -> None:
    upper = f"{overlay.folder}/upper"
    for names in dict.fromkeys(_unit(overlay, each) for each in _outdated(upper, overlay.real, ())):
        path = "/".join(names)
        if not any(within(path, name) or within(name, path) for name in overlay.covered):
            with suppress(OSError):
                folder = open_folder(upper, names[:-1])
                try:
                    os.rename(names[-1], f"{trash}/{os.urandom(8).hex()}", src_dir_fd=folder)
                finally:
                    os.close(folder)


def _unit(overlay: Overlay, names: _Names) -> _Names:
    """The program or package that a file belongs to, or else the file itself."""
    for at, above in enumerate((os.path.basename(overlay.real), *names[:-1])):
        if above in SHELVES:
            return names[: at + 1 + names[at].startswith("@")]  # npm has @scope/name.
    return names


def _outdated(upper: str, real: str, above: _Names) -> Iterator[_Names]:
    """Only the folders that both sides have are searched, so most installs cost one look."""
    folder = "/".join((real, *above))
    with suppress(OSError), os.scandir("/".join((upper, *above))) as entries:
        for entry in list(entries):
            if entry.name == "__pycache__":  # Merely running a program writes there.
                continue
            own, names = entry.stat(follow_symlinks=False), (*above, entry.name)
            if not (found := _counterparts(folder, entry.name)):
                continue
            if stat.S_ISDIR(own.st_mode) and _is_folder(f"{folder}/{entry.name}"):
                yield from _outdated(upper, real, names) if len(names) < _DEEPEST else ()
            elif max(map(_changed, found)) > own.st_ctime_ns:
                yield names


def _counterparts(folder: str, name: str) -> list[str]:
    """The user's file of that name or, for a Python package's record, that of any version."""
    if os.path.lexists(path := f"{folder}/{name}"):
        return [path]
    if not name.endswith(".dist-info"):
        return []
    start = f"{name.partition('-')[0]}-"
    records = (each for each in os.listdir(folder) if each.endswith(".dist-info"))
    return [f"{folder}/{each}" for each in records if each.startswith(start)]


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _changed(path: str) -> int:
    """Installers set any time of modification. A new hard link elsewhere moves that of change."""
    status = os.lstat(path)
    if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
        return min(status.st_ctime_ns, os.lstat(os.path.dirname(path)).st_ctime_ns)
    return status.st_ctime_ns
