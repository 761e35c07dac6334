"""Giving a writable folder its own copy of a file that has a hard link outside it.

uv, pnpm and conda link a project's files to their caches, so a change in place would reach the
cache and every other project. The keeper holds each such call. If some of the file's names are not
in the folder, those that are get one new copy between them, and the call goes on with that.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ..base import atomic
from ..base.content import parent_of
from ..base.paths import within, within_any
from ..base.text import printable, quote
from ..base.threads import off_loop
from ..keeper.held import HeldCall
from ..sandbox.table import Access, PathTable

_TICK = 20_000_000  # nanoseconds by which a file's times may lag behind the clock
_MOST_LINKED = 200_000  # names that are remembered; any others must be searched for


class HardLinks:
    """One for each session. Nothing is searched until a file with several names is to change."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._names: dict[tuple[int, int], set[str]] = {}
        """Where each inode with several names has been seen. A name may have gone since."""
        self._searched: dict[tuple[str, ...], int] = {}
        self._linked: list[str] = []
        """The names in the links that commands have made, until they are looked at."""

    def take(self, table: PathTable, notify: Callable[[str], None], call: HeldCall) -> None:
        """Deal with a LINKS frame."""
        if not call.replied:
            call.defer(partial(self._answer, table, notify, call), otherwise=errno.EIO)
        elif len(self._linked) < _MOST_LINKED:
            self._linked += call.strings

    async def _answer(
        self, table: PathTable, notify: Callable[[str], None], call: HeldCall
    ) -> None:
        path = call.strings[0]
        try:
            call.reply(0, await off_loop(self._separate, table, path))
        except FileNotFoundError:
            call.reply()
        except OSError as error:
            notify(
                f"{quote(path)} was not changed: it has a hard link elsewhere, and it cannot be"
                f" copied first ({printable(str(error.strerror))})"
            )
            call.reply(error.errno or errno.EIO)

    def _separate(self, table: PathTable, path: str) -> bool:
        """Returns whether there is a copy now."""
        if not (folders := _folders_around(table, path)):
            return False
        with self._lock, parent_of(path) as (folder, name):
            status = os.lstat(name, dir_fd=folder)
            may_change = status.st_uid == os.geteuid() or os.access(name, os.W_OK, dir_fd=folder)
            if not stat.S_ISREG(status.st_mode) or not may_change:
                return False
            inside = self._inside(table, folders, path, status)
            if len(inside) >= status.st_nlink:
                return False
            _replace(path, inside - {path}, status)
            return True

    def _inside(
        self, table: PathTable, folders: tuple[str, ...], path: str, status: os.stat_result
    ) -> set[str]:
        """The file's names in `folders` that the sandbox can write."""
        count = len(self._linked)
        self._note(self._linked[:count])
        del self._linked[:count]
        known = self._names.setdefault((status.st_dev, status.st_ino), set())
        known.add(path)
        has_moved = _keep_true(known, status)
        # A file that gains a name gets a new change time. One whose folder is renamed does not.
        is_stale = has_moved or status.st_ctime_ns >= self._searched.get(folders, 0)
        if is_stale and len(known) < status.st_nlink:
            self._searched[folders] = time.time_ns() - _TICK
            self._note(_files_in(folders))
            _keep_true(known, status)
        return {each for each in known if within_any(each, folders) and _is_own(table, each)}

    def _note(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(OSError):
                if (status := os.lstat(path)).st_nlink > 1:
                    self._names.setdefault((status.st_dev, status.st_ino), set()).add(path)


def _is_own(table: PathTable, path: str) -> bool:
    """An overlay makes its own copy, and nothing outside links into the sandbox's /tmp."""
    status = table.lookup(path)
    return status.access is Access.WRITE and not status.source


def _folders_around(table: PathTable, path: str) -> tuple[str, ...]:
    """The folders in which the names of the file at `path` stay together."""
    if not _is_own(table, path) or path in table.writable:  # A grant can name a single file.
        return ()
    if within_any(path, workspace := table.names.workspace.folders):
        return tuple(workspace)
    return tuple(sorted(folder for folder in table.writable if within(path, folder))[:1])


def _files_in(folders: Iterable[str]) -> Iterator[str]:
    pending = list(folders)
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    yield entry.path


def _keep_true(names: set[str], status: os.stat_result) -> bool:
    """Drop the names that are not the file's, or that lead through a link. Returns if any were."""
    count = len(names)
    for path in list(names):
        with suppress(OSError), parent_of(path) as (folder, name):
            if os.path.samestat(os.lstat(name, dir_fd=folder), status):
                continue
        names.remove(path)
    return len(names) < count


@contextmanager
def _replacing(path: str) -> Iterator[tuple[int, str, str]]:
    """The folder, the name, and an unused name whose file takes its place afterwards."""
    with parent_of(path) as (folder, name):
        own, before = f"/proc/self/fd/{folder}", os.fstat(folder)
        if is_closed := not os.access(own, os.W_OK):
            os.chmod(own, before.st_mode | stat.S_IWUSR)
        try:
            with atomic.draft_in("", folder) as draft:
                yield folder, name, draft
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            if is_closed:
                os.chmod(own, before.st_mode)
            with suppress(OSError):  # A change in place leaves the folder's times alone.
                os.utime(own, ns=(before.st_atime_ns, before.st_mtime_ns))


def _replace(path: str, others: Iterable[str], status: os.stat_result) -> None:
    copy = -1
    try:
        with _replacing(path) as (folder, name, draft):
            copy = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(name, flags, dir_fd=folder), "rb") as original:
                if not os.path.samestat(os.fstat(original.fileno()), status):
                    raise OSError(errno.ESTALE, "something else has replaced it meanwhile")
                with open(copy, "wb", closefd=False) as file:
                    shutil.copyfileobj(original, file)
                _copy_attributes(original.fileno(), copy, status)
        for other in others:
            with _replacing(other) as (folder, _, draft):
                os.link(f"/proc/self/fd/{copy}", draft, dst_dir_fd=folder)
    finally:
        if copy >= 0:
            os.close(copy)


def _copy_attributes(original: int, copy: int, status: os.stat_result) -> None:
    for owners in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(copy, *owners)
    with suppress(OSError):
        for name in os.listxattr(original):
            with suppress(OSError):
                os.setxattr(copy, name, os.getxattr(original, name))
    is_same_owner = os.fstat(copy).st_uid == status.st_uid
    os.chmod(copy, status.st_mode & (0o7777 if is_same_owner else 0o777))
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
