"""Copies of settings files that hold placeholders where the real ones hold tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from msgspec import Struct

from ..entries import Effect, Entry, Origin
from ..profile import Profile
from ..table import PathTable
from .credentials import cleaned
from .redaction import Format


class WithPlaceholders(Struct, frozen=True, eq=False):
    """The format of such a copy."""

    fill: Format
    instead_of: tuple[Entry, ...]
    """What the table would have for the file if no placeholder could be swapped."""

    def __call__(self, text: str) -> str:
        return self.fill(text)


def with_placeholders(profile: Profile, formats: Mapping[str, Format]) -> Profile:
    """Give each of these real paths a copy in its format, unless a setting hides the file."""
    table, added = profile.paths, {}
    for path, fill in formats.items():
        hider = table.lookup(path).hidden_by
        if hider is None or hider.origin >= Origin.CREDENTIAL:
            usual = tuple(e for e in table.entries if e.path == path and e.effect is Effect.HIDE)
            why = usual[0].why if usual else hider.why if hider else ""
            added[path] = cleaned(path, WithPlaceholders(fill, usual), why)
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
