"""Opening what the user's rules or an agent's settings name, as far as it is needed to run."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..entries import Entry
from ..table import PathTable
from .opening import Opening
from .programs import Programs

SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".sh", ".jar")


def named_programs(
    table: PathTable, paths: Iterable[str], why: str
) -> tuple[list[Entry], dict[str, str]]:
    """The entries and links for these programs and scripts. Any other file stays closed."""
    opening = Opening(table)
    programs = Programs(opening, [])
    for path in paths:
        programs.program(path, why)
        if path.endswith(SCRIPTS) and os.path.isfile(path) and (real := opening.show(path, why)):
            folder = os.path.dirname(real)
            for each in (folder, os.path.dirname(folder)):  # It may lie in dist/ or src/.
                if each not in opening.shared and os.path.isfile(f"{each}/package.json"):
                    for part in (f"{each}/package.json", f"{each}/node_modules"):
                        if opening.resolve(part) == part:
                            opening.show(part, why)
                    programs.libraries(folder, why)
                    break
    return opening.entries(), opening.links


def link_targets(table: PathTable, paths: Iterable[str]) -> tuple[list[Entry], dict[str, str]]:
    """The entries and links for what these paths, or the entries of these folders, link to."""
    opening = Opening(table)
    for path in paths:
        opening.show_with_links(path, f"linked from {opening.short(path)}")
    return opening.entries(), opening.links
