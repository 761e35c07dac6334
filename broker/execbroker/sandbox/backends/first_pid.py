"""Choosing where a sandbox's process ids begin.

Left alone, every sandbox would count from 2. A pid file from an earlier session would then name one
of its processes, and its own pids would name the machine's.
"""

from __future__ import annotations

import os
from itertools import pairwise

_LIMIT = 1 << 22  # From Linux 6.14, a new namespace has this many, however few the machine has.


def first_pids() -> list[int]:
    """Numbers that are far from those in use, with the best first. The kernel may refuse some."""
    try:
        with open("/proc/sys/kernel/pid_max", "rb") as file:
            most = int(file.read())
        used = sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())
    except (OSError, ValueError):
        return []
    widest = max(pairwise([1, *used, most]), key=lambda gap: gap[1] - gap[0])
    gaps = [(most, _LIMIT), widest] if most <= _LIMIT // 2 else [widest]
    return [_within(*gap) for gap in gaps]


def _within(low: int, high: int) -> int:
    """The machine counts up from `low`, and the sandbox needs room below `high`."""
    margin = (high - low) // 8
    return low + margin + int.from_bytes(os.urandom(4)) % (6 * margin + 1)
