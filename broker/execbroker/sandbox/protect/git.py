"""The files by which a repository tells git what to run outside the sandbox."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice

from ...base.content import LARGEST
from ...base.paths import within, within_any
from ...base.text import quote
from ...errors import SandboxError
from ..entries import Effect, Entry, Origin
from ..gitfiles import (
    SMALL,
    Config,
    configured_tree,
    git_dir_of,
    hash_width,
    is_repository,
    is_set,
    paths_in,
    read_config,
    read_pointer,
    read_start,
    read_with_includes,
    user_config_files,
)
from ..gitindex import gitlinks
from ..gitnames import CONFIGS
from ..workspace import Workspace
from .githooks import hooks_to_open
from .protection import Protection
from .stubs import is_stub

_MOST_FOR_A_QUICK_LOOK = 400  # files, which take about a millisecond
_INTERNAL = ("objects", "refs", "logs", "lfs", "modules", "worktrees")
# The start of a session must not get slower as the workspace grows.
_MOST_ENTRIES = 1000
_MOST_IN_ONE_FOLDER = 200
_DEEPEST = 3
_PACKAGES = ("node_modules", "site-packages")
_MOST_OF_AN_INDEX = 16 << 20  # bytes
_MOST_GITLINKS = 200

_Stamp = tuple[int, ...] | None


class GitProtection:
    """What to protect in the workspace's repository, its worktrees and its submodules.

    Nested repositories are found along the way.

    Paths are only ever added, so a sandbox gains nothing by editing `.gitmodules`.
    """

    def __init__(self, workspace: Workspace, protection: Protection) -> None:
        self._workspace = workspace
        self._lock = threading.Lock()
        self._followed: frozenset[str] = frozenset()
        protection = protection.on_behalf_of(Origin.GIT)
        self._walk = _Walk(workspace, protection, None).run()
        # A repository that the session itself creates gets no mounts, since behind the shell gate
        # they would close it to `git config`.
        self._with_git = bool(self._walk.configs)
        nested = [*_trees_near(workspace.root), *_gitlinks(self._walk.git_dirs)]
        for tree in dict.fromkeys(nested):
            if tree not in self._walk.git_dirs:
                _protect_nested(tree, protection)
        self._entries = tuple(protection.entries)

    def follow(self, tree: str) -> None:
        """Protect the hooks and includes that a new config of this working tree names."""
        self._followed |= {tree}

    def set_writable(self, folders: tuple[str, ...]) -> None:
        with self._lock:
            self._walk.protection.writable = folders
            self._walk.stamps = {"/": ()}  # No file has this stamp, so the walk is due.

    def current(self) -> tuple[Entry, ...]:
        """Walk the repository again if any file that the last walk read has changed."""
        with self._lock:
            last, followed = self._walk, self._followed
            if followed != last.followed or any(map(_has_changed, last.stamps.items())):
                walk = _Walk(self._workspace, last.protection.copy(), set(last.configs))
                walk.run(self._with_git, followed)
                # In this order, `if_unchanged` never pairs new stamps with old entries.
                self._entries = tuple(walk.protection.entries)
                self._walk = walk
            return self._entries

    def if_unchanged(self) -> tuple[Entry, ...] | None:
        if self._followed != self._walk.followed:
            return None
        stamps = self._walk.stamps
        is_doubtful = len(stamps) > _MOST_FOR_A_QUICK_LOOK or any(map(_has_changed, stamps.items()))
        return None if is_doubtful else self._entries


def _trees_near(root: str) -> Iterator[str]:
    """The working trees of the repositories near the top of the workspace."""
    left, folders = _MOST_ENTRIES, deque([(root, 0)])
    while folders and left > 0:
        folder, depth = folders.popleft()
        if depth and os.access(f"{folder}/.git", os.F_OK):
            yield folder
        if depth == _DEEPEST:
            left -= 1
            continue
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _MOST_IN_ONE_FOLDER):
                left -= 1
                is_wanted = entry.name not in _PACKAGES and not entry.name.startswith(".")
                if is_wanted and entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, depth + 1))


def _gitlinks(git_dirs: Mapping[str, str]) -> Iterator[str]:
    """The working trees that `git status` enters from the first of these, at any depth."""
    pending, left = list(islice(git_dirs.items(), 1)), _MOST_GITLINKS
    while pending:
        tree, git_dir = pending.pop()
        index = read_start(f"{git_dir}/index", _MOST_OF_AN_INDEX)
        for name in gitlinks(index, partial(hash_width, git_dir))[:left]:
            left -= 1
            is_real = os.path.realpath(inner := f"{tree}/{name}") == inner
            if is_real and (found := git_dirs.get(inner) or git_dir_of(inner)):
                yield inner
                pending.append((inner, found))


def _protect_nested(tree: str, protection: Protection) -> None:
    """Protect a repository that is no submodule. It gets no stubs, and it can be moved."""

    def keep(path: str) -> None:
        real = os.path.realpath(path)
        if protection.exposed(real) and not within(tree, real):
            effect = Effect.PROTECT if os.path.exists(real) else Effect.GUARD
            protection.add(Entry(real, effect, Origin.GIT, loose=True))

    if (git_dir := git_dir_of(tree)) is None or not _is_git_dir(git_dir):
        return
    config = read_with_includes([f"{git_dir}/config"], keep, SMALL)
    if os.path.exists(hooks := f"{git_dir}/hooks"):
        keep(hooks)
        _show_hooks(hooks, protection)
    for name in paths_in(config, "core.hookspath"):
        keep(os.path.join(tree, name))
        _show_hooks(os.path.join(tree, name), protection)


def _show_hooks(folder: str, protection: Protection) -> None:
    for hook in hooks_to_open(folder, protection.writable):
        protection.add(Entry(hook, Effect.SHOW, Origin.TOOL, why="a git hook"))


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

    def __init__(
        self, workspace: Workspace, protection: Protection, known: Container[str] | None
    ) -> None:
        self.workspace = workspace
        self.protection = protection
        self.known = known
        self.stamps: dict[str, _Stamp] = {}
        self.trees: set[str] = set()
        self.git_dirs: dict[str, str] = {}
        """The git folder of each working tree, beginning with the workspace's."""
        self.configs: dict[str, Config] = {}
        self.user_config: Config = {}
        self.followed: frozenset[str] = frozenset()

    def run(self, with_git: bool = True, followed: frozenset[str] = frozenset()) -> _Walk:
        self.followed = followed
        for tree in followed:
            self.named_by_config(tree)
        root = self.workspace.root
        if not with_git:
            return self
        self.user_config = read_with_includes(user_config_files(), self.reserve)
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
        if "core.worktree" in read_config(self.watch(f"{git_dir}/config"), SMALL):
            return False
        signs = [f"{git_dir}/commondir", f"{git_dir}/index"]
        return not any(os.path.lexists(self.watch(sign)) for sign in signs)

    def reserve(self, config_file: str) -> None:
        self.protection.reserve(self.watch(config_file), b"")

    def named_by_config(self, tree: str) -> None:
        own = [self.watch(f"{tree}/.git/{name}") for name in CONFIGS]
        config = read_with_includes(own, lambda file: None if file in own else self.reserve(file))
        for name in paths_in(config, "core.hookspath"):
            self.hooks(tree, name)

    def hooks(self, tree: str, name: str) -> None:
        hooks = os.path.join(tree, name)
        if os.path.realpath(hooks) != tree:  # or there would be nothing left to work on
            self.protection.reserve_folder(self.watch(hooks))
            _show_hooks(hooks, self.protection)

    def config(self, path: str, common: str) -> None:
        """Protect a config file and those that it includes."""
        # Nobody has reviewed the config in a folder that is not yet a repository.
        size = LARGEST if is_repository(common) else SMALL
        for key, values in read_with_includes([path], self.reserve, size).items():
            self.configs[common].setdefault(key, []).extend(values)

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
        self.git_dirs[tree] = git_dir
        configs = {"": self.user_config}
        for folder in (git_dir, read_pointer(f"{git_dir}/commondir") or git_dir):
            if _is_git_dir(folder):
                configs[folder] = self.repository(folder)
        for config in configs.values():
            for name in paths_in(config, "core.hookspath"):
                self.hooks(tree, name)
            for name in config.get("core.hookspath", []):
                if name.startswith(":(optional)"):  # To an older git, that is part of the name.
                    guarded = os.path.realpath(os.path.join(tree, name))
                    self.protection.add(Entry(guarded, Effect.GUARD, Origin.GIT))
        modules = read_config(self.watch(f"{tree}/.gitmodules"), SMALL)
        for name in modules.get("submodule.path", []):
            self.tree(os.path.realpath(os.path.join(tree, name)))

    def repository(self, common: str) -> Config:
        if common in self.configs:
            return self.configs[common]
        config = self.configs[common] = {}
        self.config(f"{common}/config", common)
        self.protection.reserve_folder(self.watch(f"{common}/hooks"))
        _show_hooks(f"{common}/hooks", self.protection)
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
                self.config(own, common)
        for git_dir in worktrees:
            self.protection.keep(self.watch(f"{git_dir}/commondir"))
            self.protection.keep(self.watch(f"{git_dir}/gitdir"))
            if entry := read_pointer(f"{git_dir}/gitdir"):
                from .gitoutside import is_worktree_of

                self.tree(os.path.dirname(entry))
                # `git gc` drops a worktree whose `.git` it cannot see.
                is_outside = not within_any(entry, self.protection.writable)
                if is_outside and is_worktree_of(self.watch(entry), git_dir):
                    self.protection.add(Entry(entry, Effect.SHOW, Origin.GIT, why="a worktree"))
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
