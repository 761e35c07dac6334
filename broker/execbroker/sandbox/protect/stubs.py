"""Protecting the paths that a read-only mount cannot: missing ones, and links.

A path must exist before it can be mounted, so a missing `.git/hooks` is created as an empty
folder. Removing that stub would drop the mount in every other sandbox too. Each sandbox
therefore holds a shared lock, and the last one to end removes it. A stub is recognised by
its modification time, so one that was left behind is removed when the next sandbox ends.

Git's output changes when it finds a `commondir`, whatever that holds. So a sandbox whose keeper can
refuse that file's creation has no stub for it, and sets aside one that appears all the same.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
import time
from contextlib import ExitStack, suppress

from ...base import atomic, content
from ...base.paths import ancestors
from ...base.text import quote
from ...errors import SandboxError
from ..entries import Effect, is_commondir
from ..gitfiles import read_text
from ..table import PathTable
from ..workspace import Workspace
from .gitprocesses import git_runs_in

_MARK = 1_000_000_000  # seconds; even, for file systems that keep no odd ones
_PATIENCE = 5  # seconds to wait for a lock that is only ever held for a few system calls


def is_stub(status: os.stat_result) -> bool:
    return status.st_mtime == _MARK


class Stubs(ExitStack):
    """The stubs that one sandbox relies on, and the paths to restore after it.

    Leave the context when the sandbox has ended. With `sweeps`, the keeper stops at file changes,
    and the caller calls `sweep` now and then. Without `restores_links`, the caller mounts links.
    """

    def __init__(
        self, workspace: Workspace, sweeps: bool = False, restores_links: bool = True
    ) -> None:
        super().__init__()
        self.restores_links = restores_links
        self._sweeps = sweeps
        self._absent: dict[str, bytes] = {}
        self._workspace = workspace
        self._seen: set[str] = set()
        self._restored: set[str] = set()
        # For each locked file or folder, by device and inode: the stubs that it guards.
        self._guarded: dict[tuple[int, int], dict[str, bytes | None]] = {}

    def add(self, table: PathTable) -> None:
        """Take on whatever in `table` is new."""
        for path, text in table.stubs.items():
            if path in self._seen:
                continue
            if self._sweeps and text and is_commondir(path) and not _is_other(path, text):
                self._absent[path] = text
                self._sweep(path, text)
                self.callback(self._sweep, path, text)
            self.hold(path, text)
        self.restore_later(table)

    def restore_later(self, table: PathTable) -> None:
        for entry in table.select(Effect.RESTORE):
            if entry.path not in self._restored and (self.restores_links or not entry.source):
                self._restored.add(entry.path)
                self.callback(_restore, entry.path, entry.source or None)

    def is_absent(self, path: str) -> bool:
        """Whether the path is kept missing, in place of a stub."""
        return path in self._absent

    @property
    def needs_sweep(self) -> bool:
        return any(map(os.path.lexists, self._absent))

    def sweep(self) -> None:
        """Clear the paths that must stay missing."""
        for path, text in self._absent.items():
            self._sweep(path, text)

    def _sweep(self, path: str, text: bytes) -> None:
        if _is_other(path, text):
            _restore(path, None)
        elif os.path.lexists(path):  # This removes a stub, unless a sandbox relies on it.
            with Stubs(self._workspace) as briefly:
                briefly.hold(path, text)

    def hold(self, path: str, text: bytes | None) -> None:
        """Create `path` if it is missing, and keep other sandboxes from removing it."""
        self._seen.add(path)
        if path in self._absent:
            return
        deadline = time.monotonic() + _PATIENCE
        try:
            while time.monotonic() < deadline:
                with suppress(FileNotFoundError, BlockingIOError):
                    if self._try_hold(path, text):
                        if text is not None:
                            _exclude(self._workspace, path)
                        return
                time.sleep(0.001)  # another sandbox has ended, and is removing it
            raise OSError(errno.EAGAIN, "another process keeps it locked")
        except OSError as error:
            raise SandboxError(f"cannot protect {quote(path)}: {error.strerror}") from None

    def _try_hold(self, path: str, text: bytes | None) -> bool:
        if not os.path.lexists(path) and not _create(path, text):
            return True
        status = os.lstat(path)
        # An empty folder may be another sandbox's stub, about to get its mark.
        empty = stat.S_ISDIR(status.st_mode) and not os.listdir(path)
        if not is_stub(status) and not empty:
            return True
        with ExitStack() as undo:
            lock = _lock_for(path)
            fd = os.open(lock, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            undo.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            locked = os.fstat(fd)
            if not (os.path.samestat(locked, os.lstat(lock)) and os.path.lexists(path)):
                return False
            key = locked.st_dev, locked.st_ino
            if key not in self._guarded:
                self._guarded[key] = {}
                self.push(undo.pop_all())
                self.callback(self._release, fd, lock, self._guarded[key])
            self._guarded[key][path] = text
        return True

    def _release(self, fd: int, lock: str, guarded: dict[str, bytes | None]) -> None:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(fd), os.lstat(lock)):
                return
        except OSError:
            return  # another sandbox still needs them
        files = []
        for path, text in guarded.items():
            with suppress(OSError):
                if not is_stub(os.lstat(path)) or os.path.realpath(path) != path:
                    continue
                if text is None:
                    os.rmdir(path)
                elif os.path.getsize(path) == len(text) and read_text(path) == text.decode():
                    files.append(path)
        # Git checks that a file exists and then opens it, and dies if it has gone in between.
        if files and not git_runs_in(self._workspace.folders):
            for path in files:
                with suppress(OSError):
                    os.unlink(path)
                    _exclude(self._workspace, path)


def _is_other(path: str, text: bytes) -> bool:
    """Whether something is at `path` that is not the stub with this text."""
    try:
        status, found = os.lstat(path), None
        if stat.S_ISREG(status.st_mode) and status.st_size == len(text):
            found = content.read(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True
    if found == content.MISSING:  # Its last sandbox has just removed it.
        return False
    return not (found and is_stub(status) and found.data == text)


def _exclude(workspace: Workspace, path: str) -> None:
    """Have git ignore a file in the working tree for as long as it is a stub."""
    name = path.removeprefix(workspace.root)
    if not workspace.git_common_dir or name == path or "/.git/" in name or "\n" in name:
        return
    pattern = re.sub(r"[][*?\\ ]", r"\\\g<0>", name)
    entry = os.fsencode(f"\n# A placeholder of execbroker's:\n{pattern}\n")
    with suppress(OSError):
        old = content.read(file := f"{workspace.git_common_dir}/info/exclude")
        wanted = os.path.lexists(path) and is_stub(os.lstat(path))
        if old.kind in (0, stat.S_IFREG) and wanted != (entry in old.data):
            text = old.data + entry if wanted else old.data.replace(entry, b"")
            content.write(file, content.Content(stat.S_IFREG, old.mode or 0o644, text))


def _lock_for(path: str) -> str:
    """What to lock for a stub. Submodules share one lock, or descriptors would run out."""
    for folder in reversed(list(ancestors(path))):
        if folder.endswith("/modules") and os.path.isfile(f"{os.path.dirname(folder)}/config"):
            return folder
    return path


def _create(path: str, text: bytes | None) -> bool:
    """Create a stub. Returns False if the sandbox could not create that path either."""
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


def _publish(path: str, text: bytes) -> None:
    """Create a file whole: git dies on a `commondir` that is still empty."""
    with atomic.draft_in(os.path.dirname(path)) as draft:
        with open(draft, "xb") as file:
            file.write(text)
        os.utime(draft, (_MARK, _MARK), follow_symlinks=False)
        try:
            os.link(draft, path)
        except PermissionError:  # a file system with no hard links
            os.rename(draft, path)


def _restore(path: str, target: str | None) -> None:
    """Make `path` a link to `target` again, or missing. What is there is kept under a new name."""
    if target is None and not os.path.lexists(path):
        return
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
