"""A stand-in for a folder of history, which holds only this project's part of it.

A subfolder that is all the project's is mounted. Other files are hard links, since thousands of
mounts would be slow, and so an append reaches the user's file at once. A new file is linked back.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ..base import atomic
from ..base.paths import open_folder, within_any
from .history_profile import Layout
from .project_folders import ProjectFolders

_START_BYTES = 8 << 10
_END_BYTES = 32 << 10
_LONG_ID = 32

_Stamp = tuple[int, int, int]


class HistoryFolder:
    """`own` is the stand-in, where the agent can turn any name into a link at any time."""

    def __init__(
        self,
        real: str,
        own: str,
        layout: Layout,
        project: ProjectFolders,
        closed: list[str],
    ) -> None:
        self.real, self.own, self.layout = real, own, layout
        self._project, self._is_closed = project, partial(within_any, folders=closed)
        self.mounted: list[str] = []
        """The subfolders that the agent gets as they are."""
        self.files: dict[str, _Stamp] = {}
        """The stand-in's files as they were when the user's were last the same."""
        self.foreign_ids: set[str] = set()
        """Those of other projects, which the agent could write into its own transcripts."""
        self.unplaced = 0
        """How many files do not say whose they are, such as compressed ones."""
        self.saved: set[str] = set()
        self._tops: set[str] = set()

    def fill(self, ids: set[str]) -> set[str]:
        """`ids` are those of the project's conversations so far. Returns those that it holds."""
        layout = self.layout
        for top in os.listdir(self.real):
            if self._is_closed(f"{self.real}/{top}"):
                continue
            if layout.dashes or layout.marker:
                self._add_subfolder(top)
            elif layout.cwd or is_named_by(top, ids):
                self._tops.add(top)
                for name in _files(self.real, top):
                    self._add_file(name)
        if not layout.ids:
            return set()
        found = layout.ids_in(os.fsencode("\n".join(self.files)))
        for top in self.mounted:
            for name in os.listdir(path := f"{self.real}/{top}"):
                found |= layout.ids_in(os.fsencode(name) + _part(f"{path}/{name}", -_END_BYTES))
        return found

    def _add_file(self, name: str) -> None:
        path = f"{self.real}/{name}"
        if not self.layout.cwd or self._project.holds(cwd := self._cwd(path)):
            self._give(name, link=True)
        elif not cwd and _part(path, 1):
            self.unplaced += 1

    def _add_subfolder(self, top: str) -> None:
        if os.path.islink(path := f"{self.real}/{top}") or not os.path.isdir(path):
            return
        if self._is_projects(self.real, top, new=False):
            os.mkdir(f"{self.own}/{top}", 0o700)
            self.mounted.append(top)
            return
        with suppress(OSError):
            for name in os.listdir(path) if self.layout.ids else ():
                self.foreign_ids |= self.layout.ids_in(os.fsencode(name))
        if self.layout.marker and os.path.isfile(f"{path}/{self.layout.marker}"):
            self._give(f"{top}/{self.layout.marker}", link=False)  # The name shows as taken.

    def _is_projects(self, folder: str, top: str, *, new: bool) -> bool:
        layout = self.layout
        if layout.marker:
            path = _part(f"{folder}/{top}/{layout.marker}", _START_BYTES).strip()
            return self._project.holds(os.fsdecode(path))
        return self._project.is_named(top, layout.dashes, layout.form, new=new)

    def _cwd(self, path: str) -> object:
        field = rb'"%s": ?("(?:[^"\\]|\\.)*")' % re.escape(self.layout.cwd.encode())
        with suppress(ValueError):
            return (found := re.search(field, _part(path, _START_BYTES))) and json.loads(found[1])
        return None

    def _give(self, name: str, *, link: bool) -> None:
        source, target = f"{self.real}/{name}", f"{self.own}/{name}"
        if not self._is_closed(source):
            os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                _duplicate(source, target, link=link)
                self.files[name] = _stamp(os.lstat(target))

    def save(self) -> list[str]:
        """Pass on the files that are new or have changed. Returns those that cannot be."""
        unsaved = []
        for above, _, names, fd in os.fwalk(self.own):
            start = f"{above}/"[len(self.own) + 1 :]
            for base in sorted(names, key=lambda base: base != self.layout.marker):
                try:
                    stamp = _stamp(os.lstat(base, dir_fd=fd))
                    if stamp != self.files.get(start + base):
                        self._save(start + base, f"/proc/self/fd/{fd}/{base}")
                        self.files[start + base] = stamp
                        self.saved.add(start + base)
                except OSError:
                    unsaved.append(start + base)
        return unsaved

    def _save(self, name: str, source: str) -> None:
        *folders, base = name.split("/")
        with suppress(FileNotFoundError):
            if os.path.samestat(os.lstat(source), os.lstat(f"{self.real}/{name}")):
                return
        with atomic.draft_in(os.path.dirname(self.own)) as held:  # No sandbox can swap this one.
            _duplicate(source, held, link=base != self.layout.marker)
            if not stat.S_ISREG(os.lstat(held).st_mode) or not self._accepts(name, held):
                raise PermissionError
            fd = open_folder(self.real, folders, create=True)
            try:
                with atomic.draft_in(there := f"/proc/self/fd/{fd}") as draft:
                    _duplicate(held, draft, link=True)
                    os.rename(draft, f"{there}/{base}")
            finally:
                os.close(fd)
        self._tops.add(name.partition("/")[0])

    def _accepts(self, name: str, held: str) -> bool:
        """Whether it is the project's, and takes the place of nothing that is another's."""
        layout, (top, _, rest) = self.layout, name.partition("/")
        if self._is_closed(f"{self.real}/{name}"):
            return False
        if layout.cwd:
            is_free = name in self.files or not os.path.lexists(f"{self.real}/{name}")
            return is_free and self._project.holds(self._cwd(held))
        is_free = top in self._tops or not os.path.lexists(f"{self.real}/{top}")
        if not (layout.marker or layout.dashes):
            return is_free
        if layout.marker and rest == layout.marker:
            if not self._project.holds(os.fsdecode(_part(held, _START_BYTES).strip())):
                return False
            if is_free:
                return True
        return bool(rest) and self._is_projects(self.real, top, new=is_free)

    def remove_deleted(self) -> None:
        """Remove the user's file where the agent has removed its link to it."""
        for name, (inode, size, time) in self.files.items():
            if not os.path.lexists(f"{self.own}/{name}") and name.split("/")[0] in self._tops:
                with suppress(OSError):
                    now = _stamp(os.lstat(f"{self.real}/{name}"))
                    if now[0] == inode or now[1:] == (size, time):
                        os.unlink(f"{self.real}/{name}")


