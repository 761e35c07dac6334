"""The secret values in a workspace's `.env` files.

A sandbox can write these files. So the search is bounded and follows no link, and a value counts
only if it reads as a password. Otherwise a planted file could make the log mask `push`, a path or
a host.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from weakref import WeakSet

from ..base.paths import open_folder
from .files import entries, is_doubtful, is_env_file
from .known import parts_of
from .search import ENDS_WORD
from .shapes import is_like_a_password

_DEPTH = 3
_MOST_FOLDERS = 100
_MOST_NAMES = 1000  # in one folder
_MOST_FILES = 32
_MOST_BYTES = 64 << 10
_MOST_ENTRIES = 500  # in one file
_MOST_VALUES = 512
_PAUSE = 1.0  # seconds
_SKIPPED = ("node_modules", "__pycache__", "venv", "vendor", "target", "build", "dist")
_LIVE: WeakSet[EnvFiles] = WeakSet()


class EnvFiles:
    """A source for `known.in_session`. It reads nothing until there is text to mask."""

    def __init__(self, workspace: str) -> None:
        self._root = workspace
        self._values: tuple[str, ...] = ()
        self._read: dict[tuple[str, ...], tuple[int, int]] = {}
        self._due = 0.0
        _LIVE.add(self)

    def __call__(self) -> tuple[str, ...]:
        """All the values seen so far. The user may add a key at any time, so it looks again."""
        if (began := time.monotonic()) >= self._due:
            found = list(self._values)
            for path in islice(self._files(), _MOST_FILES):
                if len(found) < _MOST_VALUES:
                    with suppress(OSError):
                        found += self._values_in(path)
            self._values = tuple(dict.fromkeys(found))[:_MOST_VALUES]
            # All the sessions together spend at most a hundredth of their time here.
            self._due = began + max(_PAUSE, 100 * len(_LIVE) * (time.monotonic() - began))
        return self._values

    def _files(self) -> Iterator[tuple[str, ...]]:
        """The nearest come first. The one at the top does not depend on a listing."""
        yield (".env",)
        folders: deque[tuple[str, ...]] = deque([()])
        for _ in range(_MOST_FOLDERS):
            if not folders:
                return
            folder, names = folders.popleft(), []
            with suppress(OSError):
                names = self._listed(folder)
            for name, is_folder in names:
                if not is_folder and (is_env_file(name) or name == ".envrc"):
                    yield (*folder, name)
                elif is_folder and len(folder) < _DEPTH and name[0] != "." and name not in _SKIPPED:
                    folders.append((*folder, name))

    def _listed(self, folder: tuple[str, ...]) -> list[tuple[str, bool]]:
        place = open_folder(self._root, folder)
        try:
            fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=place)
        finally:
            os.close(place)
        try:
            with os.scandir(fd) as listing:
                some = islice(listing, _MOST_NAMES)
                return [(each.name, each.is_dir(follow_symlinks=False)) for each in some]
        finally:
            os.close(fd)

    def _values_in(self, path: tuple[str, ...]) -> list[str]:
        """Nothing is returned for a file that has not changed."""
        folder = open_folder(self._root, path[:-1])
        try:
            status = os.lstat(path[-1], dir_fd=folder)
            stamp = status.st_ctime_ns, status.st_size
            if not stat.S_ISREG(status.st_mode) or self._read.get(path) == stamp:
                return []
            fd = os.open(path[-1], os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            with open(fd, "rb") as file:
                text = (file.read(_MOST_BYTES) or b"").decode("utf-8-sig", "surrogateescape")
            if len(self._read) > 8 * _MOST_FILES:
                self._read.clear()
            self._read[path] = stamp
            return [word for word in _secret_words(text) if not _names_a_file(word, folder)]
        finally:
            os.close(folder)


def _secret_words(text: str) -> Iterator[str]:
    for name, value, _ in islice(entries(text), _MOST_ENTRIES):
        for part in parts_of(value) if is_doubtful(name, value) else ():
            pieces = re.split(f"[{ENDS_WORD}${{}}]+", part)
            # A password may hold operators, but then no piece of it may read as a command.
            code = len(pieces) > 1 and any(re.fullmatch(r"[a-z]{2,}|.*/.*", p) for p in pieces)
            whole = is_like_a_password(part) and not code
            yield from [part] if whole else filter(is_like_a_password, pieces)


def _names_a_file(word: str, folder: int) -> bool:
    if "/" in word or "\0" in word:
        return False
    return os.access(word, os.F_OK, dir_fd=folder, follow_symlinks=False) or bool(
        shutil.which(word)
    )
