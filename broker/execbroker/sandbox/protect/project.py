"""The settings at the top of the workspace. They get mounts, where deeper ones have the keeper."""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import islice

from ...base.paths import within, within_any
from ..entries import Effect, Entry, Origin
from ..protected_names import PARENTS, SETTINGS, is_protected_in_part, is_setting
from ..table import Finder
from .protection import Protection

_MOST_LISTED = 500  # The start of a command must not get slower as a folder grows.


def settings_of(root: str) -> dict[str, str]:
    """The real path of each of the project's settings that is present, by its usual path."""
    found: dict[str, str] = {}
    for name in _names_in(root):
        path = f"{root}/{name}"
        if is_protected_in_part(name):
            inner = [each for each in _names_in(path) if is_setting(name, each)]
            found |= {f"{path}/{each}": os.path.realpath(f"{path}/{each}") for each in inner}
        elif is_setting(name):
            found[path] = os.path.realpath(path) if os.path.islink(path) else path
    # A link to the workspace itself would leave nothing to work on.
    return {usual: real for usual, real in found.items() if not within(root, real)}


def _names_in(folder: str) -> list[str]:
    names: list[str] = []
    with suppress(OSError), os.scandir(folder) as entries:
        names += (entry.name for entry in islice(entries, _MOST_LISTED))
    if len(names) == _MOST_LISTED:
        known = {part for name in SETTINGS for part in name.split("/")} - {*names}
        names += (name for name in known if os.access(f"{folder}/{name}", os.F_OK))
    return sorted(names)


def _linked_folders(root: str) -> list[str]:
    """Where the folders that are protected in part lead. A new file there has no telling name."""
    names = {*PARENTS, *filter(is_protected_in_part, SETTINGS)}
    links = (f"{root}/{name}" for name in sorted(names))
    found = (os.path.realpath(link) for link in links if os.path.islink(link))
    return [real for real in found if not within(root, real) and not os.path.isfile(real)]


class ProjectProtection:
    """A `Finder` of the settings. It only ever adds entries."""

    def __init__(self, root: str, protection: Protection) -> None:
        self._root = root
        self._protection = protection.copy()
        self._entries = self._look()
        for entry in self._entries:
            protection.add(entry)

    def _look(self) -> tuple[Entry, ...]:
        settings, protection = settings_of(self._root), self._protection
        present = filter(os.path.exists, filter(protection.exposed, settings.values()))
        entries = [Entry(real, Effect.PROTECT, Origin.PROJECT) for real in present]
        linked = [real for usual, real in settings.items() if real != usual]
        for real in (*linked, *_linked_folders(self._root)):
            if within_any(real, protection.writable):
                entries.append(Entry(real, Effect.GUARD, Origin.PROJECT))
        return tuple(entries)

    def current(self) -> tuple[Entry, ...]:
        if new := [entry for entry in self._look() if entry not in self._entries]:
            self._entries = (*self._entries, *new)
        return self._entries

    if_unchanged = current  # The look is quick.

    def set_writable(self, folders: tuple[str, ...]) -> None:
        self._protection.writable = folders


class Together:
    """A `Finder` of all that two others find."""

    def __init__(self, first: Finder, second: Finder) -> None:
        self._first, self._second = first, second

    def current(self) -> tuple[Entry, ...]:
        return self._first.current() + self._second.current()

    def if_unchanged(self) -> tuple[Entry, ...] | None:
        first, second = self._first.if_unchanged(), self._second.if_unchanged()
        return None if first is None or second is None else first + second

    def set_writable(self, folders: tuple[str, ...]) -> None:
        self._first.set_writable(folders)
        self._second.set_writable(folders)
