"""The files by which a repository tells git what to run outside the sandbox."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import islice

from ...base.paths import homes, within_any
from ...base.text import quote
from ...errors import SandboxError
from ..entries import Effect, Entry, Origin
from ..gitfiles import (
    Config,
    configured_tree,
    git_dir_of,
    is_repository,
    is_set,
    read_config,
    read_pointer,
)
from ..protected_names import DEPENDENCIES
from ..workspace import Workspace
from .protection import Protection
from .stubs import is_stub

_MAX_INCLUDE_DEPTH = 10  # git's own limit
_MOST_FOR_A_QUICK_LOOK = 400  # files, which take about a millisecond
_INTERNAL = ("objects", "refs", "logs", "lfs", "modules", "worktrees")
# The start of a session must not get slower as the workspace grows.
_MOST_ENTRIES = 1000
_MOST_IN_ONE_FOLDER = 200
_DEEPEST = 3

_Stamp = tuple[int, ...] | None


class GitProtection:
    """What to protect in the workspace's repository, its worktrees and its submodules.

    Nested repositories are found along the way.

    Paths are only ever added, so a sandbox gains nothing by editing `.gitmodules`.
    """

    def __init__(self, workspace: Workspace, protection: Protection) -> None:
        self._root = workspace.root
        self._lock = threading.Lock()
        protection = protection.on_behalf_of(Origin.GIT)
        self._walk = _Walk(protection, None).run(self._root)
        # A repository that the session itself creates gets no mounts, since behind the shell gate
        # they would close it to `git config`.
        self._with_git = bool(self._walk.configs)
        for path in filter(protection.exposed, _nested_git_files(self._root)):
            protection.add(Entry(path, Effect.PROTECT, Origin.GIT, loose=True))
        self._entries = tuple(protection.entries)

    def current(self) -> tuple[Entry, ...]:
        """Walk the repository again if any file that the last walk read has changed."""
        with self._lock:
            last = self._walk
            if any(map(_has_changed, last.stamps.items())):
                walk = _Walk(last.protection.copy(), set(last.configs))
                walk.run(self._root, self._with_git)
                # In this order, `if_unchanged` never pairs new stamps with old entries.
                self._entries = tuple(walk.protection.entries)
                self._walk = walk
            return self._entries

    def if_unchanged(self) -> tuple[Entry, ...] | None:
        stamps = self._walk.stamps
        is_doubtful = len(stamps) > _MOST_FOR_A_QUICK_LOOK or any(map(_has_changed, stamps.items()))
        return None if is_doubtful else self._entries


def _nested_git_files(root: str) -> Iterator[str]:
    """The config and hooks of the repositories near the top of the workspace."""
    left, folders = _MOST_ENTRIES, deque([(root, 0)])
    while folders and left > 0:
        folder, depth = folders.popleft()
        for path in (f"{folder}/.git/config", f"{folder}/.git/hooks") if depth else ():
            if os.path.exists(path) and os.path.realpath(path) == path:
                yield path
        if depth == _DEEPEST:
            left -= 1
            continue
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _MOST_IN_ONE_FOLDER):
                left -= 1
                is_wanted = entry.name not in DEPENDENCIES and not entry.name.startswith(".")
                if is_wanted and entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, depth + 1))


def _has_changed(seen: tuple[str, _Stamp]) -> bool:
    path, stamp = seen
    # Most of the paths are missing, which `access` tells without the cost of an exception.
    may_exist = stamp is not None or os.access(path, os.F_OK, follow_symlinks=False)
    return may_exist and _stamp(path) != stamp


def _stamp(path: str) -> _Stamp:
    """A value that changes with a file's text or a folder's entries."""
    try:
        status = os.stat(path)
    except OSError:
        with suppress(OSError):
            return (os.lstat(path).st_ctime_ns,)  # It is a link that leads nowhere yet.
        return None
    if is_stub(status):
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size, status.st_nlink


def _subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SandboxError(f"cannot protect {quote(folder)}: {error.strerror}") from None


def _is_git_dir(folder: str) -> bool:
    # A sandbox can delete HEAD to disguise a repository, but it cannot delete `config`.
    return os.path.isfile(f"{folder}/config") or is_repository(folder)


class _Walk:
    """One pass over the repository. `known` has the git folders of the previous pass, if any."""

    def __init__(self, protection: Protection, known: Container[str] | None) -> None:
        self.protection = protection
        self.known = known
        self.stamps: dict[str, _Stamp] = {}
        self.included: set[str] = set()
        self.trees: set[str] = set()
        self.configs: dict[str, Config] = {}
        self.user_config: Config = {}

    def run(self, root: str, with_git: bool = True) -> _Walk:
        if not with_git:
            return self
        files = ["/etc/gitconfig", os.environ.get("GIT_CONFIG_GLOBAL", "")]
        files += [os.path.join(os.environ.get("XDG_CONFIG_HOME", ""), "git/config")]
        files += [
            f"{home}/{name}" for home in homes() for name in (".gitconfig", ".config/git/config")
        ]
        for file in filter(os.path.isabs, files):
            self.config(file, self.user_config)
        self.tree(root)
        if is_repository(root):
            self.repository(root)
        return self

    def watch(self, path: str) -> str:
        """Call this before reading `path`, so that a change during the walk is noticed."""
        if path not in self.stamps:
            self.stamps[path] = _stamp(path)
        return path

    def being_cloned(self, git_dir: str) -> bool:
        """Whether git is still setting up a new git folder, which protecting it would break.

        Git's last step for a submodule is to set `core.worktree`. Other repositories end with
        an index, and a worktree has a `commondir`.
        """
        if self.known is None or git_dir in self.known:
            return False
        if "core.worktree" in read_config(self.watch(f"{git_dir}/config")):
            return False
        signs = [f"{git_dir}/commondir", f"{git_dir}/index"]
        return not any(os.path.lexists(self.watch(sign)) for sign in signs)

    def config(self, path: str, merged: Config, depth: int = 0) -> None:
        """Protect a config file and those that it includes, whatever the condition."""
        self.protection.reserve(path, b"")
        config = read_config(self.watch(path))
        for key, values in config.items():
            merged.setdefault(key, []).extend(values)
        for name in config.get("include.path", []) + config.get("includeif.path", []):
            included = os.path.join(os.path.dirname(path), os.path.expanduser(name))
            real = os.path.realpath(included)
            if (
                name
                and depth < _MAX_INCLUDE_DEPTH
                and not (real in self.included or os.path.isdir(real))
            ):
                self.included.add(real)
                self.config(included, merged, depth + 1)

    def tree(self, tree: str) -> None:
        if tree in self.trees or not within_any(tree, self.protection.writable):
            return
        self.trees.add(tree)
        for folder in (tree, f"{tree}/.git"):
            ours = os.path.isdir(folder) and os.stat(folder).st_uid == os.getuid()
            if ours and not os.access(folder, os.X_OK):  # the sandbox could open it up again
                raise SandboxError(f"cannot protect {quote(folder)}: run `chmod u+rwx` on it")
        if not os.path.isdir(f"{tree}/.git"):  # a git folder changes with every commit
            self.watch(f"{tree}/.git")
        git_dir = git_dir_of(tree)
        if git_dir is None or self.being_cloned(git_dir):
            return
        if os.path.isdir(f"{tree}/.git"):
            self.protection.keep_links(f"{tree}/.git")
        else:
            self.protection.keep(f"{tree}/.git")
        configs = [self.user_config]
        for folder in (git_dir, read_pointer(f"{git_dir}/commondir") or git_dir):
            if _is_git_dir(folder):
                configs.append(self.repository(folder))
        for name in [name for config in configs for name in config.get("core.hookspath", [])]:
            hooks = os.path.join(tree, os.path.expanduser(name))
            if os.path.realpath(hooks) != tree:  # or there would be nothing left to work on
                self.protection.reserve_folder(self.watch(hooks))
        for name in read_config(self.watch(f"{tree}/.gitmodules")).get("submodule.path", []):
            self.tree(os.path.realpath(os.path.join(tree, name)))

    def repository(self, common: str) -> Config:
        if common in self.configs:
            return self.configs[common]
        config = self.configs[common] = {}
        self.config(f"{common}/config", config)
        self.protection.reserve_folder(self.watch(f"{common}/hooks"))
        # In any git folder, `commondir` names the place to take config and hooks from. One that
        # names the folder itself is harmless, except that git then ignores these two settings.
        if "core.worktree" in config or is_set(config, "core.bare"):
            self.protection.forbid(f"{common}/commondir")
        else:
            self.protection.reserve(f"{common}/commondir", b"./\n")
        worktrees = _subfolders(self.watch(f"{common}/worktrees"))
        for git_dir in (common, *worktrees):
            own = f"{git_dir}/config.worktree"
            if is_set(config, "extensions.worktreeconfig") or os.path.lexists(own):
                self.config(own, config)
        for git_dir in worktrees:
            self.protection.keep(self.watch(f"{git_dir}/commondir"))
            self.protection.keep(self.watch(f"{git_dir}/gitdir"))
            if entry := read_pointer(f"{git_dir}/gitdir"):
                self.tree(os.path.dirname(entry))
        self.submodules([f"{git_dir}/modules" for git_dir in (common, *worktrees)])
        return config

    def submodules(self, folders: list[str]) -> None:
        while folders:
            parent = folders.pop()
            in_git_dir = parent in self.configs
            for folder in _subfolders(parent if in_git_dir else self.watch(parent)):
                if in_git_dir and os.path.basename(folder) in _INTERNAL:
                    continue
                if _is_git_dir(folder):
                    if self.being_cloned(folder):
                        continue
                    self.repository(folder)
                    if tree := configured_tree(folder):
                        self.tree(tree)
                folders.append(folder)  # a submodule's name may hold slashes
