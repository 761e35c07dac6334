"""What a bubblewrap sandbox has in place of the closed folders that lead to open paths.

Such a *passage*, as the home folder is, lies in a read-only tmpfs and cannot be listed. Each name
that the machine has in it gets a stub that nobody may open, so that a closed path gives "Permission
denied" and does not seem to be missing. Links appear as they are, and settings files as copies.

bubblewrap makes the passages and the first copies. The broker does the rest through a writable view
of the tmpfs, and follows what changes on the machine.
"""

from __future__ import annotations

import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import NamedTuple

from ...base.paths import ancestors, homes, within
from ..entries import Effect, Entry
from ..home.credentials import cleaned
from ..home.placeholders import WithPlaceholders
from ..profile import Profile
from ..table import Access, PathTable
from .layout import Layout

PASSAGE_MODE = 0o311
FILE_STUB_MODE = 0o200  # A write is then refused by the mount, which the keeper can foresee.
FILE_STUB_SIZE = 1  # Some archivers, such as npm's, take an empty file without opening it.
SPARES = "/run/.execbroker"  # execbroker-reprotect takes from here what covers a hidden file.
_MOST_STUBS = 2000  # in one folder; any further name seems to be missing


class _Kind(Enum):
    FOLDER = auto()
    FILE = auto()
    LINK = auto()
    COPY = auto()
    SHOWN = auto()
    SHARED = auto()


class _Part(NamedTuple):
    kind: _Kind
    text: str | bytes = ""
    """That of a link or a copy, or the source of a mount."""
    inode: int = 0
    is_folder: bool = False


_FOLDER, _FILE = _Part(_Kind.FOLDER, is_folder=True), _Part(_Kind.FILE)
_MOUNTS = {_Kind.SHOWN: "show", _Kind.SHARED: "share"}


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


