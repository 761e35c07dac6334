"""Reading git's index. A sandbox may have written it."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

LARGEST_INDEX = 256 << 20
"""How many bytes of one are read, which is enough for two million files."""
_GITLINK = 0o160000
_ASSUME_UNCHANGED, _EXTENDED = 0x8000, 0x4000  # in an entry's flags
_SKIP_WORKTREE = 0x4000  # in its extended flags

Stamp = tuple[int, int, int]
"""When a file was last written, in seconds and nanoseconds, and its size."""


def index_entries(data: bytes, width: int) -> Iterator[tuple[bytes, bytes]]:
    """Each name in an index, with its object's id, which is empty for a submodule.

    `width` is the length of an id. Bad data raises `ValueError`. See gitformat-index(5).
    """
    for name, at in _entries(data, width):
        is_link = int.from_bytes(data[at + 24 : at + 28]) == _GITLINK
        yield name, b"" if is_link else data[at + 40 : at + 40 + width]


def index_stamps(data: bytes, width: int) -> Iterator[tuple[bytes, Stamp | None]]:
    """Each name, with how git last saw its file. None stands for one that git does not compare."""
    for name, at in _entries(data, width):
        seconds, nanoseconds, mode, size = struct.unpack_from(">8xII8xI8xI", data, at)
        flags, more = struct.unpack_from(">HH", data, at + 40 + width)
        is_skipped = flags & _ASSUME_UNCHANGED or (flags & _EXTENDED and more & _SKIP_WORKTREE)
        yield name, None if is_skipped or mode == _GITLINK else (seconds, nanoseconds, size)


def stamp_of(status: os.stat_result) -> Stamp:
    seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
    return seconds & 0xFFFFFFFF, nanoseconds, status.st_size & 0xFFFFFFFF


def _entries(data: bytes, width: int) -> Iterator[tuple[bytes, int]]:
    """Each name, and where its entry starts."""
    try:
        magic, version, count = struct.unpack_from(">4sII", data)
        if magic != b"DIRC":
            raise ValueError("not an index")
        at, name = 12, b""
        for _ in range(count):
            (flags,) = struct.unpack_from(">H", data, at + 40 + width)
            start = at + 42 + width + (2 if flags & _EXTENDED else 0)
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
            yield name, at
            at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
    except (struct.error, IndexError):
        raise ValueError("the index is cut short") from None


def gitlinks(data: bytes, find_width: Callable[[], int]) -> list[str]:
    """The paths of the repositories that `git status` enters. Only their entries are parsed."""
    mode, found = _GITLINK.to_bytes(4), []
    if (at := data.find(mode)) < 0:
        return []
    width = find_width()
    if data[4:8] == (4).to_bytes(4):  # In this version, each name depends on the one before.
        with suppress(ValueError):
            found += [name for name, blob in index_entries(data, width) if not blob]
        at = -1
    while at >= 0:
        with suppress(ValueError):  # The same bytes can be part of a time or a size.
            entry = b"DIRC\0\0\0\3\0\0\0\1" + data[max(at - 24, 0) : at + 4200]
            found += [name for name, _ in index_entries(entry, width)]
        at = data.find(mode, at + 1)
    return [os.fsdecode(name) for name in found if name]


def stays_in_tree(data: bytes, width: int) -> bool:
    """Whether each name is one that `git add` would accept.

    Git does not check the names that it reads, so `git checkout .` would write `../.bashrc` or
    `.git/hooks/pre-commit` if the index had them.
    """
    try:
        names = [name for name, _ in index_entries(data, width)]
        # With a table of offsets, git's threads read the entries that the table points to.
        for table in re.finditer(rb"(?s)(?=IEOT(.{4})\0\0\0\x01)", data):
            rows = data[table.start() + 12 : table.start() + 8 + int.from_bytes(table[1])]
            for offset, count in struct.iter_unpack(">I4s", rows):
                names += [
                    name for name, _ in index_entries(data[:8] + count + data[offset:], width)
                ]
                if len(names) > len(data):
                    return False
    except (ValueError, struct.error):
        return False
    text = b"\0%b\0" % b"\0".join(names).lower()
    parts = text.replace(b"\0", b"/")
    return b"\0/" not in text and b"/../" not in parts and b"/.git/" not in parts
