"""Reading and replacing small files in folders that a sandbox can change. No link is followed."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from . import atomic
from .paths import open_folder

LARGEST = 16 << 20
_FILE = os.O_NOFOLLOW | os.O_NONBLOCK


class Content(NamedTuple):
    """What one name holds. The default stands for nothing there."""

    kind: int = 0
    """`stat.S_IFREG` or the like."""
    mode: int = 0
    data: bytes = b""
    """A file's bytes, or a link's text."""


MISSING = Content()


@contextmanager
def parent_of(path: str) -> Iterator[tuple[int, str]]:
    """A descriptor of the folder that holds an absolute, real path, and the name in it."""
    top, *folders, name = path.split("/")
    if top or not {"", ".", ".."}.isdisjoint([*folders, name]):
        raise OSError(errno.EINVAL, "it is not a real path", path)
    fd = open_folder("/", folders)
    try:
        yield fd, name
    finally:
        os.close(fd)


def read(path: str, largest: int = LARGEST) -> Content:
    with suppress(FileNotFoundError), parent_of(path) as (folder, name):
        mode = os.lstat(name, dir_fd=folder).st_mode
        if stat.S_ISLNK(mode):
            return Content(stat.S_IFLNK, 0, os.fsencode(os.readlink(name, dir_fd=folder)))
        if not stat.S_ISREG(mode):
            return Content(stat.S_IFMT(mode))
        with open(os.open(name, os.O_RDONLY | _FILE, dir_fd=folder), "rb") as file:
            if len(data := file.read(largest + 1) or b"") > largest:
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), path)
        return Content(stat.S_IFREG, mode & 0o777, data)
    return MISSING


def write(path: str, content: Content) -> None:
    """Replace what is at `path` in one step, or remove it."""
    with parent_of(path) as (folder, name):
        if content == MISSING:
            is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)
        elif content.kind == stat.S_IFLNK:
            with atomic.draft_in("", folder) as draft:
                os.symlink(content.data, draft, dir_fd=folder)
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        else:
            atomic.write(name, content.data, mode=content.mode, dir_fd=folder)


def overwrite(path: str, content: Content) -> None:
    """Change a regular file and keep its inode, so that the mounts on it stay."""
    with parent_of(path) as (folder, name):
        fd = os.open(name, os.O_WRONLY | _FILE, dir_fd=folder)
    with open(fd, "wb") as file:
        if os.fstat(fd).st_nlink > 1:  # Its other names must keep what they have.
            write(path, content)
            return
        # A reader that comes before the truncation sees blank lines, and not the old text's end.
        file.write(content.data.ljust(os.fstat(fd).st_size, b"\n"))
        file.truncate(len(content.data))
        os.fchmod(fd, content.mode)
