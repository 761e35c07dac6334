"""Hiding the tools' credentials, and showing their settings without the tokens."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType

from ...base.paths import homes, visited, within, within_any
from ..entries import Effect, Entry, Origin
from ..gitfiles import read_text
from ..table import PRIVATE
from ..workspace import Workspace
from .record import Places
from .redaction import Format, holds_more, redacted
from .tools import tools

_SYSTEM_SETTINGS = "/etc"
_FIRST_USER = 1000  # Lower ids are those of the system's own accounts and groups.
# These are large, and hold only links and what packages ship.
_PUBLIC = frozenset(
    ("alternatives", "apparmor.d", "fonts", "grub.d", "init.d", "sane.d", "selinux")
)


def credential_entries(
    writable: tuple[str, ...], workspace: Workspace | None = None
) -> list[Entry]:
    """An entry for each credential that this user could read, and each file with a token in it."""
    places, records = Places(homes()), tools()
    found = [(path, "the system") for path in _not_for_others(_SYSTEM_SETTINGS, writable)]
    for tool in records:
        paths = map(os.path.realpath, places.existing(tool, tool.credentials))
        found += ((path, tool.name) for path in paths if os.access(path, os.R_OK))
    entries = {path: Entry(path, Effect.HIDE, Origin.CREDENTIAL, why=why) for path, why in found}
    for tool in records:
        for settings in (each for each in tool.settings if each.clean is not str):
            for path in filter(os.path.isfile, places.of_settings(tool, settings)):
                real = _users_own(path, writable, workspace.extra if workspace else ())
                if real and os.access(real, os.R_OK):
                    entry = cleaned(real, settings.clean, tool.name)
                    if real in entries or has_secret(entry):
                        entries[real] = entry
    # A variable such as GNUPGHOME may name one of these, which must not be hidden whole.
    ordinary = {"/", *PRIVATE, *homes()}
    kept = [entry for path, entry in entries.items() if path not in ordinary]
    if workspace and any(within(entry.path, workspace.root) for entry in kept):
        from .committed import less_committed

        return less_committed(kept, workspace)
    return kept


def _users_own(path: str, writable: tuple[str, ...], opened: tuple[str, ...]) -> str | None:
    """The real path of a settings file, unless it is the workspace's or a sandbox has led there.

    A link that a sandbox has made must not get it a copy of any file, so one walk finds both.
    """
    try:
        way = list(visited(path))
    except OSError:
        return None
    for entry, status in way:
        is_plain = status is not None and not stat.S_ISLNK(status.st_mode)
        if within_any(entry, writable) and not (is_plain and within_any(entry, opened)):
            return None
    return way[-1][0]


def cleaned(path: str, clean: Format, why: str) -> Entry:
    """The entry for a copy of a settings file. One that cannot be parsed is hidden whole."""
    # A format with placeholders belongs to one session, which must hear of each new text.
    is_shared = isinstance(clean, FunctionType | type)
    text = _redacted(path, clean, read_text(path)) if is_shared else redacted(path, clean)
    return Entry(path, Effect.HIDE, Origin.CREDENTIAL, text=text, clean=clean, why=why)


@lru_cache(maxsize=64)
def _redacted(path: str, clean: Format, present_text: str) -> bytes | None:
    """One start asks about each file several times."""
    return redacted(path, clean)


def has_secret(copy: Entry) -> bool:
    """Whether the file itself must be kept from a sandbox."""
    if copy.text is None:
        return True
    return os.fsdecode(copy.text) != read_text(copy.path) and holds_more(copy.path, copy.text)


def _not_for_others(top: str, writable: tuple[str, ...]) -> Iterator[str]:
    """What only this user's identity or groups let it read, such as /etc/shadow for root."""
    is_privileged = min(os.geteuid(), os.getegid(), *os.getgroups()) < _FIRST_USER
    folders = [os.path.realpath(top)] * is_privileged
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    continue
                try:
                    status = entry.stat()
                except OSError:
                    continue
                is_folder = stat.S_ISDIR(status.st_mode)
                if status.st_mode & (stat.S_IXOTH if is_folder else stat.S_IROTH):
                    folders += [entry.path] * (is_folder and entry.name not in _PUBLIC)
                elif (
                    (is_folder or status.st_size)
                    and os.access(entry.path, os.X_OK if is_folder else os.R_OK)
                    and not within_any(entry.path, writable)
                ):
                    yield entry.path


def holds_no_secret(entry: Entry) -> bool:
    """Whether this is a settings file that is copied only because its folder is closed."""
    if entry.effect is not Effect.HIDE or entry.clean is None:
        return False
    copy = cleaned(entry.path, entry.clean, entry.why)
    return entry.masked if copy.text is None else not has_secret(copy)
