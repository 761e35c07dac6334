"""A session's private folder."""

from __future__ import annotations

import fcntl
import os
import stat
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ..base import locks
from ..errors import SandboxError
from ..settings import TmpSettings
from . import kept_tmp
from .salvage import salvage

# Never $TMPDIR: every sandbox has a /tmp of its own, so none sees another session's folder here.
_SHARED = "/tmp"
_PREFIX = "execbroker-session-"
_RECORD = "kept.json"
_PATIENCE = 10  # seconds for another process to finish a copy
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Scratch:
    """`path` is for the broker alone, and `tmpdir` is the sandbox's TMPDIR.

    `tmpdir` is short, because the path of a Unix socket can have only 107 bytes. A lock on `path`
    marks both as in use, and the kernel lets go of that however the application ends.
    """

    def __init__(self, *, sweep: bool = True) -> None:
        self.held = ExitStack()
        """What else is released with the folder."""
        try:
            parent = _own_folder(sessions_folder()) or os.path.realpath(_SHARED)
            if sweep:
                _sweep(parent)
            self.path, lock = _claim(parent)
            self._remove = weakref.finalize(self, _release, self.path, lock, os.getpid())
            # A session that is open at exit may still run commands, so leave it to a sweep.
            self._remove.atexit = False
            self.tmpdir = _short(self.path) or f"{self.path}/tmp"
            os.mkdir(self.tmpdir, 0o700)
        except OSError as error:
            raise SandboxError(f"cannot make a folder in {_SHARED}: {error.strerror}") from None

    def keep_files(
        self, session: str, workspace: str, settings: TmpSettings, *, isolated: bool
    ) -> None:
        """Have what commands leave in the temporary folders kept, however the session ends."""
        kept_tmp.expire_if_due()
        if settings.keep_days and (room := int(settings.keep_megabytes * 1e6)):
            folder, root = os.fsencode(kept_tmp.store() / session), os.fsencode(workspace)
            kept = kept_tmp.Kept(folder, root, settings.keep_days, room, isolated)
            with open(f"{self.path}/{_RECORD}", "xb") as file:
                file.write(kept.encoded())

    def remove(self) -> None:
        with self.held:
            # Calling a finalizer does nothing in a late exit handler, which may close a session.
            if pending := self._remove.detach():
                _release(*pending[2])


def sessions_folder() -> str:
    return f"{os.path.realpath(_SHARED)}/execbroker-{os.getuid()}"


def session_folders() -> tuple[str, str]:
    """The folders that hold this user's sessions: that of each `path`, and of each `tmpdir`."""
    return sessions_folder(), f"{os.path.realpath(_SHARED)}/eb{os.getuid()}"


def stand_in(path: str, folder: str) -> str:
    """Where the session with this `path` has its own `folder`, such as /tmp."""
    return f"{path}/{folder.replace('/', '-')[1:]}.shared"


def _own_folder(path: str) -> str | None:
    """Make a folder for this user in /tmp. Someone who takes its name first must not stop us."""
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    status = os.lstat(path)
    return path if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700 else None


def _short(path: str) -> str | None:
    """The short TMPDIR that goes with a session's folder, if there can be one."""
    sessions, short = session_folders()
    if os.path.dirname(path) != sessions or not _own_folder(short):
        return None
    return f"{short}/{os.path.basename(path).removeprefix(_PREFIX)}"


def _claim(parent: str) -> tuple[str, int]:
    while True:
        path = f"{parent}/{_PREFIX}{os.urandom(3).hex()}"
        # Until it is locked, another process's sweep may take it.
        with suppress(FileExistsError):
            if not os.path.lexists(_short(path) or path):
                os.mkdir(path, 0o700)
                with suppress(FileNotFoundError, BlockingIOError):
                    return path, _lock(path)


