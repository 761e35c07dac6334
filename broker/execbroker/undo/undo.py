"""One undo, from the choice of steps to the journal that lets it be undone in turn."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from msgspec import Struct

from ..base.text import printable
from ..errors import BrokerError
from . import records
from .choice import Choice, folders_of
from .content import Beneath
from .model import Model
from .plan import Plan, is_dirty, mode_differs
from .records import UNSAVED, Command, End, Header, Temporary, escape
from .restore import PREFIX, Restore
from .store import JournalWriter, largest_file, store_dir

Confirm = Callable[[Plan, list[str]], bool]


class Report(Struct):
    actions: list[tuple[str, str]]
    left: dict[str, str]


@contextmanager
def only_undo() -> Iterator[None]:
    """Wait until no other undo is under way."""
    store_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(store_dir() / "lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def undo(
    choice: Choice,
    megabytes: float,
    is_protected: Callable[[str], bool],
    confirm: Confirm,
    *,
    dry_run: bool,
) -> Report:
    """`confirm` is asked once, about all the protected paths that would be written."""
    left = {each.path: UNSAVED["skipped"] for each in choice.skipped}
    folders = folders_of(choice.family[0])
    if any(journal.end and journal.end.cut for journal in choice.family):
        left[folders[0]] = "the undo store filled up, and later changes were not recorded"
    if not choice.steps:
        return Report([], left)
    for folder in folders:
        if os.path.realpath(folder) != folder:
            raise BrokerError(f"{printable(folder)} now leads elsewhere, through a link")
    beneath = Beneath(folders)
    if not dry_run:
        _remove_temporaries(choice, beneath)
    model, events, refused = Model(beneath), choice.events(), dict[str, str]()

    def make_plan() -> Plan:
        return Plan(model, events, choice.steps, refused, largest_file(megabytes))

    plan = make_plan()
    protected = [
        path
        for path, entry in model.walk()
        if entry.now and (is_dirty(entry) or mode_differs(entry.now)) and is_protected(path)
    ]
    if protected and not dry_run and not confirm(plan, protected):
        refused |= dict.fromkeys(protected, "it is protected, and restoring it was not approved")
        plan = make_plan()
    unfinished = bool(choice.family[-1].header.undoes and not choice.family[-1].end)
    if dry_run or not (plan.actions() or unfinished):
        return Report(plan.actions(), left | plan.left)

    times = [step.time for step in choice.steps]
    session, spared = os.urandom(8).hex(), [journal.path.stem for journal in choice.family]
    header = Header(
        records.VERSION, session, [*map(escape, folders)], choice.family[0].family, times
    )
    with closing(JournalWriter(folders[0], header, megabytes, spared)) as journal:
        journal.write(Command(0, 0, f"execbroker undo ({choice.title[:400]})"))
        while failed := (restore := Restore(plan, journal)).keep():
            if not failed.keys() - refused.keys():
                raise BrokerError(
                    "nothing was changed, as what would be overwritten cannot be kept"
                )
            refused |= {
                path: f"what is there now cannot be kept: {why}" for path, why in failed.items()
            }
            plan = make_plan()
        restore.run()
        journal.write(End())
    done = [(verb, path) for verb, path in plan.actions() if path not in restore.left]
    return Report(done, left | plan.left | restore.left)


def _remove_temporaries(choice: Choice, beneath: Beneath) -> None:
    """An undo that was killed may have left one."""
    for journal in choice.family:
        for line in journal.lines if journal.header.undoes and not journal.end else ():
            if isinstance(line, Temporary) and f"/{PREFIX}" in line.path:
                with suppress(OSError), beneath.parent(line.path) as (folder, name):
                    os.unlink(name, dir_fd=folder)
