"""The agent's copies of the user's skills and instructions, and what it changes in its folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator

from ..base import content
from ..base.content import MISSING, Content
from ..filestops.edits import Edit

# A start must stay quick, so what does not fit is mounted read-only.
_MOST_COPIED, _COST_OF_A_FILE = 32 << 20, 16 << 10
_MOST_KEPT = 128 << 20


class Tree:
    """The entries of one stand-in folder that are no mounts. Names are relative to that folder."""

    def __init__(self, real: str, stand_in: str) -> None:
        self._real, self._stand_in = real, os.path.realpath(stand_in)
        self._given: dict[str, Content] = {}
        self._sources: dict[str, str] = {}
        self._room = _MOST_COPIED

    def link(self, name: str) -> None:
        self._give(name, content.read(f"{self._real}/{name}"))

    def copy(self, name: str) -> list[str]:
        """Copy an entry, or what it links to. Returns the names in it that are to be mounted."""
        source = self._sources[name] = os.path.realpath(f"{self._real}/{name}")
        if not os.path.isdir(source):
            return [] if self._copy(name) else [name]
        os.mkdir(f"{self._stand_in}/{name}")
        names = (f"{name}/{inner}" for inner in sorted(os.listdir(source)))
        return [inner for inner in names if not self._copy(inner)]

    def _copy(self, top: str) -> bool:
        names, room = [], self._room
        try:
            for name, status in _walk(self.source_of, top):
                names.append(name)
                if (room := room - status.st_size - _COST_OF_A_FILE) < 0:
                    return False
            found = {name: content.read(self.source_of(name)) for name in names}
        except OSError:
            return False
        self._room = room
        for name, each in found.items():
            source = self.source_of(name)
            if each.kind == stat.S_IFLNK and source != f"{self._real}/{name}":
                each = each._replace(data=os.fsencode(os.path.realpath(source)))  # It has moved.
            self._give(name, each)
        return True

    def _give(self, name: str, given: Content) -> None:
        path = f"{self._stand_in}/{name}"
        if given.kind == stat.S_IFDIR:
            os.mkdir(path)
        elif given.kind in (stat.S_IFREG, stat.S_IFLNK):
            content.write(path, given)
            self._given[name] = given

    def source_of(self, name: str) -> str:
        """The real path that the user has it at."""
        top, slash, rest = name.partition("/")
        return self._sources.get(top, f"{self._real}/{top}") + slash + rest

    def edits(self, skip: Callable[[str], bool]) -> dict[str, Edit | OSError]:
        """By name, each change or why it cannot be read. Call it once the agent has ended."""
        found: dict[str, Edit | OSError] = {}
        room, gone = _MOST_KEPT, {name for name in self._given if not skip(name)}
        for top in sorted(os.listdir(self._stand_in)):
            try:
                for name, status in _walk(lambda name: f"{self._stand_in}/{name}", top, skip):
                    if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
                        continue
                    gone.discard(name)
                    try:
                        now = content.read(f"{self._stand_in}/{name}", max(room, 0))
                    except OSError as error:
                        found[name] = error
                        continue
                    if now != (before := self._given.get(name, MISSING)):
                        found[name] = Edit(self.source_of(name), before, now)
                        room -= len(now.data) + _COST_OF_A_FILE
            except OSError as error:
                found[top] = error
                gone = {name for name in gone if name.partition("/")[0] != top}
        return found | {n: Edit(self.source_of(n), self._given[n], MISSING) for n in sorted(gone)}


def _walk(
    path_of: Callable[[str], str], top: str, skip: Callable[[str], bool] = lambda _: False
) -> Iterator[tuple[str, os.stat_result]]:
    """A folder comes before its entries, and no link is followed."""
    names = [top]
    while names:
        if not skip(name := names.pop()):
            yield name, (status := os.lstat(path_of(name)))
            if stat.S_ISDIR(status.st_mode):
                inner = sorted(os.listdir(path_of(name)), reverse=True)
                names += (f"{name}/{each}" for each in inner)
