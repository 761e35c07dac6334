"""Reading what undo must know of a git folder. Git is never run: it obeys the folder's config."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

_OBJECT_ID = re.compile(rb"(?<![0-9a-f])(?:[0-9a-f]{64}|[0-9a-f]{40})(?![0-9a-f])")
_GITLINK = 0o160000


def index_entries(data: bytes, width: int) -> Iterator[tuple[bytes, bytes]]:
    """Each name in an index, with its object's id, which is empty for a submodule.

    `width` is the length of an id. Bad data raises `ValueError`. See gitformat-index(5).
    """
    try:
        magic, version, count = struct.unpack_from(">4sII", data)
        if magic != b"DIRC":
            raise ValueError("not an index")
        at, name = 12, b""
        for _ in range(count):
            (flags,) = struct.unpack_from(">H", data, at + 40 + width)
            start = at + 42 + width + (2 if flags & 0x4000 else 0)
            dropped = len(name)
            if version == 4:  # A name is the end of the one before, less this many bytes.
                dropped = data[start] & 0x7F
                while data[start] & 0x80 and dropped < len(name):
                    start += 1
                    dropped = (dropped + 1) << 7 | data[start] & 0x7F
                start += 1
            end = data.index(0, start)
            name = name[: len(name) - dropped] + data[start:end]
            if len(name) != flags & 0xFFF and not 0xFFF == flags & 0xFFF <= len(name) <= 0xFFFF:
                raise ValueError("the index has another kind of hash")
            is_link = int.from_bytes(data[at + 24 : at + 28]) == _GITLINK
            yield name, b"" if is_link else data[at + 40 : at + 40 + width]
            at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
    except (struct.error, IndexError):
        raise ValueError("the index is cut short") from None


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
