"""Holding the paths that a plain read-only mount cannot: missing ones, and links.

A mount needs something to stand on, so a missing `.git/hooks` is an empty folder while a sandbox
lives. Removing it would take the mount away from every other sandbox too. Each therefore holds a
shared lock on it, and the last one out removes it. A placeholder is known by its modification
time, so one that a killed host left goes when the next sandbox ends.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..base.text import quote
from ..errors import SandboxError
from .profile import Profile

_MARK = 1_000_000_000  # seconds; even, for file systems that keep no odd ones
_PATIENCE = 5  # seconds to wait for a lock that is only ever held for a few system calls


@contextmanager
def held(profile: Profile) -> Iterator[None]:
    with ExitStack() as stack:
        for path, text in profile.placeholders.items():
            hold(path, text, stack)
        for path, target in profile.restored.items():
            stack.callback(_restore, path, target)
        yield


def hold(path: str, text: str | None, stack: ExitStack) -> None:
    try:
        fd = _hold(path, text)
    except OSError as error:
        raise SandboxError(f"cannot protect {quote(path)}: {error.strerror}") from None
    if fd is not None:
        stack.callback(_release, path, text, fd)


def _hold(path: str, text: str | None) -> int | None:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        if not os.path.lexists(path) and not _create(path, text):
            return None
        with suppress(FileNotFoundError, BlockingIOError), ExitStack() as stack:
            status = os.lstat(path)
            # An empty folder may be another sandbox's placeholder, about to get its mark.
            empty = stat.S_ISDIR(status.st_mode) and not os.listdir(path)
            if status.st_mtime != _MARK and not empty:
                return None
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            stack.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), os.lstat(path)):
                stack.pop_all()
                return fd
        time.sleep(0.001)  # the last sandbox out is removing it
    raise OSError(errno.EAGAIN, "another process keeps it locked")


def _create(path: str, text: str | None) -> bool:
    """False if the sandbox could not create it either."""
    parent = os.path.dirname(path)
    if os.path.realpath(parent) != parent or not os.path.isdir(parent):
        return False
    try:
        if text is None:
            os.mkdir(path)
            os.utime(path, (_MARK, _MARK), follow_symlinks=False)
        else:
            _publish(path, text)
    except FileExistsError:
        pass
    except OSError as error:
        foreign = error.errno == errno.EACCES and os.stat(parent).st_uid != os.getuid()
        if foreign or error.errno == errno.EROFS:
            return False
        raise
    return True


def _publish(path: str, text: str) -> None:
    """Create a file whole: git dies on a `commondir` that is still empty."""
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(draft, "x") as file:
            file.write(text)
        os.utime(draft, (_MARK, _MARK), follow_symlinks=False)
        try:
            os.link(draft, path)
        except PermissionError:  # a file system with no hard links
            os.rename(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _release(path: str, text: str | None, fd: int) -> None:
    try:
        status = os.fstat(fd)
        if status.st_mtime == _MARK:
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(status, os.lstat(path)):
                    return
                if text is None:
                    os.rmdir(path)
                elif os.read(fd, len(text) + 1) == text.encode():
                    os.unlink(path)
    finally:
        os.close(fd)


def _restore(path: str, target: str | None) -> None:
    """Put a link, or an absence, back. What took its place is kept under another name."""
    parent = os.path.dirname(path)
    if os.path.realpath(parent) != parent or not os.path.isdir(parent):
        return
    if os.path.islink(path) and os.readlink(path) == target:
        return
    try:
        if os.path.lexists(path):
            os.rename(path, f"{path}.untrusted-{os.urandom(4).hex()}")
        if target is not None:
            os.symlink(target, path)
    except OSError as error:
        raise SandboxError(
            f"{quote(path)} changed while the sandbox ran and cannot be put back "
            f"({error.strerror}): look at it before you use this folder"
        ) from None
