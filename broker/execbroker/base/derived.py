"""Files that are slow to work out, kept where no sandbox can read or change them."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

from . import atomic, locations

_KEPT = 30 * 86400  # seconds


def cached(key: object, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, which the `repr` of `key` must determine. Any fault only costs time."""
    folder = locations.state_dir() / "derived"
    path = folder / locations.path_key(repr(key), 32)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:4] == _checksum(stored[4:]):
            return stored[4:]
    made = make()
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        atomic.write(path, _checksum(made) + made)
        for entry in list(os.scandir(folder)):
            if entry.stat().st_mtime < time.time() - _KEPT:
                os.unlink(entry)
    return made


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
