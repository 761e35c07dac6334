"""The project of a workspace: a repository with all its worktrees, or else the folder alone.

A submodule is a project of its own, and so is a subfolder that is named as the workspace.
"""

from __future__ import annotations

import os
from contextlib import suppress

from msgspec import Struct

from ..base import locations
from ..base.identity import birth_of, identity_of
from ..base.paths import within
from .gitfiles import configured_tree, git_dir_of, is_repository, read_pointer, read_start
from .workspace import common_dir


class Project(Struct, frozen=True):
    root: str
    """The main worktree, the bare repository, or the folder that has no repository."""
    git: str | None
    """The git folder that the worktrees share."""
    key: str
    """A file name that lasts as long as the project. A later one at its path gets another."""

    @classmethod
    def at(cls, root: str, git: str | None = None) -> Project:
        identity = identity_of(folder := git or root)
        if git and not identity:  # NFS, for one, has no times of birth.
            with suppress(OSError):  # Git writes this file only when it makes the repository.
                identity = str(os.stat(f"{git}/description").st_mtime_ns)
        return cls(root, git, locations.path_key(f"{folder}\0{identity}", 32))

    def worktrees(self) -> list[str]:
        """The workspaces that belong to it now, beginning with `root`."""
        trees = [self.root]
        with suppress(OSError):
            for name in sorted(os.listdir(f"{self.git}/worktrees")) if self.git else ():
                if entry := read_pointer(f"{self.git}/worktrees/{name}/gitdir"):
                    trees.append(os.path.dirname(entry))
        return [tree for tree in dict.fromkeys(trees) if project_of(tree) == self]

    def could_have_stored(self, workspace: str, time: int) -> bool:
        """Whether what was stored for one of its workspaces at this time, in ns, is its own.

        A folder that `git init` has made a repository since is still the same project.
        """
        if birth_of(workspace) > time:
            return False
        if self.git is None or birth_of(self.git) <= time:
            return True
        return b"\tclone: " not in read_start(f"{self.git}/logs/HEAD", 4096).partition(b"\n")[0]


def project_of(workspace: str) -> Project:
    """The project of the workspace with this real path."""
    if (git := _shared_git_folder(workspace)) is None:
        return Project.at(workspace)
    above, name = os.path.split(git)
    if name == ".git":
        return Project.at(above, git)
    tree = configured_tree(git)
    return Project.at(tree if tree and _shared_git_folder(tree) == git else git, git)


def _shared_git_folder(root: str) -> str | None:
    """A sandbox can write `.git`, so a folder joins only a repository that names it in turn."""
    if (common := common_dir(root)) is None:
        return root if is_repository(root) else None
    if common == f"{root}/.git":
        return common
    if within(common, root):  # The sandbox could have written both ends of this link.
        return None
    # A repository goes on naming a worktree that was deleted, and another folder may take its path.
    own = git_dir_of(root)
    names = ("config",) if own == common else ("gitdir", "commondir")
    try:
        named = max(os.stat(f"{own}/{name}").st_ctime_ns for name in names)
    except OSError:
        return None
    return common if max(birth_of(root), birth_of(f"{root}/.git")) <= named else None
