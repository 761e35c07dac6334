"""Finding and reading rules files, and telling when they have changed."""

from __future__ import annotations

import hashlib
import os
import stat
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ... import starter
from ...base import textfile
from ...errors import RulesError

MAX_BYTES = 1 << 20

Stamp = tuple[object, ...]
"""It differs after any change to the files that it was taken of."""


class RulesFile(Struct, frozen=True):
    path: str
    """It is absolute, and its links are not resolved."""
    name: str
    """How errors cite the file."""
    label: str
    """How verdicts cite it."""
    text: str
    is_regular: bool
    """A pipe cannot be read a second time."""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


class Origin(Struct, frozen=True):
    """The files that some rules came from, as they were when they were read."""

    files: tuple[RulesFile, ...] = ()
    folder: str | None = None
    """If the files are those of a folder, then a reload lists it again."""
    stamp: Stamp = ()
    """What `stamp_now` gave just before the files were read."""

    def stamp_now(self) -> Stamp:
        if self.folder is None:
            return stamp_of(file.path for file in self.files if file.is_regular)
        try:
            return stamp_of(listed(self.folder))
        except RulesError as error:
            return (str(error),)

    def again(self) -> Origin:
        """Read the files as they are now. Raises `RulesError` if one is bad or missing."""
        if self.folder is None:
            stamp = self.stamp_now()
            return Origin(tuple(map(_again, self.files)), None, stamp)
        if self.files and not os.path.isdir(self.folder):
            raise RulesError(textfile.cite(self.folder, "the rules folder is missing"))
        for path in listed(self.folder):
            require_regular(path)
        return read_folder(self.folder)


def read_named(paths: Sequence[str]) -> Origin:
    given = {absolute(path): path for path in paths}
    uses = Counter(map(os.path.basename, given))
    regular = [path for path in given if os.path.isfile(path) and not _is_descriptor(path)]
    stamp = stamp_of(regular)
    files = []
    for path, name in given.items():
        label = base if uses[base := os.path.basename(path)] == 1 else name
        files.append(RulesFile(path, name, label, read(name), path in regular))
    return Origin(tuple(files), None, stamp)


def read_folder(folder: str) -> Origin:
    paths = listed(folder)
    stamp = stamp_of(paths)
    return Origin(read_named(paths).files, folder, stamp)


def needs_migration(file: RulesFile) -> bool:
    """Whether a file of the config folder looks like one that an earlier `init` wrote.

    Every start asks this. It is false for a file that the user could not replace, or does not own.
    """
    looks_old = {
        starter.RULES: starter.looks_copied,
        starter.REGISTRIES: starter.has_old_registries,
    }
    if file.label not in looks_old or not looks_old[file.label](file.text):
        return False
    real = os.path.realpath(file.path)
    writable = all(os.access(os.path.dirname(path), os.W_OK) for path in (file.path, real))
    return writable and os.path.isfile(real) and os.stat(real).st_uid == os.geteuid()


def read(path: str) -> str:
    return textfile.read(path, kind="rules", limit=MAX_BYTES, error=RulesError)


def _again(file: RulesFile) -> RulesFile:
    if not file.is_regular:
        return file
    require_regular(file.path)
    return replace(file, text=read(file.path))


def _is_descriptor(path: str) -> bool:
    """Such a name, as in `--rules /dev/stdin`, may mean another file later."""
    return path.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/"))


def require_regular(path: str) -> None:
    """Reading a FIFO could wait for ever. A link to /dev/null is a file that is switched off."""
    if os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode):
        raise RulesError(textfile.cite(path, "this is a FIFO, and not a rules file"))


def stamp_of(paths: Iterable[str]) -> Stamp:
    stamps: list[object] = []
    for path in paths:
        try:
            found = os.stat(path)
        except OSError as error:
            stamps.append((path, error.errno))
        else:
            stamps.append((path, found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns))
    return tuple(stamps)


def listed(folder: str) -> list[str]:
    """The rules files of a folder, in the order of loading."""
    # glob would take an unreadable folder for an empty one, and every deny rule would be lost.
    try:
        names = os.listdir(folder)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.path.islink(folder):
            return []
        problem = f"cannot list the rules folder: {error.strerror}"
        raise RulesError(textfile.cite(folder, problem)) from None
    # Editors keep locks and drafts under names such as ".#agent.rules".
    return [f"{folder}/{n}" for n in sorted(names) if n.endswith(".rules") and n[0] != "."]


def absolute(path: str) -> str:
    # os.path.abspath would drop "link/..", and so could name another file than the one read.
    try:
        return str(Path(path).absolute())
    except OSError as error:
        problem = f"cannot find the current folder: {error.strerror}"
        raise RulesError(textfile.cite(path, problem)) from None
