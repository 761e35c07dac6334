"""Finding the folder that the sandbox may write."""

from __future__ import annotations

import os

from msgspec import Struct

from ..base.paths import ancestors, homes, within, within_any
from ..base.text import quote
from ..errors import SandboxError
from .gitfiles import configured_tree, git_dir_of, is_repository, read_pointer
from .scratch import session_folders

_FIX = "change to the project's folder, or name it with --workspace"


class Workspace(Struct, frozen=True):
    root: str
    # Where commits go: `root/.git`, or the folder that a worktree or submodule keeps elsewhere.
    git_common_dir: str | None = None
    # Further writable paths, from the settings or `--write`.
    extra: tuple[str, ...] = ()
    # Further readable paths, from the settings or `--read`.
    read: tuple[str, ...] = ()
    # These paths as the user has spelled them, which may be through links.
    spelled: tuple[str, ...] = ()

    @property
    def folders(self) -> tuple[str, ...]:
        """What must be writable."""
        common = self.git_common_dir
        apart = (common,) if common and not within(common, self.root) else ()
        return (self.root, *apart, *self.extra)


def find_workspace(
    explicit: str | os.PathLike[str] | None = None, start: str | os.PathLike[str] | None = None
) -> Workspace:
    """The folder named, else the repository around `start`, else `start` itself."""
    try:
        given = os.fspath(explicit) if explicit is not None else "."
        named = os.path.join(start or "", given)
        root = os.path.realpath(named)
    except FileNotFoundError:
        raise SandboxError(f"the current folder has been deleted: {_FIX}") from None
    except ValueError:
        raise SandboxError("the workspace's name holds a NUL character") from None
    if not given or not os.path.isdir(root):
        raise SandboxError(f"the workspace {quote(given and root)} is not a folder: {_FIX}")
    if why := too_wide(root):
        raise SandboxError(f"{quote(root)} cannot be the workspace, as it {why}: {_FIX}")
    if explicit is None:
        root = _enclosing_repository(root) or root
    return Workspace(root, common_dir(root))


def too_wide(folder: str) -> str | None:
    if folder == "/":
        return "is the whole file system"
    for home in homes():
        if within(home, folder):
            return "is your home folder" if home == folder else "holds your home folder"
    shared = os.path.realpath("/tmp")
    if within(shared, folder) or within_any(folder, session_folders()):
        return "holds other sessions' files"
    if folder in ("/dev", "/run") or within(folder, "/proc") or within(folder, "/sys"):
        return "belongs to the system"
    return None


def _enclosing_repository(start: str) -> str | None:
    owners = (os.getuid(), os.stat(start).st_uid)
    for folder in (start, *ancestors(start)):
        try:
            owner = os.lstat(f"{folder}/.git").st_uid
        except OSError:
            continue
        # Neither a home kept in git nor a stranger's `.git` in a shared folder is the project.
        return folder if owner in owners and not too_wide(folder) else None
    return None


def common_dir(root: str) -> str | None:
    """The repository's folder. One outside `root` counts only if it points back at `root`.

    An earlier sandbox could have written `.git`, but not the link back from a folder beyond it.
    """
    git_dir = git_dir_of(root)
    if git_dir is None:
        return None
    worktrees = os.path.dirname(git_dir)
    common = os.path.dirname(worktrees)
    if not (
        os.path.basename(worktrees) == "worktrees"
        and read_pointer(f"{git_dir}/gitdir") == f"{root}/.git"
        and read_pointer(f"{git_dir}/commondir") == common
    ):
        common = git_dir
        if not within(git_dir, root) and configured_tree(git_dir) != root:
            return None
    return common if is_repository(common) and not too_wide(common) else None
