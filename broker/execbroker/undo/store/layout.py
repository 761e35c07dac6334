"""The names of the undo store's files, as docs/internals/undo-store.md gives them."""

from __future__ import annotations

import re
from pathlib import Path

from ...base import locations

NAME = re.compile(r"(\d{20}-([0-9a-f]{16})-[0-9a-f]+)(?:\.(\d+))?\.(jsonl|data|trial|spool)")
"""The groups are the journal's stem, its workspace's key, a part's number, and the kind."""
PART_SHIFT = 44  # A place in `State.extents` is a part's number, and below it an offset.
HOLE = -1  # This place stands for zeros.


def store_dir() -> Path:
    return locations.state_dir() / "undo"


def workspace_key(root: str) -> str:
    return locations.path_key(root, 16)


def part_path(journal: Path, number: int, kind: str = "data") -> Path:
    return journal.with_suffix(f".{number}.{kind}" if number else f".{kind}")


def holds_ignored(number: int) -> bool:
    """The parts with odd numbers hold only what git ignores."""
    return number % 2 == 1


def parts_of(extents: list[int] | None) -> set[int]:
    return {place >> PART_SHIFT for place in (extents or ())[::2] if place != HOLE}
