"""Linked worktrees, which a sandbox can neither move by itself nor always see."""

from __future__ import annotations

import errno
import os
import stat

import anyio

from ..base import content
from ..base.text import quote
from ..sandbox import gitnames
from ..sandbox.gitfiles import git_dir_of, read_pointer
from ..sandbox.protect.gitoutside import is_worktree_of
from ..sandbox.protected_names import DEPENDENCIES
from .change import Action, FileChange, Tell
from .review import Review
from .scope import Scope, git_above

_NO_REPLACE = 1  # RENAME_NOREPLACE
_LOCK_PATIENCE, _LOCK_POLL = 2, 0.005  # seconds


async def wait_for_config(change: FileChange) -> None:
    """Git gives up at once if the config is locked, and a review keeps it locked for longer.

    Without this wait, one session's `git push -u` would often fail because of another's.
    """
    is_lock = change.path.endswith(("/config.lock", "/config.worktree.lock"))
    if is_lock and change.futile and change.action is Action.WRITE:
        with anyio.move_on_after(_LOCK_PATIENCE):
            while os.path.lexists(change.path):
                await anyio.sleep(_LOCK_POLL)


def answer(change: FileChange, scope: Scope, review: Review, tell: Tell) -> bool:
    """Whether the call has been made for the sandbox. A refusal raises `OSError`."""
    if change.action in (Action.UNLINK, Action.RMDIR) and (tree := _orphaned_by(change, scope)):
        review.refuse([change], f"the worktree {quote(tree)} still exists out of git's reach")
        raise OSError(errno.EACCES, "")
    if change.action is not Action.RENAME or not _moves_worktree(change, scope):
        return False
    tell(change)
    # A mount point can be renamed from another namespace, and its mounts go with it.
    source, target = content.parent_of(change.path), content.parent_of(change.other)
    with source as (old, name), target as (new, new_name):
        os.rename(name, new_name, src_dir_fd=old, dst_dir_fd=new)
    return True


def _orphaned_by(change: FileChange, scope: Scope) -> str | None:
    """The live worktree whose git folder `git worktree` is removing.

    Git does that to one that it cannot see, and to one whose files it has failed to remove.
    """
    if change.futile or change.path.endswith((".lock", "/locked")):
        return None
    if not (change.ruling and git_above(change.ruling.request, "worktree")):
        return None
    folder = scope.git_folder_of(change.path)
    if not folder or not (entry := read_pointer(f"{folder}/gitdir")):
        return None
    is_barred = scope.is_guarded(entry) and scope.is_fixed(entry)  # as in a hidden folder
    if scope.can_write(entry) and not is_barred:
        return None
    # An isolated session must not learn what else exists.
    is_live = is_worktree_of(entry, folder) if scope.is_isolated else os.path.exists(entry)
    return os.path.dirname(entry) if is_live and entry.endswith("/.git") else None


def _moves_worktree(change: FileChange, scope: Scope) -> bool:
    """Whether it gives a worktree a new, ordinary name, so that no file's protection changes."""
    source, target = change.path, change.other
    # Only git registers the new name, by which later sandboxes find what to protect.
    if not (change.ruling and git_above(change.ruling.request, "worktree")):
        return False
    if not stat.S_ISDIR(change.before) or change.flags & ~_NO_REPLACE:
        return False
    if change.refused or change.futile or os.path.lexists(target):
        return False
    if not os.path.dirname(git_dir_of(source) or "").endswith("/worktrees"):
        return False
    if gitnames.is_git_folder(source, gitnames.names_in(source)):
        return False
    if scope.gains_protection(source, target):
        return False
    is_pinned = scope.is_mounted(f"{source}/.git")
    return is_pinned and _is_ordinary(source, scope) and _is_ordinary(target, scope)


def _is_ordinary(folder: str, scope: Scope) -> bool:
    names = folder.removeprefix(scope.root).split("/")
    if scope.is_fixed(folder) or scope.is_protected(folder) or scope.is_way(folder):
        return False
    is_special = scope.git_folder_of(folder) or not set(names).isdisjoint(DEPENDENCIES)
    return not is_special and scope.has_only_gits_entries(folder)
