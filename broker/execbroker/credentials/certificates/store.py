"""The broker's certificate authority, kept in the state folder so that a start need not make one.

Only sandboxes trust it, and each is given it anew. So a stored one that is old, damaged or open to
other users is simply replaced, and where none can be stored, each process has its own.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...base import atomic, locations

DAY = 86400
_LIFETIME = 3650 * DAY
_RENEWED_AFTER = 365 * DAY
_BACKDATED = 30 * DAY
# The first line lets a start check the file without `cryptography`, which is slow to import.
_STORED = re.compile(rb"(?s)sha256 (\w{64})\n(made (\d{1,12})\n(.*-\n)(-----BEGIN CERTIFICATE.*))")


class Authority(NamedTuple):
    """Both parts are PEM."""

    key: bytes
    certificate: bytes

    def __repr__(self) -> str:
        return "Authority()"


_lock = threading.Lock()
_held: list[Authority] = []


def path() -> Path:
    return locations.state_dir() / "authority.key"


def authority() -> Authority:
    """This process's authority.

    It never changes, since running sandboxes trust it. Another process may renew the stored one
    meanwhile, and this one is then still good for years.
    """
    with _lock:
        if not _held:
            _held.append(_load() or _make())
        return _held[0]


def _load() -> Authority | None:
    try:
        # A link could lead to a place that sandboxes can read.
        with open(os.open(path(), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
            text = file.read(8192) if is_private and stat.S_ISREG(status.st_mode) else b""
    except OSError:
        return None
    if not (found := _STORED.fullmatch(text)) or found[1] != _digest(found[2]):
        return None
    is_fresh = -DAY < time.time() - int(found[3]) < _RENEWED_AFTER
    return Authority(found[4], found[5]) if is_fresh else None


def _make() -> Authority:
    from .issuing import new_authority

    now = int(time.time())
    made = Authority(*new_authority(now - _BACKDATED, now + _LIFETIME))
    text = b"made %d\n%s%s" % (now, made.key, made.certificate)
    # Of processes that race, each keeps its own, and the last one's is there for later ones.
    with suppress(OSError):
        path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        atomic.write(path(), b"sha256 %s\n%s" % (_digest(text), text))
    return made


def _digest(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()
