"""Which paths are protected for one job, and which of those can change through the broker."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property

from ..base.paths import ancestors, within, within_any
from ..decision.routing import Ruling
from ..model import ExecRequest, Grant
from ..sandbox import Profile
from ..sandbox.grants import granted_writable
from ..sandbox.protect.stubs import is_commondir
from ..sandbox.protected_names import (
    DEPENDENCIES,
    ENTRIES,
    SETTINGS,
    git_folder_of,
    has_protected_name,
)
from ..wire.protocol import Watch, Watched

_MAKERS = ("init", "clone", "worktree", "submodule", "submodule--helper")
_OPTIONS_WITH_VALUE = ("-c", "-C", "--git-dir", "--work-tree", "--namespace", "--super-prefix")


class Scope:
    def __init__(
        self, profile: Profile, grant: Grant | None, linked: list[str], made: set[str]
    ) -> None:
        """The session's jobs share the last two.

        `linked` has the real paths that links with protected names lead to. `made` has the git
        folders that the session has created, in which only a mount protects anything.
        """
        self._made = made
        self._profile = profile
        self._folders = profile.workspace.folders
        self.root = profile.workspace.root
        self._linked = linked
        self._granted = granted_writable([grant], profile.workspace).folders if grant else ()
        self._born: set[str] = set()
        # With a HEAD of its own, the workspace is a bare repository as soon as .git is spoiled.
        common = profile.workspace.git_common_dir
        self._heads = [f"{self.root}/HEAD"] if common and common != self.root else []

    def watched(self) -> Iterator[Watched]:
        """What makes the keeper hold all that may be protected."""
        yield from ((Watch.GUARDED, folder) for folder in self._folders)
        yield from ((Watch.NAME, f"/{name}") for name in SETTINGS)
        yield from ((Watch.ENTRY, f"/{name}") for name in ENTRIES)
        yield from ((Watch.EXEMPT, f"/{name}") for name in DEPENDENCIES)
        yield from ((Watch.PATH, path) for path in (*self._linked, *self._heads))
        yield from ((Watch.MATCH, pattern.loosely()) for pattern in self._profile.protect)

    def is_fixed(self, path: str) -> bool:
        """Whether the broker must neither read nor change it for a sandbox, whatever the answer."""
        return (
            not within_any(path, self._folders)
            or within_any(path, self._barred)
            or self._is_wished(path)
            # These two grow while a job runs.
            or within_any(path, (*self._profile.newly_hidden(), *self._profile.gained()))
        )

    def _is_wished(self, path: str) -> bool:
        return any(pattern.covers(path) for pattern in self._profile.protect)

    @cached_property
    def _barred(self) -> list[str]:
        profile = self._profile
        fixed = profile.git().fixed if profile.git else profile.read_only
        paths = (*fixed, *profile.sealed, *profile.hidden, *profile.secret, *profile.restored)
        paths += tuple(filter(is_commondir, profile.current().stubs))
        return [path for path in paths if within_any(path, self._folders)]

    def holds_mount(self, folder: str) -> bool:
        profile = self._profile.current()
        return any(within(path, folder) for path in (*profile.read_only, *profile.hidden))

    def is_mounted(self, path: str) -> bool:
        return path in self._profile.current().read_only

    def is_protected(self, path: str) -> bool:
        # As with mounts, a grant opens a path by naming it or its git folder, not a folder above.
        common = self._profile.workspace.git_common_dir or ""
        return self._is_listed(path) and not any(
            within(path, given) and (within(given, common) or self._is_listed(given))
            for given in self._granted
        )

    def _is_listed(self, path: str) -> bool:
        folder = next((folder for folder in self._folders if within(path, folder)), None)
        if folder is None:
            return False
        if self._is_wished(path) or path in self._heads:
            return True
        if has_protected_name(
            path, folder if folder == self.root else os.path.dirname(folder)
        ) and ((git_folder_of(path) or path) not in self._made):
            return True
        mounts = self._profile.git().read_only if self._profile.git else self._profile.read_only
        above = [path, *(up for up in ancestors(path) if up.startswith(f"{folder}/"))]
        return any(up in mounts or up in self._linked for up in above)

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
