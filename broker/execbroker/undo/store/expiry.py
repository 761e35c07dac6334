"""Removing old contents as a session starts, whether or not it will change anything."""

from __future__ import annotations

import time
from contextlib import suppress

from .layout import store_dir

_INTERVAL = 3600  # seconds


def expire_if_due(days: float) -> None:
    stamp = store_dir() / "swept"
    with suppress(OSError):
        if 0 <= time.time() - stamp.stat().st_mtime < min(_INTERVAL, days * 86400):
            return
    with suppress(OSError):
        if stamp.parent.exists():
            from .room import expire

            expire(days)
            stamp.touch(0o600)
