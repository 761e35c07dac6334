"""Reading what undo must know of a git folder. Git is never run: it obeys the folder's config."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from ..sandbox.gitindex import index_entries

_OBJECT_ID = re.compile(rb"(?<![0-9a-f])(?:[0-9a-f]{64}|[0-9a-f]{40})(?![0-9a-f])")


def tracked_names(index: bytes) -> list[str]:
    """The paths in an index, whichever hash it uses. Bad data has none."""
    for width in (20, 32):
        with suppress(ValueError):
            return [os.fsdecode(name) for name, _ in index_entries(index, width)]
    return []


def referred_to(data: bytes) -> set[bytes]:
    """The ids that a ref, a reflog or `packed-refs` names. They come first on each line."""
    words = (word.lstrip(b"^") for line in data.splitlines() for word in line.split()[:2])
    found = (bytes.fromhex(word.decode()) for word in words if _OBJECT_ID.fullmatch(word))
    return set(filter(any, found))


def is_packed(index: bytes, wanted: bytes) -> bool:
    """Whether a pack's index has this id. See gitformat-pack(5)."""
    if index[:4] != b"\xfftOc":
        return wanted in index
    width, table = len(wanted), 8 + 4 * 256
    at = 8 + 4 * wanted[0]
    first = int.from_bytes(index[at - 4 : at]) if wanted[0] else 0
    last = int.from_bytes(index[at : at + 4])
    return index.find(wanted, table + first * width, table + last * width) >= 0
