"""Absolute, normalised paths: comparing them, and following them one name at a time."""

from __future__ import annotations

import errno
import os
import pwd
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

_MAX_LINKS = 40  # the kernel's limit for one lookup
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it. An empty `folder` holds nothing."""
    return bool(folder) and f"{path}/".startswith(folder.rstrip("/") + "/")


def within_any(path: str, folders: Iterable[str]) -> bool:
    for folder in folders:  # noqa: SIM110 - each escalation comes here often, and any() is slower
        if path.startswith(folder) and within(path, folder):
            return True
    return False


def ancestors(path: str) -> Iterator[str]:
    """The folders above `path`, nearest first."""
    while path != "/":
        path = path.rpartition("/")[0] or "/"
        yield path


def homes() -> list[str]:
    """`$HOME` and the home folder in the user database, which programs such as ssh use instead."""
    found = [os.environ.get("HOME", "")]
    with suppress(KeyError):
        found.append(pwd.getpwuid(os.getuid()).pw_dir)
    return list(dict.fromkeys(os.path.realpath(home) for home in found if os.path.isabs(home)))


def short(path: str) -> str:
    """`path` as a person would type it, from `~` if it lies in the home folder."""
    home = os.path.realpath(os.path.expanduser("~"))
    return f"~{path.removeprefix(home)}" if home != "/" and within(path, home) else path


def open_folder(start: str, names: Iterable[str], *, create: bool = False) -> int:
    """A descriptor of the folder that `names` lead to from `start`. None of them may be a link.

    Each is opened from the one before, so a link that appears meanwhile is not followed either.
    """
    fd = os.open(start, _FOLDER)
    for name in names:
        try:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
            inner = os.open(name, _FOLDER, dir_fd=fd)
        finally:
            os.close(fd)
        fd = inner
    return fd


def visited(path: str) -> Iterator[tuple[str, os.stat_result | None]]:
    """Each entry that the kernel would visit to open `path`, links included, by its real name.

    A missing entry comes with None, and is passed through as if it were an empty folder.
    """
    here, links = "", 0
    pending = path.split("/")[::-1]
    while pending:
        name = pending.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            entry = f"{here}/{name}"
            try:
                status = os.lstat(entry)
            except (FileNotFoundError, NotADirectoryError):
                status = None
            yield entry, status
            if status is None or not stat.S_ISLNK(status.st_mode):
                here = entry
                continue
            links += 1
            if links > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            target = os.readlink(entry)
            pending += target.split("/")[::-1]
            if target.startswith("/"):
                here = ""


def links_to(path: str) -> dict[str, str]:
    """The links that opening `path` goes through, with their texts."""
    links = {}
    with suppress(OSError):
        for entry, status in visited(path):
            if status and stat.S_ISLNK(status.st_mode):
                links[entry] = os.readlink(entry)
    return links


def touches(path: str, folders: Iterable[str]) -> bool:
    """Whether opening `path` passes through any of these real folders."""
    folders = tuple(folders)
    try:
        return any(within_any(entry, folders) for entry, _ in visited(path))
    except OSError:
        return True
