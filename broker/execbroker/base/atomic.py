"""Writing a file in one step, so that no reader sees a part of it."""

from __future__ import annotations

import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def draft_in(folder: str | os.PathLike[str], dir_fd: int | None = None) -> Iterator[str]:
    """An unused path in `folder`. Whatever is still there afterwards is removed."""
    draft = os.path.join(folder, f".execbroker-{os.urandom(6).hex()}")
    try:
        yield draft
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=dir_fd)


def write(
    path: str | os.PathLike[str],
    data: bytes,
    *,
    mode: int | None = 0o600,
    sync: bool = False,
    replace: bool = True,
    drafts: str | os.PathLike[str] | None = None,
    dir_fd: int | None = None,
) -> None:
    """Put a new file at `path`. A link that is there is replaced, and never followed.

    A `mode` of None leaves the mode to the umask. Without `replace`, a name that is taken raises
    `FileExistsError`. The draft is made in the folder `drafts`, or else beside `path`.
    """
    with draft_in(drafts or os.path.dirname(path), dir_fd) as draft:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        fd = os.open(draft, flags, 0o666 if mode is None else 0o600, dir_fd=dir_fd)
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            if mode is not None:
                os.fchmod(fd, mode)
            if sync:
                os.fsync(fd)
        (os.rename if replace else os.link)(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)


def replace_keeping_old(path: str | Path, old: str, new: str) -> Path:
    """Return the path of the old text. Its name does not end in .rules, so it is never loaded."""
    real = os.path.realpath(path)  # A link into a folder of dotfiles stays a link.
    mode = stat.S_IMODE(os.stat(real).st_mode)
    for number in itertools.count(1):
        copy = Path(f"{path}.old{f'.{number}' if number > 1 else ''}")
        with suppress(FileExistsError):
            write(copy, old.encode(), mode=mode, sync=True, replace=False)
            break
    try:
        write(real, new.encode(), mode=mode, sync=True)
    except OSError:
        copy.unlink()
        raise
    return copy
