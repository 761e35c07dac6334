"""What sessions have left in their temporary folders. It is kept in the state folder for a while.

Each session has a folder there, with a record beside it. `salvage.py` fills the folder.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from ..base import atomic, locations
from ..base.text import quote

_MOST_SESSIONS = 500
_INTERVAL = 3600  # seconds between two looks for what has expired


class Kept(msgspec.Struct):
    """A session's scratch folder has this from its start, in case the session is killed."""

    folder: bytes
    workspace: bytes
    days: float
    room: int
    """The bytes that all sessions together may have."""
    isolated: bool = False
    # The rest is known at the end.
    ended: float = 0
    size: int = 0
    count: int = 0
    first: bytes = b""
    """The name of one of the files."""
    is_partial: bool = False

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.folder))

    @property
    def is_expired(self) -> bool:
        return time.time() > self.ended + self.days * 86400

    def describe(self) -> str:
        lost = "the rest could not be kept within tmp.keep_megabytes and 2,000 files"
        if not self.count:
            return "left in /tmp: nothing that could be kept within tmp.keep_megabytes"
        what = quote(f"{self.path}/{os.fsdecode(self.first)}")
        what += f" and {self.count - 1:,} more" * (self.count > 1)
        return f"left in /tmp, and kept for now: {what}" + f" ({lost})" * self.is_partial

    def encoded(self) -> bytes:
        return msgspec.json.encode(self)

    def save(self) -> None:
        atomic.write(f"{self.path}.json", self.encoded())


def store() -> Path:
    return locations.state_dir() / "tmp"


def read(path: str | Path) -> Kept | None:
    with suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
        return msgspec.json.decode(file.read(), type=Kept)
    return None


def of_session(session: str) -> Kept | None:
    return read(store() / f"{session}.json")


def every(folder: Path | None = None) -> list[Kept]:
    """Newest first."""
    found = []
    for path in (folder or store()).glob("*.json"):
        if kept := read(path):
            kept.folder = os.fsencode(path.with_suffix(""))  # The state folder may have moved.
            found.append(kept)
    return sorted(found, key=lambda kept: -kept.ended)


def remove(kept: Kept) -> None:
    import shutil

    with suppress(FileNotFoundError):
        shutil.rmtree(kept.path)
    kept.path.with_suffix(".json").unlink(missing_ok=True)


def make_room(folder: Path, room: float = float("inf")) -> None:
    """Remove what has expired, and then the oldest until the rest fits."""
    for number, kept in enumerate(every(folder)):
        room -= 0 if kept.is_expired else kept.size
        if kept.is_expired or room < 0 or number >= _MOST_SESSIONS:
            with suppress(OSError):
                remove(kept)
    (folder / "swept").touch(0o600)


def expire_if_due() -> None:
    with suppress(OSError):
        if not 0 <= time.time() - (store() / "swept").stat().st_mtime < _INTERVAL:
            make_room(store())