def is_named_by(name: str, ids: set[str]) -> bool:
    """The agent chooses its ids, so a short one must not stand for all names that begin with it."""
    stem = name.partition(".")[0]
    return stem in ids or any(
        x == "-" and stem[:at] in ids for at, x in enumerate(stem) if at >= _LONG_ID
    )


def _stamp(status: os.stat_result) -> _Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _files(folder: str, top: str) -> Iterator[str]:
    if os.path.islink(path := f"{folder}/{top}") or not os.path.isdir(path):
        yield top
        return
    for above, _, names in os.walk(path):
        yield from (f"{above}/{name}"[len(folder) + 1 :] for name in names)


def _open(path: str) -> int:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise PermissionError(0, "it is not a regular file", path)
    return fd


def _part(path: str, size: int) -> bytes:
    """The start of a regular file, or its end if `size` is negative. Anything else is empty."""
    with suppress(OSError), open(_open(path), "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size + size) if size < 0 else 0)
        return file.read(abs(size))
    return b""


def _duplicate(source: str, target: str, *, link: bool) -> None:
    """Make a hard link, or else a copy, as across file systems. No link is followed."""
    if link:
        with suppress(OSError):
            return os.link(source, target, follow_symlinks=False)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(_open(source), "rb") as old, open(os.open(target, flags, 0o600), "wb") as new:
        status = os.fstat(old.fileno())
        shutil.copyfileobj(old, new)
        new.flush()
        os.utime(new.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
