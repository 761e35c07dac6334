"""Hiding a path under its other names, which it has if its file system is mounted twice."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ...base.paths import homes, within, within_any
from ..entries import Effect, Entry
from ..table import Access, PathTable


class _Mount(Struct, frozen=True, gc=False):
    device: str
    root: str
    """The folder of the file system that is mounted. Like `point`, it is empty for `/`."""
    point: str


def under_other_names(table: PathTable) -> list[Entry]:
    """The entries that hide each hidden path, and close the home folder, under its other names."""
    mounts = machines_mounts()
    by_device: dict[str, list[_Mount]] = {}
    for mount in mounts.values():
        by_device.setdefault(mount.device, []).append(mount)
    twice = [mount for group in by_device.values() if len(group) > 1 for mount in group]
    own = homes()
    closed = (entry for entry in table.select(Effect.CLOSE) if entry.path in own)
    found = []
    for entry in (*table.select(Effect.HIDE), *closed) if twice else ():
        point = entry.path
        while point and point not in mounts:
            point = point.rpartition("/")[0]
        places = [(entry.path, mounts[point])] if point in mounts else []
        places += ((each.point, each) for each in twice if each.point.startswith(f"{entry.path}/"))
        for path, mount in places:
            for name in _names(path, mount, by_device[mount.device]):
                if entry.effect is Effect.HIDE:
                    is_wanted = name not in table.writable
                else:  # Only the system's folders are open without the user having chosen them.
                    is_wanted = not within_any(name, (*table.named_shown, *table.writable))
                    is_wanted &= table.lookup(name).access is Access.READ
                    is_wanted &= os.path.samefile(name, entry.path)
                if is_wanted and not within(name, entry.path):
                    found.append(replace(entry, path=name))
    return found


def _names(path: str, holder: _Mount, mounts: list[_Mount]) -> Iterator[str]:
    """Where the other mounts of the file system show `path`, or a part of it."""
    inner = holder.root + path.removeprefix(holder.point)
    for mount in mounts:
        if mount is holder:
            continue
        if f"{inner}/".startswith(f"{mount.root}/"):
            name, original = mount.point + inner.removeprefix(mount.root), path
        elif mount.root.startswith(f"{inner}/"):
            name, original = mount.point, path + mount.root.removeprefix(inner)
        else:
            continue
        with suppress(OSError):  # Something else may be mounted over that name.
            if name and os.path.samestat(os.lstat(name), os.lstat(original)):
                yield name


def machines_mounts() -> dict[str, _Mount]:
    """The uppermost mount at each point. See proc_pid_mountinfo(5)."""
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [row.split(" ", 5)[2:5] for row in os.fsdecode(file.read()).split("\n")[:-1]]
    mounts = (_Mount(device, _plain(root), _plain(point)) for device, root, point in rows)
    return {mount.point: mount for mount in mounts}


def _plain(field: str) -> str:
    if "\\" in field:
        field = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
    return field.rstrip("/")
