"""Whether the folder in which a conversation took place belongs to this project."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ..base.paths import within_any
from ..sandbox.project import project_of

_COMPARED = 200  # An agent cuts a longer name here, and adds a hash.


class ProjectFolders:
    """The project's worktrees and all in them. One that is removed meanwhile still counts."""

    def __init__(self, workspace: str) -> None:
        self._project = project_of(workspace)
        self._chosen = {workspace, self._project.root}
        with suppress(OSError):
            if within_any(cwd := os.getcwd(), self._chosen):
                self._chosen.add(cwd)
        self._trees = {workspace}
        self.refresh()

    def refresh(self) -> None:
        self._trees.update(self._project.worktrees())

    def holds(self, path: object) -> bool:
        return isinstance(path, str) and within_any(os.path.normpath(path), self._trees)

    def is_named(self, name: str, dashes: str, form: str, *, new: bool) -> bool:
        """Whether `name` is one of these folders' paths, put into `form` with dashes.

        Such a name is ambiguous: /code/app/v2 and /code/app-v2 have the same, and a sandbox can
        make the first. So it counts only if no folder elsewhere has it. A `new` name may be that
        of a folder which is gone again.
        """
        before, _, after = form.partition("{}")
        wanted = name.removeprefix(before).removesuffix(after)[:_COMPARED]
        if any(_dashed(path, dashes) == wanted for path in self._chosen):
            return True
        if not any(f"{wanted}-".startswith(f"{_dashed(tree, dashes)}-") for tree in self._trees):
            return False
        found = list(_folders_named(wanted, dashes))
        return (new or bool(found)) and all(map(self.holds, found))


def _dashed(path: str, dashes: str) -> str:
    return re.sub(dashes, "-", path)[:_COMPARED]


def _folders_named(name: str, dashes: str, above: str = "") -> Iterator[str]:
    with suppress(OSError), os.scandir(f"{above}/") as entries:
        for entry in entries:
            dashed = _dashed(path := f"{above}/{entry.name}", dashes)
            if f"{name}-".startswith(f"{dashed}-") and entry.is_dir(follow_symlinks=False):
                yield from [path] if dashed == name else _folders_named(name, dashes, path)
