"""Overlays over the folders in which tools install for one user, such as ~/.local and ~/go/bin.

These folders hold the user's own programs, which must still be able to escalate. So only sandboxes
with no grant have these overlays, and whatever leaves such a sandbox finds the real files.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ...base import locations
from ...base.paths import touches, within, within_any
from ..entries import Effect, Origin
from ..profile import Overlay, Profile
from ..table import Access
from .catalogue import CATALOGUE
from .overlays import needed_paths, overlay_folder
from .record import Install, Tool
from .tools import remade_folders


def _is_expected(folder: str, target: Install) -> bool:
    """Whether a missing folder deserves a stub, which an overlay needs to be mounted on."""
    on_path = not {folder, f"{folder}/bin"}.isdisjoint(os.get_exec_path())
    return os.path.isdir(os.path.dirname(folder)) and bool(
        on_path or (target.needed_by and shutil.which(target.needed_by))
    )


def missing_installs(tools: Iterable[Tool]) -> list[str]:
    """The folders that an install would have to make first."""
    places = (tool.in_use(each.place) for tool in tools for each in tool.installs)
    return [os.path.realpath(path) for path in places if path and not os.path.lexists(path)]


def plan_installs(profile: Profile, granted: Sequence[str], tools: Sequence[Tool]) -> Profile:
    """Add these overlays to a profile that has its caches'. `granted` is what grants may write."""
    own, home = os.path.realpath(locations.cache_dir()), os.path.realpath(os.path.expanduser("~"))
    if profile.paths.isolated or not within(profile.cache, own):
        return profile
    targets = {
        os.path.realpath(folder): (folder, target)
        for tool in (*tools, *CATALOGUE)
        for target in tool.installs
        if (folder := tool.in_use(target.place))
        and (os.path.isdir(folder) or _is_expected(folder, target))
    }
    table = profile.paths
    agents = table.paths(Effect.PRIVATE, origin=Origin.AGENT)
    written = (*profile.workspace.folders, *granted, *agents)
    hidden = table.paths(Effect.HIDE)
    protected = table.paths(Effect.PROTECT)
    fixed = (*needed_paths(profile), *hidden, own, *_shells(home))
    apart = (*written, *fixed, *(overlay.real for overlay in profile.overlays))
    # No overlay covers the workspace or another writable folder, so a pattern that counts from one
    # is no reason to do without an overlay.
    protect = [each for each in table.names.patterns if not within_any(each.folder, written)]
    overlays: list[Overlay] = []
    for real, (named, target) in sorted(targets.items()):
        if (
            real.startswith(f"{home}/")
            and table.lookup(real).access is Access.READ
            and not within_any(real, fixed)
            and not touches(named, written)
            and not any(overlay.takes(real) for overlay in overlays)
            # No mount could keep these apart, as they do not exist yet.
            and not any(within(path, real) and not os.path.exists(path) for path in written)
            and not any(pattern.may_gain(real, hidden) for pattern in table.hide)
            and not any(pattern.may_gain(real, protected) for pattern in protect)
        ):
            with suppress(OSError):
                folder = overlay_folder(profile.cache, real)
                kept = (*apart, *_applications(real, targets, tools))
                overlays.append(
                    Overlay(real, folder, _covered(real, target, kept), (), installs=True)
                )
    return profile.with_overlays((*profile.overlays, *overlays))


def _shells(home: str) -> Iterator[str]:
    """A session's own shell gets no verdict, so no sandbox may put another in its place."""
    for folder in os.get_exec_path():
        if os.path.lexists(shell := f"{folder}/bash"):
            yield from (p for p in map(os.path.realpath, (folder, shell)) if within(p, home))


def _applications(real: str, targets: Iterable[str], tools: Iterable[Tool]) -> list[str]:
    """The entries of ~/.local/share and ~/.local/state in `real` that no install needs to write.

    A write to an application's data must fail, since the application would never see the copy.
    """
    folders = (locations.xdg_folder(f"XDG_{kind}_HOME") for kind in ("DATA", "STATE"))
    found: list[str] = []
    for folder in map(os.path.realpath, folders):
        if within(folder, real):
            with suppress(OSError), os.scandir(folder) as entries:
                found += (entry.path for entry in entries if not entry.is_symlink())
    needed = [*targets, *missing_installs(tools), *remade_folders()] if found else []
    return [path for path in found if not any(within(each, path) for each in needed)]


def _covered(real: str, target: Install, apart: Sequence[str]) -> tuple[str, ...]:
    paths = {path for path in apart if within(path, real) and os.path.exists(path)}
    if (parts := target.parts.split()) and os.path.isdir(real):
        with os.scandir(real) as entries:
            folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
        paths.update(entry.path for entry in folders if entry.name not in parts)
    tops = (path for path in paths if not within_any(path, paths - {path}))
    return tuple(sorted(path.removeprefix(f"{real}/") for path in tops))
