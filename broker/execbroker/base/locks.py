"""Exclusive locks between processes. The kernel releases them however their holder ends."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager


def lock(fd: int, patience: float | None = None) -> None:
    """Lock an open file. A stopped process can hold it for ever, so `patience` limits the wait.

    Raises `BlockingIOError` once that many seconds have passed.
    """
    if patience is None:
        return fcntl.flock(fd, fcntl.LOCK_EX)
    deadline = time.monotonic() + patience
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            if time.monotonic() >= deadline:
                cause = f"another process has kept its folder locked for {patience:g} s"
                raise BlockingIOError(error.errno, cause) from None
            time.sleep(0.002)


@contextmanager
def locked_folder(path: str | os.PathLike[str], patience: float | None = None) -> Iterator[int]:
    """Hold the lock on a folder, and yield its descriptor."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        lock(fd, patience)
        yield fd
    finally:
        # Closing is not enough to unlock, if a forked child has a copy of the descriptor.
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)
