"""Which file a session gets, and how to find it again.

The logs folder has an entry for every session, named after its starting time and its id: the log
itself, or a symbolic link to a log that was written elsewhere.

That folder cannot show that a log was deleted, and its names sort by a clock that may have been
wrong. So each session also appends its entry's name to the index, a file beside the folder.
Retention appends the name again, after `removed`.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
import time
from pathlib import Path
from typing import BinaryIO

from ..base import locations
from ..errors import AuditError

ENTRY = r"\d{8}T\d{6}\.\d{6}Z-([0-9a-f]{16})\.jsonl"


def logs_dir() -> Path:
    return locations.state_dir() / "logs"


def entry_name(session: str) -> str:
    seconds, micros = divmod(time.time_ns() // 1000, 1_000_000)
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(seconds))}.{micros:06}Z-{session}.jsonl"


def open_log(target: str | os.PathLike[str] | None, name: str) -> tuple[Path, int]:
    """Claim an empty file that no other session has. Return its path and a locked descriptor."""
    logs_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    if target is None:
        path = logs_dir() / name
    else:
        path = Path(target).absolute()
        if path.is_symlink():
            raise AuditError(f"the audit log {path} is a symbolic link: name what it points to")
        if path.is_dir() or os.fspath(target).endswith("/"):
            path /= name
        elif path.exists() and not path.is_file():
            raise AuditError(f"the audit log {path} is neither a regular file nor a folder")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The sandbox protects the log by its path, so that path must have no links in it.
    first = path = path.parent.resolve() / path.name
    number = 1
    while (fd := _claim(path)) is None:
        number += 1
        path = first.with_name(f"{first.stem}.{number}{first.suffix}")
    return path, fd


def _is_free(status: os.stat_result) -> bool:
    # Another name for the file, or another owner, would be a way to write to it.
    private = status.st_nlink == 1 and status.st_uid == os.geteuid()
    return stat.S_ISREG(status.st_mode) and status.st_size == 0 and private


def _claim(path: Path) -> int | None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        fd, made = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o600), True
    except FileExistsError:
        if not _is_free(path.lstat()):
            return None
        fd, made = os.open(path, flags), False
    claimed = False
    try:
        # The lock is held until the session ends. It decides which of two sessions gets an empty
        # file, and it tells readers that the log is live.
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(fd)
        if status.st_size == 0 if made else _is_free(status):
            os.fchmod(fd, 0o600)
            claimed = True
    except BlockingIOError:
        pass
    finally:
        if not claimed:
            os.close(fd)
    return fd if claimed else None


def index_path(logs: Path) -> Path:
    return logs.with_name("sessions.txt")


def _note_in_index(logs: Path, name: str, *, removed: bool = False) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(index_path(logs), flags, 0o600), "wb") as file:
        file.write(f"{'removed ' if removed else ''}{name}\n".encode())


def indexed(logs: Path) -> list[str]:
    """The entries that the folder should hold, oldest first."""
    path = index_path(logs)
    try:
        text = path.read_text("latin-1") if path.is_file() else ""
    except OSError as error:
        raise AuditError(f"cannot read {path}: {error.strerror}") from error
    expected: dict[str, None] = {}
    # A search, unlike a split into lines, also finds the name that follows a failed write.
    for removed, name, _ in re.findall(f"(removed )?({ENTRY})", text):
        if removed:
            expected.pop(name, None)
        else:
            expected[name] = None
    return list(expected)


def register(path: Path, name: str) -> None:
    """List a session in the index. If its log lives elsewhere, link to it in the logs folder."""
    entry = logs_dir() / name
    if not os.path.lexists(entry):
        entry.symlink_to(path)
    _note_in_index(logs_dir(), name)


def discard(path: Path) -> None:
    """Remove a log from the logs folder, so that the index does not report it as missing."""
    _note_in_index(path.parent, path.name, removed=True)
    path.unlink(missing_ok=True)


def in_use(fd: int) -> bool:
    """Whether a session on this machine still has the log open."""
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def open_regular(path: Path) -> BinaryIO:
    """Open a file to read, following no link and waiting on no pipe."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return open(fd, "rb")


def entries() -> list[Path]:
    """Each session's entry in the logs folder, oldest first, including any that were deleted."""
    folder = logs_dir()
    expected = indexed(folder)
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        names = []
    except OSError as error:
        raise AuditError(f"cannot list {folder}: {error.strerror}") from error
    # Those that the index lacks were written before there was one, or were copied here.
    others = filter(re.compile(ENTRY).fullmatch, set(names).difference(expected))
    return [folder / name for name in (*sorted(others), *expected)]


def latest() -> Path:
    """The log of the session that started last, even if that file has since been deleted."""
    if not (found := entries()):
        raise AuditError(f"no session has been logged in {logs_dir()} yet")
    return Path(os.path.realpath(found[-1]))
