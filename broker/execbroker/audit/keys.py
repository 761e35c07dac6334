"""The key that signs this user's logs."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from ..base import atomic, locations
from ..errors import AuditError


def key_path() -> Path:
    return locations.state_dir() / "audit.key"


def read_key(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            text = file.read(256).strip()
    except OSError as error:
        raise AuditError(f"cannot read the audit key {path}: {error.strerror}") from error
    if not re.fullmatch(rb"[0-9a-fA-F]{64}", text):
        raise AuditError(f"{path} is not an audit key: it must hold 64 hex digits")
    return bytes.fromhex(text.decode())


def own_key() -> bytes:
    """This user's key, made on first use."""
    path = key_path()
    if not os.path.lexists(path):
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # No key is ever replaced, so sessions that race end up with the same one.
            with contextlib.suppress(FileExistsError):
                atomic.write(path, f"{os.urandom(32).hex()}\n".encode(), sync=True, replace=False)
        except OSError as error:
            raise AuditError(f"cannot make the audit key {path}: {error.strerror}") from error
    return read_key(path)
