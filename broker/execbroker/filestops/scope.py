"""Which paths are protected for one job, and which of those can change through the broker."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property
from glob import escape

from ..base.paths import ancestors, within, within_any
from ..base.threads import off_loop
from ..decision.routing import Ruling
from ..model import ExecRequest, Grant
from ..sandbox import gitfiles, gitnames
from ..sandbox.entries import Effect, Origin
from ..sandbox.grants import granted_paths, granted_writable
from ..sandbox.protected_names import DEPENDENCIES, HARMLESS, PARENTS, SETTINGS
from ..sandbox.table import Access, PathTable
from ..wire.protocol import Watch, Watched

_MAKERS = ("init", "clone", "worktree", "submodule", "submodule--helper")
_OPTIONS_WITH_VALUE = ("-c", "-C", "--git-dir", "--work-tree", "--namespace", "--super-prefix")


class NewRepositories:
    """What the jobs of one session have made of git folders."""

    def __init__(self) -> None:
        self.made: set[str] = set()
        self.signs: dict[str, set[str]] = {}
        """By folder, the `SIGNS` that have been allowed there, and may not be on the disk yet."""


class Scope:
    def __init__(self, table: PathTable, grant: Grant | None, new: NewRepositories) -> None:
        self.follow(table)
        self._made, self._signs = new.made, new.signs
        workspace = table.names.workspace
        self.root = workspace.root
        self.is_isolated = table.isolated
        self.common = workspace.git_common_dir or ""
        self._granted = granted_writable([grant], workspace).folders if grant else ()
        self._uncovered = granted_paths([grant], workspace) if grant else []
        self._born: set[str] = set()

    def follow(self, table: PathTable) -> None:
        """The session gets another table when a folder is opened."""
        self._table, self._folders = table, table.names.workspace.folders
        self._fixed = [each for each, origin in table.names.patterns.items() if origin < Origin.GIT]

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
        yield from ((Watch.EXEMPT, f"/{name}") for name in DEPENDENCIES)
        yield from ((Watch.GIT_FREE, glob) for glob in gitnames.FREE)
        yield from ((Watch.GIT_SIGN, f"/{name}") for name in gitnames.SIGNS)
        yield from ((Watch.MATCH, f"*{escape(name)}") for name in self._hooks_names)
        names, guarded = self._table.names, self._table.latest.paths(Effect.GUARD, Effect.RESTORE)
        yield from ((Watch.PATH, path) for path in (*guarded, names.head) if path)
        yield from ((Watch.MATCH, pattern.loosely()) for pattern in names.patterns)
        yield from ((Watch.WAY, way.loosely()) for each in self._fixed for way in each.ways())
        yield from ((Watch.WAY, escape(folder)) for folder in self._ways())
        if self.hidden_folders():  # These are the locks that githidden.py may refuse.
            yield from ((Watch.MATCH, lock) for lock in ("*/index.lock", "*/next-index-*.lock"))

    def hidden_folders(self) -> list[str]:
        """Those in the workspace, where git may track files."""
        mounts = (path for path, how in self._table.latest.layout.items() if how is Access.HIDDEN)
        inside = (path for path in mounts if self.is_guarded(path) and path not in self._uncovered)
        return list(filter(os.path.isdir, inside))

    def is_fixed(self, path: str) -> bool:
        """Whether the broker must neither read nor change it for a sandbox, whatever the answer."""
        if not within_any(path, self._folders):
            return True
        entry = self._table.latest.lookup(path).closed_by
        return entry is not None and not entry.answer_lifts

    def is_way(self, path: str) -> bool:
        """Whether it leads to what `paths.protect` names, so that it must not become a link."""
        is_way = path in self._ways() or any(pattern.is_way(path) for pattern in self._fixed)
        return is_way and not self.is_granted(path)

    def _ways(self) -> set[str]:
        folders = {up for each in self._fixed for up in (each.folder, *ancestors(each.folder))}
        return set(filter(self.is_guarded, folders))

    def holds_mount(self, folder: str) -> bool:
        closed = self._table.latest.select(Effect.PROTECT, Effect.HIDE)
        return any(within(entry.path, folder) for entry in closed)

    def has_only_gits_entries(self, folder: str) -> bool:
        """Whether the table has nothing there but what git's own files name."""
        inside = (each for each in self._table.latest.entries if within(each.path, folder))
        return all(entry.origin is Origin.GIT for entry in inside)

    def gains_protection(self, source: str, target: str) -> bool:
        """Whether git's config names a path in `target` whose like in `source` is unprotected."""
        named = [each.path for each in self._table.latest.entries if within(each.path, target)]
        for name in self._hooks_names:
            starts = filter(target.endswith, ancestors(name))
            named += (target + name.removeprefix(start) for start in starts)
        return not all(self.is_protected(source + path.removeprefix(target)) for path in named)

    def can_write(self, path: str) -> bool:
        """Whether it lies in one of the machine's folders that this job can write."""
        return within_any(path, (*self._table.writable, *self._granted))

    def is_mounted(self, path: str) -> bool:
        return self._table.latest.layout.get(path) is Access.READ

    def is_guarded(self, path: str) -> bool:
        return within_any(path, self._folders)

    def is_unguarded(self, path: str) -> bool:
        """Whether a sandbox writes the machine's own file there with no review, as in TMPDIR."""
        status = self._table.latest.lookup(path)
        return status.access is Access.WRITE and not self.is_guarded(path)

    def has_entry(self, path: str) -> bool:
        """Whether more than its name protects it."""
        return self._table.latest.lookup(path).listed_by is not None

    def is_protected(self, path: str) -> bool:
        return self._is_listed(path) and not self.is_granted(path)

    def is_granted(self, path: str) -> bool:
        # As with mounts, a grant opens a path by naming it or its git folder, not a folder above.
        return any(
            within(path, given) and (within(given, self.common) or self._is_listed(given))
            for given in self._granted
        )

    def _is_listed(self, path: str) -> bool:
        if not self.is_guarded(path):
            return False
        if self._table.latest.lookup(path).protected_by or self._is_hooks_name(path):
            return True
        above, name = os.path.split(path)
        if gitnames.is_index(name):
            return self.git_folder_of(path) == above
        return self.completes_git_folder(path)

    def completes_git_folder(self, path: str) -> bool:
        """Whether creating `path` would turn the folder above it into a git folder."""
        folder, name = os.path.split(path)
        if not gitnames.is_sign(path) or gitnames.is_git_folder(folder, gitnames.names_in(folder)):
            return False
        coming = self._signs.get(folder, ())
        return gitnames.is_git_folder(folder, gitnames.names_in(folder, name, *coming))

    def expect_sign(self, path: str) -> None:
        """Two calls that are held at once could otherwise complete a git folder between them."""
        folder, name = os.path.split(path)
        has = gitnames.names_in(folder)
        coming = {each for each in self._signs.get(folder, ()) if not has(each)}
        self._signs[folder] = coming
        if not (gitnames.is_git_folder(folder, has) or self.completes_git_folder(path)):
            coming.add(name)

    @cached_property
    def user_config(self) -> gitfiles.Config:
        return gitfiles.read_with_includes(gitfiles.user_config_files())

    @cached_property
    def _hooks_names(self) -> list[str]:
        """A relative `core.hooksPath` in the user's own config holds for each new repository."""
        paths = map(os.path.normpath, gitfiles.paths_in(self.user_config, "core.hookspath"))
        names = [path.rpartition("../")[2] for path in paths if not os.path.isabs(path)]
        return [f"/{name}" for name in names if name.partition("/")[0] not in (".", "..", ".git")]

    def _is_hooks_name(self, path: str) -> bool:
        return any(f"{name}/" in f"{path.removeprefix(self.root)}/" for name in self._hooks_names)

    def git_folder_of(self, path: str) -> str | None:
        top = next((folder for folder in self._folders if within(path, folder)), path)
        found = gitnames.locate(path, top)
        return found[0] if found else None

    def note_made(self, git_folder: str) -> None:
        self._made.add(_identity(git_folder))

    def follow_config(self, path: str) -> bool:
        """Protect the hooks and includes that a changed file names, if it is such a config."""
        tree, _, name = path.rpartition("/.git/")
        keys = ("core.hookspath", "include.path", "includeif.path")
        if name in gitnames.CONFIGS and gitfiles.paths_in(gitfiles.read_config(path), *keys):
            self._table.follow_config(tree)
            return True
        return False

    def is_made(self, git_folder: str) -> bool:
        return _identity(git_folder) in self._made

    def may_remove(self, git_folder: str, name: str) -> bool:
        """Whether a file there can go unasked. The user's own hooks and config cannot."""
        return gitnames.is_free(name) or not gitnames.is_setting(name) or self.is_made(git_folder)

    def counterpart(self, path: str) -> str | None:
        """For a path in a tree that this job has begun, its like in the workspace, if protected."""
        paths = (self.root + path.removeprefix(tree) for tree in self._born if within(path, tree))
        kept = (each for each in paths if self.is_protected(each) and not self.is_fixed(each))
        return next((each for each in kept if each != path), None)

    def _is_found(self, path: str) -> bool:
        """Whether it is protected because a repository's config names it."""
        entry = self._table.latest.lookup(path).listed_by
        return self._is_hooks_name(path) or (entry is not None and entry.origin is Origin.GIT)

    def is_being_made(self, path: str, ruling: Ruling | None) -> bool:
        """Whether git checks this out into a repository or worktree that this job has begun.

        Git's own files never count, since `--template` and `--config` choose what they hold.
        """
        if ruling is None or not _makes_repository(ruling.request):
            return False
        if os.path.basename(path) == ".git":
            if not os.path.lexists(path):
                self._born.add(os.path.dirname(path))
            return False
        is_gits = self._is_found(path) or self.git_folder_of(path)
        return within_any(path, self._born) and not is_gits and path[-5:].lower() != "/.git"


def _identity(folder: str) -> str:
    """Another folder that is moved to the same path has another inode."""
    try:
        return f"{os.lstat(folder).st_ino} {folder}"
    except OSError:
        return folder


def _makes_repository(request: ExecRequest) -> bool:
    """Whether this is the installed git, at work for `git init`, `git clone` or their like."""
    if os.path.basename(request.program) != "git" or request.writable:
        return False
    above: ExecRequest | None = request
    while above is not None and os.path.basename(above.program).partition("-")[0] == "git":
        if subcommand_of(above) in _MAKERS:
            return True
        above = above.parent
    return False


def git_above(request: ExecRequest | None, subcommand: str) -> ExecRequest | None:
    """The nearest `git SUBCOMMAND` that this exec is, or descends from."""
    while request is not None:
        if os.path.basename(request.program) == "git" and subcommand_of(request) == subcommand:
            break
        request = request.parent
    return request


def subcommand_of(request: ExecRequest) -> str | None:
    words = iter(request.argv[1:])
    for word in words:
        if word in _OPTIONS_WITH_VALUE:
            next(words, None)
        elif not word.startswith("-"):
            return word
    return None
