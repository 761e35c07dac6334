"""Telling the user that an install went into the workspace's overlay, and not the real folder."""

from __future__ import annotations

import os

from ..base.paths import short
from ..base.text import quote
from ..keeper.places import Places
from ..keeper.tree import Tree
from ..sandbox.home.outdated import SHELVES
from .change import Action, FileChange


class OwnInstalls:
    """One for each session, which hears of each overlay once. `hear` is a `Listener`."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._told: set[str] = set()

    def hear(self, change: FileChange, tree: Tree) -> None:
        if change.refused or tree.place.where != "sandbox":
            return
        path = change.other if change.action is Action.RENAME else change.path
        for overlay in self._places.upkeep.overlays.installs:
            is_new = overlay.real not in self._told and overlay.takes(path)
            if is_new and _matters(path, overlay.real):
                self._told.add(overlay.real)
                tree.notify(
                    f"only this workspace's sandboxed commands will see the changes in"
                    f" {quote(short(overlay.real))}: to change your own, run the command yourself"
                )


def _matters(path: str, real: str) -> bool:
    """Whether it is part of a program or a package, or else a file that the user has.

    Merely running a tool writes bytecode, locks and a version manager's shims. conda opens two
    of its files for writing, to learn whether it could.
    """
    *above, name = path[len(os.path.dirname(real)) + 1 :].split("/")
    if name.startswith(".") or name.endswith(".lock") or {"__pycache__", "shims"} & {*above, name}:
        return False
    if path.endswith(("/conda-meta/history", "/pkgs/urls.txt")):
        return False
    return any(each in SHELVES for each in above) or os.path.isfile(path)