def _lock(path: str) -> int:
    fd = os.open(path, _FOLDER)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.lstat(path).st_uid != os.getuid():
            raise PermissionError(path)
    except OSError:
        os.close(fd)
        raise
    return fd


def _sweep(parent: str) -> None:
    for name in os.listdir(parent):
        if name.startswith(_PREFIX):
            with suppress(OSError):
                discard(f"{parent}/{name}")


def abandoned() -> list[tuple[str, str]]:
    """The `path` and the `tmpdir` of each of this user's sessions that has ended uncleanly."""
    found, parent = [], sessions_folder()
    with suppress(OSError):
        for name in sorted(os.listdir(parent)) if _own_folder(parent) else ():
            with suppress(OSError):
                if name.startswith(_PREFIX):
                    os.close(_lock(path := f"{parent}/{name}"))
                    found.append((path, _short(path) or f"{path}/tmp"))
    return found


def salvage_now(is_wanted: Callable[[kept_tmp.Kept], bool]) -> None:
    """Keep the files of the sessions that were killed, and copy those of the wanted live ones."""
    with suppress(OSError):
        if parent := _own_folder(sessions_folder()):
            _sweep(parent)
            for path in (f"{parent}/{name}" for name in os.listdir(parent)):
                kept = kept_tmp.read(f"{path}/{_RECORD}")
                if kept and kept.path.parent == kept_tmp.store() and is_wanted(kept):
                    _keep(path, is_live=True)


def discard(path: str) -> None:
    """Remove a session's folder. Raises `OSError` if it is in use."""
    _release(path, _lock(path), os.getpid())


def _release(path: str, lock: int, owner: int) -> None:
    try:
        if os.getpid() == owner:  # a forked copy of the application leaves it alone
            with suppress(OSError):  # what is left falls to a later sweep
                if (tmpdir := _short(path)) and os.path.isdir(tmpdir):
                    os.chmod(tmpdir, 0o700)
                    os.rename(tmpdir, f"{path}/tmp")
                _keep(path)
                _empty(lock)
                os.rmdir(path)
    finally:
        os.close(lock)


def _keep(path: str, *, is_live: bool = False) -> None:
    """Each copy replaces the one before. The last removes the record, so that none can follow."""
    with suppress(OSError), open(record := f"{path}/{_RECORD}", "rb") as file:
        try:
            locks.lock(file.fileno(), _PATIENCE)
        except OSError:
            if is_live:  # The last copy is made all the same.
                return
        if kept := kept_tmp.read(record):
            tmpdir = (is_live and _short(path)) or f"{path}/tmp"
            folders = {"": stand_in(path, "/tmp"), "var-tmp": stand_in(path, "/var/tmp")}
            with suppress(OSError):
                salvage(kept, folders | {"TMPDIR": tmpdir}, is_live=is_live)
            if not is_live:
                os.unlink(record)


def empty_folder(path: str) -> None:
    top = os.open(path, _FOLDER)
    try:
        _empty(top)
    finally:
        os.close(top)


def _empty(top: int) -> None:
    """Delete all under `top`. Subfolders are moved up, so depth costs no stack or descriptors."""
    while names := os.listdir(top):
        for name in names:
            if _unlink(name, top):
                continue
            folder = os.open(name, _FOLDER, dir_fd=top)
            try:
                for child in os.listdir(folder):
                    if not _unlink(child, folder):
                        os.rename(child, os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=top)
            finally:
                os.close(folder)
            os.rmdir(name, dir_fd=top)


def _unlink(name: str, parent: int) -> bool:
    """Remove anything but a folder. A folder is made ours to enter and move."""
    mode = os.lstat(name, dir_fd=parent).st_mode
    if not stat.S_ISDIR(mode):
        os.unlink(name, dir_fd=parent)
        return True
    if mode & 0o700 != 0o700:
        try:
            os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
        except (NotImplementedError, ValueError) as error:  # it has just become a link
            raise OSError(str(error)) from None
    return False
