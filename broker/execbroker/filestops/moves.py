"""Renaming a folder, when that gives files in it protected names or takes those away."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable

from ..base import content
from ..base.content import MISSING, Content
from ..sandbox.protected_names import DEPENDENCIES
from .edits import Edit
from .scope import Scope


def edits_of_move(source: str, target: str, scope: Scope, now_at: str) -> list[Edit]:
    """What the rename means for protected files. The folder is read at `now_at`."""
    edits = []
    for folder, folders, files in os.walk(now_at, onerror=_fail):
        links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
        folders[:] = sorted(set(folders) - set(DEPENDENCIES))
        for name in sorted([*files, *links]):
            rest = f"{folder}/{name}"[len(now_at) :]
            # Inside `.git`, what is protected depends on what else is there, and nothing is yet.
            is_new = scope.is_protected(target + rest) or (
                "/.git/modules/" in target + rest and (name == "config" or "/hooks/" in rest)
            )
            if is_new:
                edits.append(Edit(target + rest, MISSING, _plain(content.read(now_at + rest))))
            elif now_at == source and scope.is_protected(source + rest):
                edits.append(Edit(source + rest, content.read(source + rest), MISSING))
    return edits


def move(
    source: str, target: str, scope: Scope, edits: list[Edit], tell: Callable[[], None]
) -> None:
    """Rename the folder, provided that it still holds what `edits` showed."""
    created = [edit for edit in edits if edit.before == MISSING]
    tell()
    _rename(source, target)
    try:
        if edits_of_move(source, target, scope, target) != created:
            raise OSError(errno.ESTALE, "something else has changed it meanwhile")
    except OSError:
        _rename(target, source)
        raise
    for edit in created:  # A process may still have the original open.
        content.write(edit.path, edit.after)


def _rename(source: str, target: str) -> None:
    with content.parent_of(source) as (old, name), content.parent_of(target) as (new, new_name):
        os.rename(name, new_name, src_dir_fd=old, dst_dir_fd=new)


def _plain(found: Content) -> Content:
    if found.kind not in (stat.S_IFREG, stat.S_IFLNK):
        raise OSError(errno.EPERM, "a protected name must be a file or a link")
    return found


def _fail(error: OSError) -> None:
    raise error