class Scaffold:
    def __init__(self, profile: Profile, layout: Layout, placed: Iterable[str]) -> None:
        """`placed` has the paths that bubblewrap makes besides the layout's and the copies."""
        self._table = table = profile.paths
        self._dots = profile.dot_folders
        self._views: dict[str, int] = {}
        self._mount_of: dict[str, str] = {}
        self._texts: dict[str, tuple[object, bytes | None]] = {}
        self._stamps: dict[str, object] = {}
        self._made = self._openings(table, layout)
        self._fixed = {*layout, *placed}.difference(self._made)
        # Programs expect these to exist.
        self._empty = (*homes(), *(self._dots.parents if self._dots else ()))
        self.passages = self._passages(self._made)

    @property
    def copies(self) -> dict[str, bytes]:
        return {
            path: part.text for path, part in self._made.items() if isinstance(part.text, bytes)
        }

    @property
    def mounts(self) -> list[str]:
        """The tmpfs mounts that hold the passages. An isolated sandbox learns no name at all."""
        points = (self._table.lookup(path).mount for path in self.passages)
        return [] if self._table.isolated else sorted(set(points))

    def attach(self, views: Mapping[str, int]) -> None:
        """`views` has a writable descriptor for each of `mounts`."""
        self._views = dict(views)
        self._stamps = {"": True}

    def is_due(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def renew(self, table: PathTable) -> list[str]:
        """Follow the machine. Returns what execbroker-reprotect must mount, as its arguments."""
        if not self._views or (table is self._table and not self.is_due()):
            return []
        self._table, self._stamps, self._mount_of = table, {}, {}
        wanted = self._openings(table, table.layout)
        wanted = {path: part for path, part in wanted.items() if self._is_new_or_own(path)}
        added = self._passages(wanted) - self.passages
        self.passages |= added
        stubs: dict[str, _Part] = {}
        for folder in self.passages:
            self._stamps[folder] = _stamp(folder)
            stubs.update(_stubs(folder))
        wanted = stubs | wanted | self._dot_folders()
        wanted = {p: part for p, part in wanted.items() if p not in self._fixed}
        wanted |= dict.fromkeys(self.passages, _FOLDER)
        words = []
        for path in self._made.keys() - wanted.keys():
            self._put(path, None)
        for path, part in sorted(wanted.items()):
            if path in added:
                self._put(path, part, PASSAGE_MODE)
            elif path not in self.passages and part != self._made.get(path):
                is_made = self._put(path, part)
                if is_made and part.kind in _MOUNTS:
                    words += [_MOUNTS[part.kind], str(part.text), path]
        return words

    def has_view(self, mount: str) -> bool:
        return mount in self._views

    def add_view(self, mount: str, view: int, table: PathTable) -> None:
        """`view` is for a closed folder that is to lead somewhere. `table` has it as a mount."""
        self._views[mount], self._table, self._mount_of = view, table, {}

    def make_way(self, path: str, undo: ExitStack, content: str | bytes | None = None) -> None:
        """Make passages to a mount point, or to a link or file with this `content`.

        `undo` closes them again. They get their stubs only after `follow`.
        """
        mount = self._table.lookup(os.path.dirname(path)).mount
        view = f"/proc/self/fd/{self._views[mount]}"
        for folder in reversed([up for up in ancestors(path) if within(up, mount)]):
            if folder not in self.passages:
                if folder != mount and self._made.get(folder) != _FOLDER:
                    self._put(folder, _FOLDER)
                os.chmod(inside := f"{view}/{folder.removeprefix(mount)}", PASSAGE_MODE)
                undo.callback(os.chmod, inside, 0)
        if content is not None:
            self._put(path, _Part(_Kind.LINK if isinstance(content, str) else _Kind.COPY, content))
        elif path not in self.passages and path not in self._fixed:
            stub, old = _FOLDER if os.path.isdir(path) else _FILE, self._made.get(path)
            if not old or old.is_folder != stub.is_folder or old.kind is _Kind.LINK:
                self._put(path, stub)

    def follow(self, profile: Profile, table: PathTable, placed: Iterable[str]) -> None:
        """A folder has been opened. `placed` has the new mounts, and what `make_way` led to."""
        self._table, self._dots = table, profile.dot_folders
        self._stamps, self._mount_of = {"": True}, {}

        def is_closed(path: str) -> bool:
            return table.lookup(path).access is Access.HIDDEN

        self._fixed.update(placed := set(placed))
        ways = {up for path in placed for up in ancestors(path)}
        self.passages = set(filter(is_closed, self.passages | ways))
        self._views = {mount: view for mount, view in self._views.items() if is_closed(mount)}
        # A mount that has gained another inside it can no longer be made anew.
        self._fixed.update(ways.intersection(self._made) - self.passages)
        kept = self._made.keys() - self.passages - self._fixed
        self._made = {p: self._made[p] for p in kept if _is_in_passage(table, p)}
        # As at the start, one with no mount in it is made anew when the machine's is replaced.
        for path, part in self._openings(table, table.layout).items():
            if path in placed and part.kind is _Kind.SHOWN:
                self._made[path] = part
                self._fixed.remove(path)

    def forget(self, table: PathTable, folder: str) -> None:
        """The machine no longer has this folder, which is mounted."""
        self._table, self._stamps = table, {"": True}
        self._fixed = {path for path in self._fixed if not within(path, folder)}
        self._made[folder] = _FOLDER
        self._put(folder, None)

    def dot_folder_for(self, path: str) -> str | None:
        """The closed name in a passage that leads to `path`, if it can be a tool's own folder."""
        top = next((p for p in (path, *ancestors(path)) if os.path.dirname(p) in self.passages), "")
        return top if self._views and self._may_be_dot_folder(top) else None

    def _may_be_dot_folder(self, path: str) -> bool:
        is_taken = path in self._fixed or path in self.passages
        if is_taken or not (self._dots and self._dots.covers(path)):
            return False
        status, is_barred = self._table.lookup(path), any(p.covers(path) for p in self._table.hide)
        return status.is_unopened and not (status.closed_by or is_barred)

    def _dot_folders(self) -> dict[str, _Part]:
        if self._dots is None:
            return {}
        self._stamps[self._dots.store] = _stamp(self._dots.store)
        found = {}
        for path in self._dots.in_force():
            stamp = _stamp(source := self._dots.source(path))
            if stamp and os.path.dirname(path) in self.passages and self._may_be_dot_folder(path):
                found[path] = _Part(_Kind.SHARED, source, stamp[0], is_folder=True)
        return found

    def _is_new_or_own(self, path: str) -> bool:
        """What bubblewrap has mounted for good stays as it is."""
        return (
            path not in self._fixed
            and self._table.lookup(os.path.dirname(path)).mount in self._views
        )

    def _openings(self, table: PathTable, layout: Mapping[str, Access]) -> dict[str, _Part]:
        """The copies, and the read-only mounts that can be made anew when their file is replaced.

        A folder with mounts in it cannot, as what those hide would be open for a moment.
        """
        parts = {}
        holders = {folder for path in table.layout for folder in ancestors(path)}
        for path, access in layout.items():
            is_shown = access is Access.READ and not table.lookup(path).source
            if is_shown and path not in holders and _is_in_passage(table, path):
                with suppress(OSError):
                    if not stat.S_ISLNK((status := os.lstat(path)).st_mode):
                        is_folder = stat.S_ISDIR(status.st_mode)
                        parts[path] = _Part(_Kind.SHOWN, path, status.st_ino, is_folder)
        for entry in table.select(Effect.HIDE):
            is_own = table.lookup(entry.path).hidden_by is entry  # Nothing firmer hides it.
            is_own |= isinstance(entry.clean, WithPlaceholders)  # Its folder may be hidden too.
            if is_own and _is_in_passage(table, entry.path) and entry.path not in table.layout:
                text = self._text(entry) if entry.clean else entry.text
                parts |= {} if text is None else {entry.path: _Part(_Kind.COPY, text)}
        return parts

    def _text(self, entry: Entry) -> bytes | None:
        """What a settings file holds by now, less its secrets."""
        assert entry.clean is not None
        self._stamps[entry.path] = stamp = _stamp(path := entry.path)
        if path not in self._texts or self._texts[path][0] != stamp:
            is_plain = os.path.isfile(path) and not os.path.islink(path)
            blank = entry.text if entry.masked and stamp is None else None
            self._texts[path] = stamp, cleaned(path, entry.clean, "").text if is_plain else blank
        return self._texts[path][1]

    def _passages(self, openings: Iterable[str]) -> set[str]:
        lookup = self._table.lookup
        folders = {each for path in (*self._fixed, *openings) for each in ancestors(path)}
        # A settings file that is missing must not seem to be denied, or its tool may give up.
        awaited = (each.path for each in self._table.select(Effect.HIDE) if each.clean)
        folders.update(filter(os.path.isdir, {up for path in awaited for up in ancestors(path)}))
        folders.update(each for path in self._empty for each in (path, *ancestors(path)))
        return {path for path in folders if lookup(path).access is Access.HIDDEN}

    def _put(self, path: str, part: _Part | None, mode: int = 0) -> bool:
        """Replace what is at `path`. Removing a mount point from outside ends its mount."""
        if (folder := path.rpartition("/")[0]) not in self._mount_of:
            self._mount_of[folder] = self._table.lookup(folder or "/").mount
        if (view := self._views.get(mount := self._mount_of[folder])) is None:
            return False
        name, old = path.removeprefix(mount).lstrip("/"), self._made.pop(path, None)
        try:
            if old and not (part and old.kind is part.kind is _Kind.COPY):
                (os.rmdir if old.is_folder else os.unlink)(name, dir_fd=view)
            if part is None:
                return True
            if part.is_folder:
                os.mkdir(name, 0, dir_fd=view)
                if mode:
                    os.chmod(name, mode, dir_fd=view)
            elif part.kind is _Kind.LINK:
                os.symlink(part.text, name, dir_fd=view)
            elif isinstance(part.text, bytes):
                draft = os.open(".draft", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=view)
                with open(draft, "wb") as file:
                    file.write(part.text)
                os.rename(".draft", name, src_dir_fd=view, dst_dir_fd=view)
            else:
                _make_file_stub(name, view)
        except OSError:  # Whatever is or is not there, the path stays closed.
            return False
        if not mode:
            self._made[path] = part
        return True


def _make_file_stub(name: str, view: int) -> None:
    stub = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, FILE_STUB_MODE, dir_fd=view)
    try:
        os.ftruncate(stub, FILE_STUB_SIZE)
    finally:
        os.close(stub)


def _is_in_passage(table: PathTable, path: str) -> bool:
    return path != "/" and table.lookup(os.path.dirname(path)).access is Access.HIDDEN


def _stubs(folder: str) -> Iterator[tuple[str, _Part]]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _MOST_STUBS):
            with suppress(OSError):
                if entry.is_symlink():
                    yield entry.path, _Part(_Kind.LINK, os.readlink(entry.path))
                else:
                    yield entry.path, _FOLDER if entry.is_dir() else _FILE
