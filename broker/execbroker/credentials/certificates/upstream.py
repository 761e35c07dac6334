"""The authorities by which the broker checks a real server before it sends a credential there.

What sessions report here holds for the whole process, and outlasts them: a file that one chat's
sandbox has written must not vouch for a server to another.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from ...base import locations
from ...base.paths import visited
from ...sandbox.scratch import session_folders
from . import roots

_writable: set[str] = set()
_from_settings: set[str] = set()


def distrust(folders: Iterable[str]) -> None:
    """Note that a sandbox can write these real paths."""
    own = tuple(f"{folder}/" for folder in _own_folders())  # These would pile up.
    _writable.update([folder for folder in folders if not folder.startswith(own)])


def trust(paths: Iterable[str]) -> None:
    """Note the files of authorities that the user's own settings name for every host."""
    _from_settings.update(paths)


def _own_folders() -> tuple[str, ...]:
    return (*session_folders(), os.path.realpath(locations.cache_dir()))


def out_of_reach(paths: Iterable[str]) -> list[str]:
    """Those of these absolute paths that exist, and that no sandbox can write or re-point."""
    own = _own_folders()

    def is_safe(path: str) -> bool:
        try:
            return not any(each in _writable or each in own for each, _ in visited(path))
        except (OSError, ValueError):
            return False

    return [path for path in dict.fromkeys(paths) if os.path.exists(path) and is_safe(path)]


def named(authorities: Iterable[str] = ()) -> list[str]:
    """The files and folders that the user names, whether or not a sandbox can write them."""
    given = (os.path.abspath(os.path.expanduser(path)) for path in authorities)
    return [*roots.named_by(os.environ), *sorted(_from_settings.copy()), *given]


def passed_over(authorities: Iterable[str] = ()) -> list[str]:
    """Those that the broker ignores, which may be why it does not trust a server."""
    present = [path for path in dict.fromkeys(named(authorities)) if os.path.exists(path)]
    safe = out_of_reach(present)
    return [path for path in present if path not in safe]
