"""Putting back what a program changed before one of its changes was refused.

The old contents come from the undo store. Nothing is put back that would need a question.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Container, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..base import atomic, content
from ..base.content import MISSING, Content
from ..base.text import quote
from ..model import ExecRequest
from ..sandbox.gitindex import LARGEST_INDEX
from .change import Action, FileChange, Tell
from .edits import Edit

if TYPE_CHECKING:
    from .gitjudge import GitJudge
    from .scope import Scope


class Former(NamedTuple):
    """What was at a path."""

    mode: int
    mtime: int = 0
    read: Callable[[], Iterable[bytes]] = list
    until: int | None = None
    """The time of day by which its writer had gone on to another file."""

    @property
    def is_unknown(self) -> bool:
        return self.mode < 0


NOTHING, UNKNOWN = Former(0), Former(-1)

Steps = Generator[None, None, str | None]
"""Work that pauses after each file, so that the event loop can run. It returns a message."""


class Past(Protocol):
    """What the session has saved for undo."""

    def gits_of(self, request: ExecRequest) -> Container[int]:
        """The execs of this git and of the gits below it, as far as they have changed files."""

    def former(self, execs: Container[int], since: int) -> dict[str, Former] | None:
        """What the paths held before these execs changed them, or None if that is not recorded.

        Only changes after `since`, in nanoseconds of `CLOCK_BOOTTIME`, count.
        """


class PutBack:
    def __init__(self, scope: Scope, judge: GitJudge, tell: Tell) -> None:
        self._scope, self._judge, self._tell = scope, judge, tell

    def run(self, states: Mapping[str, Former], by: FileChange) -> Steps:
        """Returns words for the paths that stay as they are, if there are any."""
        going = sorted((path for path in states if not states[path].mode), reverse=True)
        # Git knows its folder by HEAD, so that is whole again before HEAD's neighbours are judged.
        coming = sorted(path for path in states if states[path].mode)
        left = []
        for path in (*going, *coming):
            try:
                if not self._put(path, states[path], by):
                    left.append(path)
            except OSError:
                left.append(path)
            yield
        if not left:
            return None
        first = quote(left[0].removeprefix(f"{self._scope.root}/"))
        return f"{first} and {len(left) - 1} more" if left[1:] else first

    def _put(self, path: str, former: Former, by: FileChange) -> bool:
        if former.is_unknown or self._scope.is_fixed(path):
            return False
        was, kind = _mode(path), stat.S_IFMT(former.mode)
        if stat.S_IFMT(was) == kind and kind in (0, stat.S_IFDIR):
            return True
        if not self._needs_no_question(path, former):
            return False

        def tell(action: Action, before: int, other: str = "", flags: int = 0) -> None:
            self._tell(
                FileChange(action, path, other, flags, before=before, pid=by.pid, ruling=by.ruling)
            )

        if was and not stat.S_IFMT(was) == kind == stat.S_IFREG:
            tell(Action.RMDIR if stat.S_ISDIR(was) else Action.UNLINK, was)
            content.write(path, MISSING)
            was = 0
        if kind == stat.S_IFDIR:
            tell(Action.MKDIR, 0)
            with content.parent_of(path) as (folder, name):
                os.mkdir(name, former.mode & 0o777, dir_fd=folder)
        elif kind == stat.S_IFLNK:
            link = _whole(former)
            tell(Action.SYMLINK, 0, os.fsdecode(link.data))
            content.write(path, link)
        elif kind:
            tell(Action.WRITE, was, flags=os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            _write(path, former, keeps_time=not was)
        return True

    def _needs_no_question(self, path: str, former: Former) -> bool:
        """The path may have become protected since its content was saved."""
        scope, is_link = self._scope, former.mode and stat.S_ISLNK(former.mode)
        if is_link and (scope.git_folder_of(path) or scope.is_way(path)):
            return False
        if is_link and scope.is_unguarded(real := _target(path, former)):
            return not (scope.is_protected(path) or self._judge.is_unreviewed(real))
        if not scope.is_protected(path):
            return True
        if stat.S_ISDIR(former.mode):
            return not scope.completes_git_folder(path)
        edit = Edit(path, content.read(path, LARGEST_INDEX), _whole(former))
        is_same = edit.before == edit.after
        return not (is_same and scope.is_mounted(path)) and self._judge.is_harmless(edit)


def _mode(path: str) -> int:
    try:
        with content.parent_of(path) as (folder, name):
            return os.lstat(name, dir_fd=folder).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _whole(former: Former) -> Content:
    kind = stat.S_IFMT(former.mode)
    mode = former.mode & 0o777 if kind == stat.S_IFREG else 0
    return Content(kind, mode, b"".join(former.read()))


def _target(path: str, link: Former) -> str:
    return os.path.realpath(os.path.join(os.path.dirname(path), os.fsdecode(_whole(link).data)))


def _write(path: str, former: Former, keeps_time: bool) -> None:
    """A file that was replaced gets a new time, since a build may have seen the other content."""
    with content.parent_of(path) as (folder, name), atomic.draft_in("", folder) as draft:
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        with open(fd, "wb") as file:
            file.writelines(former.read())
            file.flush()
            os.fchmod(fd, former.mode & 0o777)
            if keeps_time:
                os.utime(fd, ns=(former.mtime, former.mtime))
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
