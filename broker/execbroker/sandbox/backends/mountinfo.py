"""Reading a sandbox's table of mounts. See proc_pid_mountinfo(5)."""

from __future__ import annotations

import os
import re
from functools import cache

from ...base.paths import ancestors


def unescape(field: bytes) -> str:
    if b"\\" in field:
        field = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)
    return os.fsdecode(field)


def mount_points(table: bytes) -> dict[str, bool]:
    """The mounts that a path leads to, each with whether it is read-only.

    A mount that lies under a later one protects nothing there, so it is left out.
    """
    rows = [line.split(b" ", 6) for line in table.split(b"\n") if line]
    places = {row[0]: (row[1], unescape(row[4])) for row in rows}
    taken = set(places.values())

    @cache
    def is_buried(number: bytes) -> bool:
        parent, point = places[number]
        if parent == number or parent not in places:
            return False
        return any((parent, up) in taken for up in ancestors(point)) or is_buried(parent)

    return {
        places[row[0]][1]: row[5].startswith(b"ro")
        for row in rows
        if (row[0], places[row[0]][1]) not in taken and not is_buried(row[0])
    }
