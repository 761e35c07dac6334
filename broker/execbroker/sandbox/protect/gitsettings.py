"""The settings that git goes without if it cannot read them, such as a list of files to ignore.

It then commits other files, or under another name, and succeeds. A sandbox may have written what
names such a file, so that opens nothing, and the session does not start.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from ...base.paths import touches
from ...base.text import quote
from ...errors import SandboxError
from ..gitfiles import SMALL, paths_in, read_start, read_with_includes, user_config_files
from ..gitnames import CONFIGS
from ..table import Access, PathTable
from .githooks import repositories

_KEYS = ("core.excludesfile", "core.attributesfile", "mailmap.file")
_IN_GIT_FOLDER = ("info/exclude", "info/attributes", "info/sparse-checkout")


def require_gits_settings(table: PathTable, with_users: bool) -> None:
    """`with_users` says whether git in the sandbox reads the user's own config."""
    # No flag opens a path to an isolated session, which must not learn what exists.
    for path, if_denied in () if table.isolated else _needed(table, with_users):
        if not os.path.isfile(path):
            continue
        status = table.lookup(real := os.path.realpath(path))
        is_missed = status.access is Access.PRIVATE or (if_denied and status.is_unopened)
        if is_missed and read_start(real, 1):
            wanted = real if touches(path, table.writable) else path
            raise SandboxError(
                f"git would go without its settings in {quote(path)}, which the sandbox cannot "
                f"read: open it with --read {quote(wanted)}"
            )


def _needed(table: PathTable, with_users: bool) -> Iterator[tuple[str, bool]]:
    """Each file, and whether git passes over it when it is denied as it does when it is missing."""
    configs: list[str] = []
    for git_dir, tree in repositories(table):
        files = [f"{git_dir}/{name}" for name in CONFIGS]
        if with_users and git_dir == table.names.workspace.git_common_dir:
            files += user_config_files()
        config = read_with_includes(files, configs.append, SMALL)
        yield from ((os.path.join(tree, name), True) for name in paths_in(config, *_KEYS))
        yield from ((f"{git_dir}/{name}", True) for name in _IN_GIT_FOLDER)
    yield from ((path, False) for path in configs)
