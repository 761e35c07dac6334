"""Measuring and removing folders in which a sandbox has written. No link is followed."""

from __future__ import annotations

import fcntl
import os
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

from ...sandbox.scratch import empty_folder

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def subfolders(path: Path) -> list[Path]:
    with suppress(OSError):
        if not path.is_symlink():
            with os.scandir(path) as entries:
                return sorted(Path(each) for each in entries if each.is_dir(follow_symlinks=False))
    return []


def size_of(*paths: Path) -> int:
    """The space that they take on the disk. What cannot be read is left out."""
    total, seen, pending = 0, set[tuple[int, int]](), list(map(str, paths))
    while pending:
        with suppress(OSError):
            status = os.lstat(path := pending.pop())
            if (identity := (status.st_dev, status.st_ino)) not in seen:
                total += status.st_blocks * 512
                if status.st_nlink > 1:
                    seen.add(identity)
                if stat.S_ISDIR(status.st_mode):
                    pending += (f"{path}/{name}" for name in os.listdir(path))
    return total


def claim(path: Path, stack: ExitStack) -> bool:
    """Lock the folder until `stack` closes. False if a session has a lock on it."""
    try:
        stack.callback(os.close, fd := os.open(path, _FOLDER))
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def remove(path: Path) -> None:
    with suppress(NotImplementedError, ValueError):
        os.chmod(path, 0o700, follow_symlinks=False)
    empty_folder(str(path))
    path.rmdir()
