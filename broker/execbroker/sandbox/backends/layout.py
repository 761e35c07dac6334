"""Turning the table of paths into the list of mounts that bubblewrap or a container needs."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping

from ...base.locations import PACKAGE
from ...base.paths import ancestors, within
from ...base.text import quote
from ...errors import SandboxError
from ..entries import Effect, Origin
from ..home.other_names import machines_mounts
from ..table import Access, PathTable

Layout = dict[str, Access]
STEPS = {Access.READ: "read", Access.HIDDEN: "hide", Access.WRITE: "pin"}
"""How execbroker-reprotect makes each kind of `protective` mount."""


def present_layout(table: PathTable) -> Layout:
    """The layout and its pins, without missing paths: mounting one would create it."""
    layout: Layout = {}
    for path, access in table.layout.items():
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            if access is not Access.WRITE:
                continue
            raise SandboxError(f"{quote(path)} has been moved or deleted") from None
        except OSError as error:
            # The sandbox could open up a folder that an earlier one closed.
            raise SandboxError(f"cannot protect {quote(path)}: {error.strerror}") from None
        if access is Access.WRITE and os.path.realpath(path) != path:
            raise SandboxError(f"{quote(path)} now leads through a link: start execbroker again")
        if not stat.S_ISLNK(status.st_mode) or os.path.exists(path):
            layout[path] = access
    return with_pins(table, layout)


def with_pins(table: PathTable, layout: Mapping[str, Access]) -> Layout:
    """Add the writable folders above each mount. A folder that is mounted cannot be renamed."""
    above = {folder for path in layout if path not in table.loose for folder in ancestors(path)}
    pins = {folder: Access.WRITE for folder in above if table.lookup(folder).access is Access.WRITE}
    return dict(sorted((pins | dict(layout)).items()))


def protective(table: PathTable, layout: Layout) -> Layout:
    """The mounts that only take access away, which are those that can be made from outside."""
    return {p: how for p, how in layout.items() if how is Access.HIDDEN or _is_hole(table, p)}


def at_start(table: PathTable, layout: Layout, covered: Iterable[str] = ()) -> Layout:
    """The layout less what can be mounted from outside before the first command.

    That is the holes and pins in writable folders, what is hidden, and the toolchains. A
    later mount would lie over the `covered` files in it, so what holds one of those stays.
    """
    holders = {folder for entry in table.entries for folder in ancestors(entry.path)}
    hidden = (
        path for path in layout if layout[path] is Access.HIDDEN and table.lookup(path).hidden_by
    )
    tools = (
        entry.path
        for entry in table.select(Effect.SHOW, origin=Origin.TOOL)
        if layout.get(entry.path) is Access.READ and not within(str(PACKAGE), entry.path)
        if table.lookup(os.path.dirname(entry.path)).is_unopened
    )
    later = {path for path in layout if _is_hole(table, path)} | ({*hidden, *tools} - holders)
    # From outside, one of the machine's own mount points would pass for being covered already.
    first = layout.keys() - later.difference(table.writable, machines_mounts())
    first.update(covered)
    first.update([folder for path in first for folder in ancestors(path)])
    return {path: access for path, access in layout.items() if path in first}


def _is_hole(table: PathTable, path: str) -> bool:
    above, own = table.lookup(os.path.dirname(path)), table.lookup(path)
    return above.access is Access.WRITE and not own.source and own.access is not Access.PRIVATE
