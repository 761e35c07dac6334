"""`execbroker clean`: show what execbroker holds, and free what is safe to free."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...audit.files import logs_dir
from ...base import locations
from ...base.locks import lock
from ...base.text import printable, say
from ...sandbox import kept_tmp, scratch
from ...sandbox.cache_owners import record_path
from ...undo.records import unescape
from ...undo.store.layout import store_dir
from ...undo.store.room import Holding, holdings
from .. import options
from .folders import claim, remove, size_of
from .workspaces import Held, held_for_workspaces, presence_of

_NOTES = {
    "there": "",
    "gone": "it is gone",
    "missing": "it is missing, but its drive may not be mounted: --missing frees it",
    "unknown": "its path is not on record: --missing frees it",
}


class Item(NamedTuple):
    size: int
    name: str
    note: str = ""
    free: Callable[[], None] | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only show what would be freed")
    parser.add_argument(
        "--undo", action="store_true", help="also free all old contents of files, however recent"
    )
    parser.add_argument(
        "--tmp",
        action="store_true",
        help="also free all that sessions left in /tmp, however recent",
    )
    parser.add_argument(
        "--missing",
        action="store_true",
        help="also free the caches of workspaces that cannot be found, and may not be gone",
    )
    parser.add_argument("--config", type=options.path, metavar="FILE", help="other settings")


def main(args: argparse.Namespace) -> int:
    days = options.load_settings(args).for_surface("cli").undo.keep_days
    freed, status = 0, 0
    workspaces = held_for_workspaces()
    sections = {
        f"Old contents for undo, in {store_dir()}": _undo(days, everything=args.undo),
        f"Caches and overlays, in {locations.cache_dir()}": _caches(workspaces, args.missing),
        "Agents' own state, which is kept": _agents(workspaces),
        "Logs, keys and approvals, which are kept": _kept(),
        "Leftovers of sessions that were killed": _leftovers(),
        f"What sessions left in /tmp, in {kept_tmp.store()}": _tmp(everything=args.tmp),
    }
    for title, items in sections.items():
        for number, item in enumerate(items):
            if number == 0:
                print(printable(title))
            verb = ""
            try:
                if item.free is not None:
                    if not args.dry_run:
                        item.free()
                    verb, freed = "to free" if args.dry_run else "freed", freed + item.size
            except OSError as error:
                say(printable(f"cannot free all of {item.name}: {error.strerror or error}"))
                status = 1
            note = f"  ({item.note})" if item.note else ""
            print(f"  {_amount(item.size):>9}  {verb:<7}  {printable(item.name)}{note}")
    print(f"{'Would free' if args.dry_run else 'Freed'} {_amount(freed)}.")
    return status


def _amount(size: int) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:.1f} {name}"


def _undo(days: float, *, everything: bool) -> Iterator[Item]:
    """The locks that these generators take last while their items are freed."""
    with ExitStack() as stack:
        with suppress(FileNotFoundError):  # Wait for an undo that is under way.
            lock(stack.enter_context(open(store_dir() / "lock", "rb")).fileno())
        groups: dict[tuple[str, str], list[Holding]] = {}
        for each in holdings():
            is_old = each.is_expired(days)
            note = "in use" if each.is_live else "expired" if is_old else ""
            root = unescape((each.label.folders or ["(no workspace)"])[0])
            groups.setdefault((root, note), []).append(each)
        for (root, note), group in sorted(groups.items()):
            is_freed = note == "expired" or (everything and not note)
            free = partial(_remove_holdings, group) if is_freed else None
            if not (free or note or os.path.lexists(root)):
                note = "it is missing, but may have been renamed: --undo frees it"
            yield Item(sum(each.size for each in group), root, note, free)


def _remove_holdings(group: list[Holding]) -> None:
    for each in group:
        each.remove()


def _name(held: Held) -> str:
    return held.owner.path if held.owner else held.key


def _caches(workspaces: list[Held], missing: bool) -> Iterator[Item]:
    for held in filter(lambda each: each.caches, workspaces):
        size, presence = size_of(*held.caches), presence_of(held.owner)
        with ExitStack() as stack:
            # A session locks its cache, and the folder that lists the users of its overlays.
            locks = [path for each in held.caches for path in (each, each / "users")]
            is_wanted = presence == "gone" or (missing and presence != "there")
            if held.is_live or (is_wanted and not all(claim(path, stack) for path in locks)):
                yield Item(size, _name(held), "in use")
            elif is_wanted:
                note = _NOTES["gone"] if presence == "gone" else ""
                yield Item(size, _name(held), note, partial(_remove_caches, held))
            else:
                yield Item(size, _name(held), _NOTES[presence])


def _remove_caches(held: Held) -> None:
    for folder in held.caches:
        remove(folder)
    if not held.agents:
        record_path(held.key).unlink(missing_ok=True)


def _agents(workspaces: list[Held]) -> Iterator[Item]:
    for held in workspaces:
        for folder in held.agents:
            note = f"in {folder}"
            yield Item(size_of(folder), _name(held), printable(note))


def _kept() -> Iterator[Item]:
    state = locations.state_dir()
    if logs_dir().exists():
        yield Item(size_of(logs_dir()), str(logs_dir()), "audit.keep_days limits these")
    apart = (logs_dir(), store_dir(), state / "agents", kept_tmp.store())
    if rest := [path for path in state.glob("*") if path not in apart]:
        yield Item(size_of(*rest), f"the rest of {state}")


def _leftovers() -> Iterator[Item]:
    for path, tmpdir in scratch.abandoned():
        yield Item(size_of(Path(path), Path(tmpdir)), path, "", partial(_discard, path))


def _tmp(*, everything: bool) -> Iterator[Item]:
    for kept in kept_tmp.every():
        name = f"{kept.path.name} of {os.fsdecode(kept.workspace)}"
        note = "expired" if kept.is_expired else "" if everything else "--tmp frees it"
        free = partial(kept_tmp.remove, kept) if everything or kept.is_expired else None
        yield Item(size_of(kept.path), name, note, free)


def _discard(path: str) -> None:
    with suppress(FileNotFoundError, BlockingIOError):  # Each new session sweeps these too.
        scratch.discard(path)
