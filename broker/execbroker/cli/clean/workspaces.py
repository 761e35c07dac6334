"""The workspaces for which execbroker holds something, and which of them are gone."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from ...audit.files import in_use, logs_dir, open_regular
from ...base import locations
from ...base.paths import ancestors, within_any
from ...sandbox.cache_owners import CacheOwner, file_system_of, key_of, owner_of
from ...sandbox.home.overlays import overlays_folder
from .folders import subfolders

Presence = Literal["there", "gone", "missing", "unknown"]
"""What is `missing` may be on a drive that is not mounted. What is `unknown` has no known path."""

_DRIVES = ("/media", "/mnt", "/run/media", "/net")


class Held(msgspec.Struct):
    key: str
    owner: CacheOwner | None
    is_live: bool
    caches: list[Path] = []
    agents: list[Path] = []


class _Start(msgspec.Struct):
    workspace: str = ""


def _logged() -> tuple[dict[str, str], set[str]]:
    """The logs name the workspaces of caches without a record. Also gives the keys in use."""
    paths, live = {}, set()
    for entry in logs_dir().glob("*.jsonl"):
        with suppress(OSError, ValueError, msgspec.DecodeError):  # noqa: SIM117
            with open_regular(Path(os.path.realpath(entry))) as log:
                root = msgspec.json.decode(log.readline(1 << 20), type=_Start).workspace
                paths[key_of(root)] = root
                if in_use(log.fileno()):
                    live.add(key_of(root))
    return paths, live


def held_for_workspaces() -> list[Held]:
    logged, live = _logged()
    found: dict[str, Held] = {}
    caches = [locations.cache_dir() / "workspaces", Path(overlays_folder())]
    for parent in (*caches, *subfolders(locations.state_dir() / "agents")):
        for folder in subfolders(parent):
            if re.fullmatch("[0-9a-f]{24}", key := folder.name):
                owner = owner_of(key) or (CacheOwner(logged[key]) if key in logged else None)
                held = found.setdefault(key, Held(key, owner, key in live))
                (held.caches if parent in caches else held.agents).append(folder)
    return sorted(found.values(), key=lambda each: (not each.owner, each.owner or (), each.key))


def presence_of(owner: CacheOwner | None) -> Presence:
    if owner is None:
        return "unknown"
    try:
        os.stat(owner.path)
    except (FileNotFoundError, NotADirectoryError):
        with suppress(OSError):
            return "gone" if _was_deleted(owner) else "missing"
    except OSError:
        pass
    else:
        return "there"
    return "missing"


def _was_deleted(owner: CacheOwner) -> bool:
    """Whether the file system that held the workspace is still in place."""
    nearest = next(filter(os.path.lexists, ancestors(owner.path)))
    if owner.file_system:
        return file_system_of(nearest) == owner.file_system
    # Without a record, a mount point that is not in use shows as an empty or a missing folder.
    is_parent = nearest == os.path.dirname(owner.path)
    return is_parent and bool(os.listdir(nearest)) and not within_any(owner.path, _DRIVES)
