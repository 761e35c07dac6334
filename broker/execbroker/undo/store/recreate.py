"""Turning a saved state into a new file."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from ..content import HOLE_BLOCK
from ..records import PERMISSIONS, State, unescape
from .journal import Journal
from .room import FLOOR

_CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_PAGE = 4096
_EMPTY_PAGE = bytes(_PAGE)


def recreate(folder: int, name: str, source: Journal, state: State, *, keep_time: bool) -> None:
    """Make the file, link or pipe `name`. If this raises, the caller removes what is there.

    Without `keep_time` it gets the present time, so that `make` notices it.
    """
    if stat.S_ISLNK(state.mode):
        os.symlink(b"".join(source.read(state)), name, dir_fd=folder)
        return
    if _link_back(folder, name, source, state):
        return
    if stat.S_ISFIFO(state.mode):
        os.mkfifo(name, 0o600, dir_fd=folder)
        fd = os.open(name, os.O_RDWR | os.O_NOFOLLOW, dir_fd=folder)
    else:
        fd = os.open(name, _CREATING, 0o600, dir_fd=folder)
    try:
        if state.has_content:
            _fill(fd, source, state)
        _set_attributes(fd, state)
        os.fchmod(fd, state.mode & PERMISSIONS)
        if keep_time:
            os.utime(fd, ns=(time.time_ns(), state.mtime))
    finally:
        os.close(fd)


def make_folder(folder: int, name: str, state: State) -> None:
    """Make the folder `name`, open to its owner. The caller sets its mode once it is filled."""
    os.mkdir(name, stat.S_IRWXU, dir_fd=folder)
    if state.attributes:
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
        try:
            _set_attributes(fd, state)
        finally:
            os.close(fd)


def original_on(device: int, source: Journal, state: State) -> Path | None:
    """The very file that was lost, if the store has it on this device. It needs no room."""
    with suppress(OSError):
        if whole := source.whole(state):
            status = whole.stat()
            if (status.st_dev, State.of(status).stamp) == (device, state.stamp):
                return whole
    return None


def _link_back(folder: int, name: str, source: Journal, state: State) -> bool:
    """A copy is better where it fits, since an edit to the file cannot then change the store."""
    disk = os.statvfs(folder)
    if disk.f_bavail * disk.f_frsize > state.size + FLOOR:
        return False
    if (original := original_on(os.fstat(folder).st_dev, source, state)) is None:
        return False
    for _ in source.read(state):  # This checks it.
        pass
    os.link(original, name, dst_dir_fd=folder)
    return True


def _fill(fd: int, source: Journal, state: State) -> None:
    with open(fd, "wb", closefd=False) as file:
        for block in source.read(state):
            if not state.sparse:
                file.write(block)
                continue
            if block is HOLE_BLOCK:
                file.seek(len(block), os.SEEK_CUR)
                continue
            for at in range(0, len(block), _PAGE):
                if (page := block[at : at + _PAGE]) == _EMPTY_PAGE:
                    file.seek(_PAGE, os.SEEK_CUR)
                else:
                    file.write(page)
        file.truncate()


def _set_attributes(fd: int, state: State) -> None:
    for name, value in (state.attributes or {}).items():
        if name.startswith("user."):
            os.setxattr(fd, unescape(name), value)
