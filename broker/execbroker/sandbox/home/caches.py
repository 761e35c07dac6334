"""Giving a workspace caches of its own, so that no project can poison another's or the user's.

A cache is overlaid where that is possible: the sandbox finds the user's files at the usual path,
and its changes go elsewhere. Any other is redirected, by its tool's variable, to a plain folder.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from ...base import locations
from ...base.paths import touches, within, within_any
from ..entries import Effect, Origin
from ..profile import Overlay, Profile
from ..table import Access
from .overlays import needed_paths, overlay_folder
from .record import Cache, Tool
from .tools import package_tools

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_XDG = "XDG_CACHE_HOME"


def _known(tools: Iterable[Tool]) -> list[tuple[str, str, Cache]]:
    """Each cache's real path and what its variable names for the user, outermost first."""
    found = []
    for tool in tools:
        for cache in tool.caches:
            moved = "" if cache.fixed else tool.in_use(f"${cache.variable}")
            if folder := moved or tool.in_use(cache.usual):
                found.append((os.path.realpath(f"{folder}/{cache.part}"), folder, cache))
    return sorted(found, key=lambda each: each[0])


def _is_written(real: str, written: Sequence[str]) -> bool:
    """Whether the user lets a sandbox write the real cache, or a part of it."""
    return any(within(real, path) or within(path, real) for path in written)


def plan_overlays(profile: Profile, granted: Sequence[str], tools: Iterable[Tool]) -> Profile:
    """The profile with the overlays that it should have. `granted` is what any grant may write."""
    own = os.path.realpath(locations.cache_dir())
    if not within(profile.cache, own):
        return profile
    written = (*profile.workspace.folders, *granted)
    # A sandbox could change its view of these, and so what another sandbox of the session runs.
    needed = (*needed_paths(profile), *profile.paths.paths(Effect.HIDE, origin=Origin.EXECBROKER))
    needed = tuple(path for path in needed if not within(path, own))
    overlays: list[Overlay] = []
    for real, usual, cache in _known(tools):
        if (
            cache.overlaid
            and os.path.isdir(real)
            and profile.paths.lookup(real).access is Access.READ
            and not touches(usual, written)
            and not _is_written(real, (*written, *(overlay.real for overlay in overlays)))
            and not any(within(path, real) for path in needed)
            and (os.path.dirname(own) == real or not _is_written(real, [own]))
        ):
            with suppress(OSError):
                overlays.append(_overlay(cache, real, profile, own))
    return profile.with_overlays(overlays)


def _overlay(cache: Cache, real: str, profile: Profile, own: str) -> Overlay:
    closed = (*profile.paths.paths(Effect.HIDE), own)
    hidden = {os.path.relpath(path, real) for path in closed if within(path, real)}
    remade = profile.paths.paths(Effect.HIDE, origin=Origin.TOOL)  # such as the tool's logs
    covered = {name for name in hidden if "/" not in name and f"{real}/{name}" not in remade}
    if cache.kept:
        names = [name for name in os.listdir(real) if re.fullmatch(cache.kept, name)]
        covered.update(name for name in names if not os.path.islink(f"{real}/{name}"))
    masked = [name for name in hidden - covered if not within_any(name, covered | hidden - {name})]
    folder = overlay_folder(profile.cache, real)
    return Overlay(real, folder, tuple(sorted(covered)), tuple(sorted(masked)))


def redirect_caches(profile: Profile, granted: Sequence[str], folder: str) -> Profile:
    """The profile with variables that lead each cache without an overlay into `folder`."""
    overlays = [
        overlay
        for overlay in profile.overlays
        if overlay.installs or not _is_written(overlay.real, granted)
    ]
    given, xdg = profile.workspace.folders, os.path.realpath(locations.xdg_folder(_XDG))
    env = {"UV_LINK_MODE": os.environ.get("UV_LINK_MODE", "copy")}  # Mounts part uv's hard links.
    for real, usual, cache in _known(package_tools()):
        if cache.variable == _XDG:
            has_own = profile.dot_folders is not None and profile.paths.lookup(real).is_unopened
            stays = has_own or within_any(real, profile.workspace.extra)
        else:
            dots = profile.dot_folders if cache.recorded else None
            stays = _is_written(real, (*given, *granted)) or bool(dots and dots.is_free(real))
        if stays or any(overlay.takes(real) for overlay in overlays):
            is_led_away = within(real, xdg) and env.get(_XDG) == folder
            if cache.variable in os.environ or cache.variable == _XDG or is_led_away:
                env[cache.variable] = os.environ.get(cache.variable) or usual
        elif profile.paths.isolated:  # It learns nothing of the user's cache, not even a name.
            env |= _redirect(cache, "/nonexistent", folder, {})
        else:
            env |= _redirect(cache, usual, folder, profile.copies)
    return replace(profile.with_overlays(overlays), cache_env=env)


def _redirect(cache: Cache, usual: str, folder: str, copies: Mapping[str, str]) -> dict[str, str]:
    own = "" if cache.variable == _XDG else cache.name or cache.variable.lower()
    for pattern in cache.links.split():
        for name in glob.glob(pattern, root_dir=usual):
            target = os.path.realpath(f"{usual}/{name}")
            _link(folder, os.path.join(own, name), copies.get(target, target))
    path = os.path.join(folder, own).rstrip("/")
    return {cache.variable: path} | (cache.also(usual, path) if cache.also else {})


def _link(folder: str, name: str, target: str) -> None:
    """A sandbox writes in `folder`, so no link there is followed."""
    *parents, last = name.split("/")
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, fd := os.open(folder, _FOLDER))
        for parent in parents:
            with suppress(FileExistsError):
                os.mkdir(parent, dir_fd=fd)
            stack.callback(os.close, fd := os.open(parent, _FOLDER, dir_fd=fd))
        with suppress(FileNotFoundError):
            if os.readlink(last, dir_fd=fd) == target:  # This raises for a sandbox's own file.
                return
            os.unlink(last, dir_fd=fd)
        os.symlink(target, last, dir_fd=fd)
