"""Which paths are protected for one job, and which of those can change through the broker."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ..base.paths import within, within_any
from ..base.threads import off_loop
from ..decision.routing import Ruling
from ..model import ExecRequest, Grant
from ..sandbox.entries import Effect
from ..sandbox.gitnames import git_folder_of
from ..sandbox.grants import granted_writable
from ..sandbox.protected_names import DEPENDENCIES, ENTRIES, HARMLESS, PARENTS, SETTINGS
from ..sandbox.table import Access, PathTable
from ..wire.protocol import Watch, Watched

_MAKERS = ("init", "clone", "worktree", "submodule", "submodule--helper")
_OPTIONS_WITH_VALUE = ("-c", "-C", "--git-dir", "--work-tree", "--namespace", "--super-prefix")


class Scope:
    def __init__(self, table: PathTable, grant: Grant | None, made: set[str]) -> None:
        """`made` has the git folders that the session's jobs have created."""
        self._table = table
        self._made = made
        self._workspace = workspace = table.names.workspace
        self._folders, self.root = workspace.folders, workspace.root
        self._granted = granted_writable([grant], workspace).folders if grant else ()
        self._born: set[str] = set()

    async def refresh(self) -> None:
        """Have the other methods know of the paths that have appeared by now."""
        if not self._table.is_current():
            await off_loop(self._table.current)

    def watched(self) -> Iterator[Watched]:
        """What makes the keeper hold all that may be protected."""
        yield from ((Watch.GUARDED, folder) for folder in self._folders)
        yield from ((Watch.NAME, f"/{name}") for name in SETTINGS)
        yield from ((Watch.HARMLESS, f"/{name}") for name in HARMLESS)
        yield from ((Watch.PARENT, f"/{name}") for name in PARENTS)
        yield from ((Watch.ENTRY, f"/{name}") for name in ENTRIES)
        yield from ((Watch.EXEMPT, f"/{name}") for name in DEPENDENCIES)
        names, guarded = self._table.names, self._table.latest.paths(Effect.GUARD)
        yield from ((Watch.PATH, path) for path in (*guarded, names.head) if path)
        yield from ((Watch.MATCH, pattern.loosely()) for pattern in names.patterns)

    def is_fixed(self, path: str) -> bool:
        """Whether the broker must neither read nor change it for a sandbox, whatever the answer."""
        if not within_any(path, self._folders):
            return True
        entry = self._table.latest.lookup(path).closed_by
        return entry is not None and not entry.answer_lifts

    def holds_mount(self, folder: str) -> bool:
        closed = self._table.latest.select(Effect.PROTECT, Effect.HIDE)
        return any(within(entry.path, folder) for entry in closed)

    def is_mounted(self, path: str) -> bool:
        return self._table.latest.layout.get(path) is Access.READ

    def is_protected(self, path: str) -> bool:
        # As with mounts, a grant opens a path by naming it or its git folder, not a folder above.
        common = self._workspace.git_common_dir or ""
        return self._is_listed(path) and not any(
            within(path, given) and (within(given, common) or self._is_listed(given))
            for given in self._granted
        )

    def _is_listed(self, path: str) -> bool:
        if not within_any(path, self._folders):
            return False
        status = self._table.latest.lookup(path)
        if (entry := status.protected_by) is None:
            return False
        # In a git folder that the session has made, a name alone protects nothing.
        is_name = status.listed_by is None and entry.answer_lifts
        return not (is_name and (git_folder_of(path) or path) in self._made)

    def is_being_made(self, path: str, ruling: Ruling | None) -> bool:
        """Whether git writes this as part of a repository or worktree that this job has begun."""
        if ruling is None or not _makes_repository(ruling.request):
            return False
        if os.path.basename(path) == ".git" and not os.path.lexists(path):
            self._born.add(os.path.dirname(path))
        elif (folder := git_folder_of(path)) and not any(
            os.path.lexists(f"{folder}/{name}") for name in ("config", "commondir")
        ):
            self._born.add(folder)
            self._made.add(folder)
        return within_any(path, self._born)


def _makes_repository(request: ExecRequest) -> bool:
    """Whether this is the installed git, at work for `git init`, `git clone` or their like."""
    if os.path.basename(request.program) != "git" or request.writable:
        return False
    above: ExecRequest | None = request
    while above is not None and os.path.basename(above.program).partition("-")[0] == "git":
        if _subcommand(above) in _MAKERS:
            return True
        above = above.parent
    return False


def _subcommand(request: ExecRequest) -> str | None:
    words = iter(request.argv[1:])
    for word in words:
        if word in _OPTIONS_WITH_VALUE:
            next(words, None)
        elif not word.startswith("-"):
            return word
    return None
