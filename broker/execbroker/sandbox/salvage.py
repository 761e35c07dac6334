"""Copying the files that are worth keeping out of a session's temporary folders.

A sandbox has written there, and may still be at it. So no link is followed,
and only the bytes of plain files come out, under names that no tool obeys.
"""

from __future__ import annotations

import os
import stat
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import islice

from ..base.paths import open_folder
from .kept_tmp import Kept, make_room, remove
from .protected_names import is_protected_in_part, is_setting

# These keep the end of a session quick.
_MOST_FILES = 2000
_MOST_ENTRIES = 5000
_DEEPEST = 16
_BLOCK = 4096  # No file takes less room.
# What tools leave at the top for their own use, besides names that start with a dot.
_OWN_FOLDERS = (
    *("node-compile-cache", "v8-compile-cache", "jest_", "tsx-", "yarn--", "go-build"),
    *("pytest-of-", "pip-", "hsperfdata_", "tmux-", "shell-snapshots", "opencode"),
    *(f"claude-{digit}" for digit in range(10)),
)
_OWN_FILES = (".lock", ".pid", "-cwd")

_Names = tuple[str, ...]


def salvage(kept: Kept, folders: Mapping[str, str], *, is_live: bool = False) -> None:
    """`folders` has each folder's real path, by the name of its copy. That of /tmp is empty."""
    if kept.path.exists():  # This is an earlier copy.
        with suppress(OSError):
            remove(kept)
    left = kept.room // 2  # So a session never pushes out the one before it.
    for top, prefix, names, size in _files(kept, folders, is_live):
        if not kept.ended:
            kept.ended = time.time()
            kept.path.parent.mkdir(0o700, exist_ok=True)
            kept.save()  # Even half a copy must expire.
        copy = os.path.join(prefix, *_disarmed(names))
        try:
            if (cost := max(size, _BLOCK)) > left:
                raise OSError
            _copy(top, names, f"{kept.path}/{copy}", size)
        except OSError:
            kept.is_partial = True
            continue
        left, kept.size, kept.count = left - cost, kept.size + cost, kept.count + 1
        kept.first = kept.first or os.fsencode(copy)
        if kept.count == _MOST_FILES:
            kept.is_partial = True
            break
    if kept.ended:
        kept.save()
        make_room(kept.path.parent, kept.room)


def _files(
    kept: Kept, folders: Mapping[str, str], is_live: bool
) -> Iterator[tuple[str, str, _Names, int]]:
    """Those near the top come first, as a report is likelier to be there than deep in a build."""
    pending: deque[tuple[str, _Names]] = deque((prefix, ()) for prefix in folders)
    left, empty, is_worth_it = _MOST_ENTRIES, [], False
    while pending and left > 0:
        prefix, above = pending.popleft()
        top = folders[prefix]
        entries = _entries(top, above, left)
        left -= len(entries)
        for name, status in sorted(entries, key=lambda each: (each[1].st_size, each[0])):
            names, is_folder = (*above, name), stat.S_ISDIR(status.st_mode)
            if not above and _is_a_tools_own(name, is_folder):
                continue
            if is_live and ~status.st_mode & (0o700 if is_folder else 0o400):
                continue  # Reading it would change its mode, under the session's eyes.
            if is_folder and len(names) == _DEEPEST:
                kept.is_partial = True
            elif is_folder and not (kept.isolated and prefix == "TMPDIR"):  # Its caches are there.
                pending.append((prefix, names))
            elif stat.S_ISREG(status.st_mode) and status.st_size:
                is_worth_it = True
                yield top, prefix, names, status.st_size
            elif stat.S_ISREG(status.st_mode) and above:
                empty.append((top, prefix, names, 0))
    kept.is_partial |= left <= 0
    yield from empty if is_worth_it else ()


def _is_a_tools_own(name: str, is_folder: bool) -> bool:
    is_listed = name.startswith(_OWN_FOLDERS) if is_folder else name.endswith(_OWN_FILES)
    return is_listed or name.startswith(".")


def _entries(top: str, names: _Names, most: int) -> list[tuple[str, os.stat_result]]:
    found: list[tuple[str, os.stat_result]] = []
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, handle := open_folder(top, names))
        stack.callback(os.close, fd := _open_to_read(handle, 0o700))
        with os.scandir(fd) as entries:
            found += ((x.name, x.stat(follow_symlinks=False)) for x in islice(entries, most))
    return found


def _open_to_read(handle: int, mode: int) -> int:
    """Open what an O_PATH descriptor stands for, whatever mode the sandbox gave it."""
    path = f"/proc/self/fd/{handle}"
    if os.fstat(handle).st_mode & mode != mode:
        os.chmod(path, mode)
    return os.open(path, os.O_RDONLY)


def _copy(top: str, names: _Names, target: str, size: int) -> None:
    with ExitStack() as stack:
        stack.callback(os.close, folder := open_folder(top, names[:-1]))
        handle = os.open(names[-1], os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        stack.callback(os.close, handle)
        if not stat.S_ISREG((status := os.fstat(handle)).st_mode):
            raise OSError
        stack.callback(os.close, source := _open_to_read(handle, 0o400))
        os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
        mode = 0o600 | status.st_mode & stat.S_IXUSR
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        stack.callback(os.close, copy := os.open(target, flags, mode))
        try:
            while size and (sent := os.sendfile(copy, source, None, size)):
                size -= sent
        except OSError:
            os.unlink(target)
            raise
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _disarmed(names: Sequence[str]) -> Iterator[str]:
    """Nothing in /tmp was asked about, and a shell's prompt runs git in any folder that it enters.

    Git takes any folder with a HEAD for a repository.
    """
    for name, inner in zip(names, [*names[1:], ""], strict=True):
        is_obeyed = is_setting(name, inner) or (is_protected_in_part(name) and name[0] == ".")
        yield f"untrusted-{name}~" if is_obeyed or name.lower() in (".git", "head") else name
