"""The files by which a repository tells git, on the host, what to run."""

from __future__ import annotations

import os

from ..base.paths import homes, within_any
from ..base.text import quote
from ..errors import SandboxError
from .gitfiles import (
    Config,
    configured_tree,
    git_dir_of,
    is_repository,
    is_set,
    read_config,
    read_pointer,
)
from .protection import Protection
from .workspace import Workspace

_MAX_INCLUDE_DEPTH = 10  # git's own limit
_INTERNAL = ("objects", "refs", "logs", "lfs", "modules", "worktrees")


def protect_git(workspace: Workspace, protection: Protection) -> None:
    """Cover the workspace's repository, its worktrees and its submodules."""
    walk = _Walk(protection)
    walk.tree(workspace.root)
    if is_repository(workspace.root):
        walk.repository(workspace.root)


def _subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SandboxError(f"cannot protect {quote(folder)}: {error.strerror}") from None


def _is_git_dir(folder: str) -> bool:
    # A sandbox can delete HEAD, in the hope that the next one protects nothing. Not so `config`.
    return os.path.isfile(f"{folder}/config") or is_repository(folder)


class _Walk:
    def __init__(self, protection: Protection) -> None:
        self.protection = protection
        self.trees: set[str] = set()
        self.configs: dict[str, Config] = {}
        self.user_config: Config = {}
        files = ["/etc/gitconfig", os.environ.get("GIT_CONFIG_GLOBAL", "")]
        files += [os.path.join(os.environ.get("XDG_CONFIG_HOME", ""), "git/config")]
        files += [
            f"{home}/{name}" for home in homes() for name in (".gitconfig", ".config/git/config")
        ]
        for file in filter(os.path.isabs, files):
            self.config(file, self.user_config)

    def config(self, path: str, merged: Config, depth: int = 0) -> None:
        """Protect a config file and those that it includes, whatever the condition."""
        self.protection.reserve(path, "")
        config = read_config(path)
        for key, values in config.items():
            merged.setdefault(key, []).extend(values)
        for name in config.get("include.path", []) + config.get("includeif.path", []):
            included = os.path.join(os.path.dirname(path), os.path.expanduser(name))
            seen = os.path.realpath(included) in self.protection.read_only
            if name and depth < _MAX_INCLUDE_DEPTH and not seen and not os.path.isdir(included):
                self.config(included, merged, depth + 1)

    def tree(self, tree: str) -> None:
        if tree in self.trees or not within_any(tree, self.protection.writable):
            return
        self.trees.add(tree)
        for folder in (tree, f"{tree}/.git"):
            ours = os.path.isdir(folder) and os.stat(folder).st_uid == os.getuid()
            if ours and not os.access(folder, os.X_OK):  # the sandbox could open it up again
                raise SandboxError(f"cannot protect {quote(folder)}: run `chmod u+rwx` on it")
        git_dir = git_dir_of(tree)
        if git_dir is None:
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
                self.protection.reserve_folder(hooks)
        for name in read_config(f"{tree}/.gitmodules").get("submodule.path", []):
            self.tree(os.path.realpath(os.path.join(tree, name)))

    def repository(self, common: str) -> Config:
        if common in self.configs:
            return self.configs[common]
        config = self.configs[common] = {}
        self.config(f"{common}/config", config)
        self.protection.reserve_folder(f"{common}/hooks")
        # In any git folder, `commondir` names the place to take config and hooks from. One that
        # names the folder itself is harmless, except that git then ignores these two settings.
        if "core.worktree" in config or is_set(config, "core.bare"):
            self.protection.forbid(f"{common}/commondir")
        else:
            self.protection.reserve(f"{common}/commondir", "./\n")
        worktrees = _subfolders(f"{common}/worktrees")
        for git_dir in (common, *worktrees):
            own = f"{git_dir}/config.worktree"
            if is_set(config, "extensions.worktreeconfig") or os.path.lexists(own):
                self.config(own, config)
        for git_dir in worktrees:
            self.protection.keep(f"{git_dir}/commondir")
            self.protection.keep(f"{git_dir}/gitdir")
            if entry := read_pointer(f"{git_dir}/gitdir"):
                self.tree(os.path.dirname(entry))
        self.submodules([f"{git_dir}/modules" for git_dir in (common, *worktrees)])
        return config

    def submodules(self, folders: list[str]) -> None:
        while folders:
            for folder in _subfolders(folders.pop()):
                if (
                    os.path.basename(folder) in _INTERNAL
                    and os.path.dirname(folder) in self.configs
                ):
                    continue
                folders.append(folder)  # a submodule's name may hold slashes
                if _is_git_dir(folder):
                    self.repository(folder)
                    if tree := configured_tree(folder):
                        self.tree(tree)
