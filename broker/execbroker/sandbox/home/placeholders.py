"""Copies of settings files that hold placeholders where the real ones hold tokens."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ...base.paths import within_any
from ..entries import Effect, Entry, Origin
from ..profile import Profile
from ..table import PathTable
from .credentials import cleaned
from .formats import nothing
from .redaction import Format

Fill = Callable[[str | None], str | None]
"""It takes a file's text, or None for the text that it saw last. It gives the text of the copy,
unless that needs no placeholder."""


class WithPlaceholders(Struct, frozen=True, eq=False):
    """The format of such a copy."""

    fill: Fill
    usual: Format
    instead_of: tuple[Entry, ...]
    """What the table would have for the file if no placeholder could be swapped."""

    def __call__(self, text: str) -> str:
        filled = self.fill(text)
        return self.usual(text) if filled is None else filled


def with_placeholders(profile: Profile, fills: Mapping[str, Fill]) -> Profile:
    """Give these real paths their copies, unless a setting hides them."""
    hidden: dict[str, list[Entry]] = {}
    for entry in profile.paths.select(Effect.HIDE):
        hidden.setdefault(entry.path, []).append(entry)
    firmly = [p for p, each in hidden.items() if any(e.origin < Origin.CREDENTIAL for e in each)]
    added = {}
    for path, fill in fills.items():
        usual = tuple(hidden.get(path, ()))
        copy = next((entry for entry in usual if entry.clean), None)
        text = fill(None)
        if (copy is None and text is None) or within_any(path, firmly):
            continue
        clean = WithPlaceholders(fill, (copy and copy.clean) or nothing, usual)
        if copy and text is None:  # The user may log in while the session runs.
            added[path] = replace(copy, clean=clean)
        elif os.path.lexists(path):
            added[path] = cleaned(path, clean, usual[0].why if usual else "a login")
        else:
            missing = Entry(path, Effect.HIDE, Origin.CREDENTIAL, clean=clean, masked=True)
            added[path] = replace(missing, text=os.fsencode(text or ""), why="a login")
    if not added:
        return profile
    return profile.changed(added.values(), lambda e: e.effect is Effect.HIDE and e.path in added)


def without_placeholders(table: PathTable, chosen: Callable[[str], bool]) -> PathTable:
    """The table as it would be if the chosen files had no placeholders."""
    formats = {
        entry: entry.clean
        for entry in table.entries
        if isinstance(entry.clean, WithPlaceholders) and chosen(entry.path)
    }
    if not formats:
        return table
    usual = (entry for each in formats.values() for entry in each.instead_of)
    return table.changed(usual, formats.__contains__)
