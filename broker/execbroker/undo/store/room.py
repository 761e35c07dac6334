"""Keeping the undo store within its limit, its age and the disk's free space.

Sessions that run side by side can each pass the limit by one stride.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ...audit.files import in_use
from .identity import Label, label_of
from .layout import NAME, holds_ignored, store_dir, workspace_key

MOST_JOURNALS = 1000
FLOOR = 8 << 20  # No session takes the disk's free space below this.
_RESERVE = 256 << 20  # Sessions leave this much free, or a twentieth of a small disk,
_GRACE = 1 << 20  # except that each may save this much.
_STRIDES = 16  # The store is measured afresh each time a journal has used such a fraction of it.
_RECENT = 20  # A session that saved nothing does not replace an older one, but this many do.
LAST_LINES = 256 << 10  # A journal may take this much even below the floor.
_BALLAST = 4_000_000


class Holding:
    """A journal and its parts. A live journal's spools and parts on trial are left out."""

    def __init__(self, journal: Path, key: str) -> None:
        self.journal, self.key = journal, key
        self.changed = 0.0
        """When the journal was last written, or 0 if only parts are left."""
        self.sizes: dict[str, int] = {}
        self.ignored: list[str] = []

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @cached_property
    def label(self) -> Label:
        return label_of(self.journal)

    @cached_property
    def is_live(self) -> bool:
        with suppress(FileNotFoundError), self.journal.open("rb") as file:
            return in_use(file.fileno())
        return False

    def is_beside(self, other: Holding) -> bool:
        """Whether the two are of one workspace."""
        return self.key == other.key and self.label.identity == other.label.identity

    def is_expired(self, days: float) -> bool:
        if not self.changed and self.journal.exists():  # It was made while the store was listed.
            return False
        return time.time() - self.changed > days * 86400 and not self.is_live

    def remove(self, names: Iterable[str] | None = None) -> None:
        """The journal goes first, so that no reader finds it without its contents."""
        for name in [self.journal.name, *self.sizes] if names is None else names:
            self.journal.with_name(name).unlink(missing_ok=True)


def holdings() -> list[Holding]:
    """All that the store has, with what was written longest ago first."""
    found: dict[str, Holding] = {}
    folder = store_dir()
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if not (match := NAME.fullmatch(entry.name)):
                continue
            stem, key, number, kind = match.groups()
            if (holding := found.get(stem)) is None:
                holding = found[stem] = Holding(folder / f"{stem}.jsonl", key)
            if kind in ("trial", "spool") and holding.is_live:
                continue
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                # Only a numbered part can have holes.
                taken = status.st_blocks * 512 if number else status.st_size
                holding.sizes[entry.name] = min(status.st_size, taken)
                if kind == "jsonl":
                    holding.changed = status.st_mtime
                elif number and holds_ignored(int(number)):
                    holding.ignored.append(entry.name)
    return sorted(found.values(), key=lambda each: (each.changed, each.journal.name))


def expire(days: float) -> None:
    for holding in holdings():
        if holding.is_expired(days):
            holding.remove()


def _is_latest(holding: Holding, every: Sequence[Holding]) -> bool:
    """Whether it is the latest session of its workspace to have saved something, or is newer."""
    newer = 0
    for other in reversed(every):
        if other is holding:
            break
        if other.is_beside(holding) and not other.label.undoes:
            newer += 1
            if len(other.sizes) > 1 or newer >= _RECENT:
                return False
    return holding.changed > 0 or holding.journal.exists()


