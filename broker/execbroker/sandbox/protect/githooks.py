"""A repository's hooks outside the workspace. Git skips a hook that it cannot reach, and succeeds.

A sandbox may have written the config or the link that names them, so no folder is opened for that.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from ...base.paths import ancestors, visited, within_any
from ...base.text import quote
from ...errors import SandboxError
from ..entries import Effect, Origin
from ..gitfiles import configured_tree, paths_in, read_with_includes
from ..gitnames import CONFIGS
from ..table import Access, PathTable
from ..workspace import too_wide

_NAMES = """applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit
    prepare-commit-msg commit-msg post-commit pre-rebase post-checkout post-merge pre-push
    pre-receive update proc-receive post-receive post-update reference-transaction push-to-checkout
    pre-auto-gc post-rewrite sendemail-validate fsmonitor-watchman p4-changelist
    p4-prepare-changelist p4-post-changelist p4-pre-submit post-index-change"""
_HOOKS = frozenset(_NAMES.split())


def _hooks_in(folder: str) -> Iterator[str]:
    """The hooks, and what they would look for and not miss, such as `pre-commit.d`."""
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):
            hook, _, ending = name.partition(".")
            if hook in _HOOKS and ending in ("", "d", "local", "legacy"):
                is_file = os.path.isfile(path := f"{folder}/{name}")
                if (ending or is_file) and os.access(path, os.X_OK):
                    yield path


def hooks_to_open(folder: str, writable: tuple[str, ...]) -> Iterator[str]:
    """The real paths of its hooks, if they are executable files that have a hook's name too."""
    for real in map(os.path.realpath, _hooks_in(folder)):
        is_hook = os.path.basename(real) in _HOOKS and os.path.isfile(real)
        if is_hook and not within_any(real, writable):
            yield real


def repositories(table: PathTable) -> Iterator[tuple[str, str]]:
    """The git folder and the working tree of each repository that the table protects."""
    workspace = table.names.workspace
    for git_dir, name in map(os.path.split, table.paths(Effect.PROTECT, origin=Origin.GIT)):
        if name == "config" and git_dir == workspace.git_common_dir:
            yield git_dir, workspace.root
        elif name == "config" and within_any(git_dir, workspace.folders):
            yield git_dir, configured_tree(git_dir) or os.path.dirname(git_dir)


def _folders(table: PathTable) -> Iterator[str]:
    """Where each of those has its hooks, as git spells that."""
    for git_dir, tree in repositories(table):
        config = read_with_includes(f"{git_dir}/{each}" for each in CONFIGS)
        for folder in paths_in(config, "core.hookspath") or [f"{git_dir}/hooks"]:
            yield os.path.join(tree, folder)


def links_to_hooks(table: PathTable) -> dict[str, str]:
    """The closed links on the way to the hooks. A hook that stays out of reach is an error."""

    def is_closed(path: str) -> bool:
        return table.lookup(path).access in (Access.HIDDEN, Access.PRIVATE)

    links: dict[str, str] = {}
    for hook in (hook for folder in _folders(table) for hook in _hooks_in(folder)):
        way = dict(visited(hook))
        for path in filter(is_closed, way):
            if os.path.islink(path) and not table.lookup(path).hidden_by:
                links[path] = os.readlink(path)
        reached = [path for path in way if path in links or not is_closed(path)]
        passable = {up for path in reached for up in (path, *ancestors(path))}
        if closed := [path for path in way if path not in passable]:
            above = os.path.dirname(closed[-1])
            raise SandboxError(
                f"git would skip the hook {quote(hook)}, since {quote(closed[-1])} is closed: "
                f"open it with --read {quote(closed[-1] if too_wide(above) else above)}"
            )
    return links
