"""Making, renaming and removing a tool's own folder in the home folder, for a stopped command."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from ..base.paths import short
from ..base.text import quote
from ..base.threads import off_loop
from ..keeper.held import HeldCall
from ..keeper.places import Places
from ..keeper.tree import Tree
from ..sandbox.backend import Upkeep
from ..sandbox.dot_folders import MOST, DotFolders
from ..wire.protocol import Outcome
from .change import Action, FileChange, Tell

_NO_REPLACE = 1  # RENAME_NOREPLACE


class _TooManyError(Exception):
    pass


async def answer(
    places: Places, tree: Tree, call: HeldCall, change: FileChange, tell: Tell
) -> None:
    """`change` is one that the read-only home folder would refuse."""
    dots, upkeep = places.profile.dot_folders, tree.place.keeper.launch.upkeep
    folder = upkeep.dot_folder_for(change.path) if upkeep else None
    if dots and upkeep and folder:
        made: list[str] = []
        try:
            outcome = await off_loop(_change, dots, upkeep, folder, change, made)
        except _TooManyError:
            tree.refusals.hold(
                f"this workspace's commands have made {MOST} folders in the home folder, which is"
                f" the limit: delete some from {quote(dots.store)}"
            )
            return call.reply(errno.EDQUOT)
        except OSError as error:
            return call.reply(error.errno or errno.EROFS)
        if outcome is not None:
            await places.upkeep.run(upkeep)
            if made:
                tree.notify(
                    f"a command made {quote(short(folder))}, which only this workspace's commands"
                    " will see"
                )
            return call.reply(0, outcome)
    if upkeep and change.action is Action.RMDIR and _is_emptied_cache(places, upkeep, change.path):
        return call.reply(0, Outcome.DONE)
    tell(change)
    return call.reply()


def _is_emptied_cache(places: Places, upkeep: Upkeep, path: str) -> bool:
    """A mount cannot be removed, but `uv cache clean` and its like fail unless that succeeds."""
    if any(each.real == path and not each.installs for each in places.profile.overlays):
        with suppress(OSError), os.scandir(upkeep.root + path) as entries:
            return next(entries, None) is None
    return False


def _change(
    dots: DotFolders, upkeep: Upkeep, folder: str, change: FileChange, made: list[str]
) -> Outcome | None:
    """Change the store, and add a new folder to `made`. With None, the call is left to fail."""
    source, is_itself = dots.source(folder), change.path == folder
    if is_itself and os.path.lexists(source) and change.action is not Action.MKDIR:
        if change.action is Action.RMDIR:
            os.rmdir(source)
            return Outcome.DONE
        is_rename = change.action is Action.RENAME and not change.flags & ~_NO_REPLACE
        if is_rename and upkeep.dot_folder_for(to := change.other) == to and dots.is_free(to):
            if change.flags and os.path.lexists(dots.source(to)):
                raise FileExistsError(errno.EEXIST, to)
            os.rename(source, dots.source(to))
            return Outcome.DONE
        return None
    creates_file = change.action is Action.WRITE and change.flags & os.O_CREAT and not is_itself
    if not ((change.action is Action.MKDIR or creates_file) and dots.is_free(folder)):
        return None
    if len(dots.existing()) >= MOST and not os.path.lexists(source):
        raise _TooManyError
    os.makedirs(dots.store, 0o700, exist_ok=True)
    try:
        os.mkdir(source, 0o700 | change.mode & 0o055 if is_itself else 0o700)
    except FileExistsError:  # Another process was quicker.
        return Outcome.GO_ON
    made.append(folder)
    return Outcome.DONE if is_itself and not change.before else Outcome.GO_ON
