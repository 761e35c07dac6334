"""Telling a folder from any other, whatever their paths."""

from __future__ import annotations

import ctypes
import os
import struct
from contextlib import suppress

_OVERLAY = 0x794C7630
# ext4, XFS, Btrfs, F2FS, ZFS, bcachefs and tmpfs never give a folder another inode.
_STABLE = (0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0xCA451A4E, 0x01021994)
_BIRTH, _EMPTY_PATH = 0x800, 0x1000  # These are STATX_BTIME and AT_EMPTY_PATH.
_STATX = "I28xQ40xqI"  # stx_mask, stx_ino and stx_btime


def birth_of(path: str) -> int:
    """When the file was made, in nanoseconds. Zero if it is missing, or if that cannot be told."""
    library, answer = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    if not hasattr(library, "statx") or library.statx(-1, os.fsencode(path), 0, _BIRTH, answer):
        return 0
    known, _, seconds, nanoseconds = struct.unpack_from(_STATX, answer)
    return int(seconds * 10**9 + nanoseconds) if known & _BIRTH else 0


def identity_of(root: str) -> str:
    """The folder's inode and time of birth. Empty if it is missing, or if those cannot be told."""
    try:
        fd = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return ""
    try:
        library, answer = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        if not hasattr(library, "statx") or library.fstatfs(fd, answer) < 0:
            return ""
        kind = struct.unpack_from("L", answer)[0] & 0xFFFFFFFF
        if kind == _OVERLAY:  # A folder of an image is born again at its first change.
            with suppress(OSError):
                os.chown(fd, -1, -1)
        elif kind not in _STABLE:
            return ""
        if library.statx(fd, b"", _EMPTY_PATH, _BIRTH, answer) < 0:
            return ""
        known, inode, seconds, nanoseconds = struct.unpack_from(_STATX, answer)
        inode = 0 if kind == _OVERLAY else inode  # There, it changes from one mount to the next.
        return f"{inode}-{seconds}.{nanoseconds:09}" if known & _BIRTH else ""
    finally:
        os.close(fd)