def disk_space(store: Path | None = None) -> tuple[int, int]:
    """The free bytes of the store's disk, and how many of them are in reserve."""
    status = os.statvfs(store or store_dir())
    if not status.f_blocks:  # This file system does not say.
        return 1 << 62, 0
    if status.f_files and status.f_favail < min(status.f_files // 20, 1000):
        return 0, FLOOR
    total = status.f_blocks * status.f_frsize
    return status.f_bavail * status.f_frsize, max(FLOOR, min(total // 20, _RESERVE))


def ballast_to_free() -> int:
    """The bytes that an undo will gain on the store's disk as it starts."""
    with suppress(OSError):
        return (store_dir() / "ballast").stat().st_size if disk_space()[0] < FLOOR else 0
    return 0


def drop_ballast() -> None:
    if ballast_to_free():
        (store_dir() / "ballast").unlink(missing_ok=True)


def fill_ballast(limit: int) -> None:
    """Set some space aside in a file, which an undo on a full disk removes."""
    with suppress(OSError):
        if size := min(_BALLAST, limit // 250, disk_space()[0] // 2):
            fd = os.open(store_dir() / "ballast", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            with open(fd, "wb"):
                if os.fstat(fd).st_size < size:
                    os.posix_fallocate(fd, 0, size)


def lend_ballast() -> bool:
    """Free a little of it for a session's lines, as when a command has filled the disk."""
    with suppress(OSError):
        if (size := (path := store_dir() / "ballast").stat().st_size) > _BALLAST // 2:
            os.truncate(path, size - LAST_LINES)
            return True
    return False


def room_for_undo(root: str, limit: int) -> tuple[int, int]:
    """The bytes that the limit, and that the disk, would let an undo in that workspace keep."""
    every, key = holdings(), workspace_key(root)
    others = (each for each in every if each.key != key and not each.is_live)
    old = sum(each.size for each in others if not _is_latest(each, every))
    used = sum(each.size for each in every)
    return max(0, 2 * limit - used + old), disk_space()[0] + ballast_to_free() + old


class Room:
    """What one journal may add to the store. `spared` has the stems of journals that must stay."""

    def __init__(self, journal: Path, limit: int, spared: Iterable[str], *, is_undo: bool) -> None:
        self._journal, self._limit, self._is_undo = journal, limit, is_undo
        self._store, self._spared = journal.parent, frozenset(spared)
        self.stride = limit // _STRIDES
        self._allowed = 0  # These are the bytes that may be written before the next measurement.
        self._grace, self._replaces = _GRACE, False
        self._refused: dict[tuple[bool, bool], tuple[float, int]] = {}
        """Until when, and from what size up, to refuse without measuring."""

    def disk_lacks(self, size: int) -> int:
        """How many bytes the disk is short of, if the store is to write `size` more."""
        free, reserve = disk_space(self._store)
        return max(0, size - free + (0 if self._is_undo else reserve))

    def take(
        self, size: int, *, ignored: bool = False, written: bool = True, lines: bool = False
    ) -> bool:
        """Make room for `size` bytes. Unless they are to be `written`, they are on the disk now."""
        lacking = self.disk_lacks(size if written else 0)
        if lacking and not ignored and size <= self._grace and disk_space()[0] - size > FLOOR:
            self._grace, lacking = self._grace - size, 0
        if lacking or size > self._allowed:
            until, smallest = self._refused.get((ignored, lines), (0, 0))
            if time.monotonic() < until and size >= smallest:
                return False
            # Only a session with content to save may replace its workspace's latest one.
            self._replaces = not (lines or lacking or ignored)
            if not self._make(size, lacking, ignored):
                self._refused[ignored, lines] = time.monotonic() + 1, size
                return False
        self._allowed -= size
        return True

    def _make(self, size: int, lacking: int, ignored: bool) -> bool:
        """Nothing is removed unless that gives enough."""
        every = holdings()
        own = next((each for each in every if each.journal == self._journal), None)
        if own is None:  # The user has removed the store.
            return False
        free, freed = self._limit - sum(each.size for each in every), 0
        count, doomed = len(every), list[tuple[Holding, list[str]]]()
        if max(size - free, lacking) > 0:
            offers = self._offers(every, own, ignored)
        else:
            offers = ((each, None) for each in every if self._is_old(each, every, own))
        while max(size - free, lacking) > freed or count > MOST_JOURNALS:
            if (offer := next(offers, None)) is None:
                break
            holding, names = offer
            doomed.append((holding, names or [holding.journal.name, *holding.sizes]))
            freed += sum(holding.sizes.pop(name) for name in names or list(holding.sizes))
            count -= names is None
        free += freed
        if size > free and self._is_undo:
            free += self._limit  # What an undo takes out must fit beside what it puts back.
        elif size > free and not ignored:  # Other workspaces cannot starve this one.
            free = self.stride - sum(each.size for each in every if each.is_beside(own))
        if size > free or lacking > freed:
            return False
        for holding, names in doomed:
            holding.remove(names)
        self._allowed = min(free, size + self.stride)
        return not lacking or not self.disk_lacks(0)

    def _is_old(self, holding: Holding, every: Sequence[Holding], own: Holding) -> bool:
        if holding is own or holding.journal.stem in self._spared or holding.is_live:
            return False
        if holding.is_beside(own) and (self._is_undo or self._replaces):
            return not self._is_undo  # The next undo may need it.
        return not _is_latest(holding, every)

    def _offers(
        self, every: Sequence[Holding], own: Holding, ignored: bool
    ) -> Iterator[tuple[Holding, list[str] | None]]:
        """What may give way, in order: single parts with ignored files, and then whole journals."""
        for each in every:
            if not each.ignored:
                continue
            is_ours = each.is_beside(own) and not self._is_undo and not (ignored and each is own)
            if is_ours or self._is_old(each, every, own):
                for name in sorted(each.ignored, key=each.sizes.__getitem__, reverse=True):
                    yield each, [name]
        others = sum(n for e in every for name, n in e.sizes.items() if name not in e.ignored)
        for each in every:
            if ignored and others <= self._limit // 2:
                return  # Ignored files push the others out of half of the store at most.
            if self._is_old(each, every, own):
                others -= each.size
                yield each, None
