"""Turning a saved state into a new file."""

from __future__ import annotations

import os
import stat
import time

from .journal import Journal
from .records import PERMISSIONS, State, unescape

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


def _fill(fd: int, source: Journal, state: State) -> None:
    with open(fd, "wb", closefd=False) as file:
        for block in source.read(state):
            if not state.sparse:
                file.write(block)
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
