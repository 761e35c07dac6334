"""Overlays over the folders in which tools install for one user, such as ~/.local and ~/go/bin.

These folders hold the user's own programs, which must still be able to escalate. So only sandboxes
with no grant have these overlays, and whatever leaves such a sandbox finds the real files.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ...base import locations
from ...base.paths import touches, within, within_any
from ..profile import Access, Overlay, Profile, access_at
from .overlays import overlay_folder

_PREFIX = ("bin", "lib", "lib64", "include", "etc", "man", "share", "state", "pipx")
_MOVED_BY = ("GOBIN", "PIPX_HOME", "PIPX_BIN_DIR", "UV_TOOL_BIN_DIR", "XDG_BIN_HOME")


class _Target(Struct, frozen=True):
    folder: str
    parts: tuple[str, ...] = ()
    """The subfolders that installs write, if the others are to stay read-only."""
    needed_by: str = ""
    """A program that complains if it cannot create the folder."""


def _known(home: str) -> Iterator[_Target]:
    variable = os.environ.get
    yield _Target(f"{home}/.local", _PREFIX)
    yield _Target(f"{home}/.yarn", needed_by="yarn")
    yield _Target(f"{variable('CARGO_HOME') or f'{home}/.cargo'}/bin")
    yield _Target(variable("GOPATH", "").partition(os.pathsep)[0] or f"{home}/go", ("bin", "pkg"))
    yield _Target(variable("PYTHONUSERBASE", ""), _PREFIX)
    yield _Target(_npm_prefix(home), _PREFIX)
    yield from (_Target(variable(name, "")) for name in (*_MOVED_BY, "XDG_DATA_HOME"))


def _npm_prefix(home: str) -> str:
    if named := os.environ.get("npm_config_prefix") or os.environ.get("NPM_CONFIG_PREFIX"):  # noqa: SIM112
        return os.path.expanduser(named)
    with suppress(OSError), open(f"{home}/.npmrc", encoding="utf-8-sig", errors="replace") as file:
        if found := re.findall(r"(?m)^\s*prefix\s*=\s*[\"']?([^\"';#\n]+)", file.read()):
            return os.path.expanduser(os.path.expandvars(str(found[-1]).strip()))
    # Otherwise it is where Node itself is, which nvm and its like put in the home folder.
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(shutil.which("node") or "/")))
    return prefix if os.path.isdir(f"{prefix}/lib/node_modules") else ""


def _is_expected(target: _Target) -> bool:
    """Whether a missing folder deserves a stub, which an overlay needs to be mounted on."""
    folder = target.folder.rstrip("/")
    on_path = not {folder, f"{folder}/bin"}.isdisjoint(os.get_exec_path())
    return os.path.isdir(os.path.dirname(folder)) and bool(
        on_path or (target.needed_by and shutil.which(target.needed_by))
    )


def plan_installs(profile: Profile, granted: Sequence[str]) -> Profile:
    """Add these overlays to a profile that has its caches'. `granted` is what grants may write."""
    own, home = os.path.realpath(locations.cache_dir()), os.path.realpath(os.path.expanduser("~"))
    if profile.isolated or not within(profile.cache, own):
        return profile
    targets = {
        os.path.realpath(target.folder): target
        for target in _known(home)
        if os.path.isabs(target.folder) and (os.path.isdir(target.folder) or _is_expected(target))
    }
    written = (*profile.workspace.folders, *granted, *profile.binds)
    fixed = (*profile.read_only, *profile.visible, *profile.sockets, *profile.secret, own)
    fixed += (*profile.hidden, *_shells(home))
    apart = (*written, *fixed, *(overlay.real for overlay in profile.overlays))
    # No overlay covers the workspace or another writable folder, so a pattern that counts from one
    # is no reason to do without an overlay.
    protect = [each for each in profile.protect if not within_any(each.folder, written)]
    layout = profile.layout()
    overlays: list[Overlay] = []
    for real, target in sorted(targets.items()):
        if (
            real.startswith(f"{home}/")
            and access_at(layout, real) is Access.READ
            and not within_any(real, fixed)
            and not touches(target.folder, written)
            and not any(overlay.takes(real) for overlay in overlays)
            # No mount could keep these apart, as they do not exist yet.
            and not any(within(path, real) and not os.path.exists(path) for path in written)
            and not any(pattern.may_gain(real, profile.hidden) for pattern in profile.hide)
            and not any(pattern.may_gain(real, profile.protected) for pattern in protect)
        ):
            with suppress(OSError):
                folder = overlay_folder(profile.cache, real)
                overlays.append(
                    Overlay(real, folder, _covered(real, target, apart), (), installs=True)
                )
    return replace(profile, overlays=(*profile.overlays, *overlays))


def _shells(home: str) -> Iterator[str]:
    """A session's own shell gets no verdict, so no sandbox may put another in its place."""
    for folder in os.get_exec_path():
        if os.path.lexists(shell := f"{folder}/bash"):
            yield from (p for p in map(os.path.realpath, (folder, shell)) if within(p, home))


def _covered(real: str, target: _Target, apart: Sequence[str]) -> tuple[str, ...]:
    paths = {path for path in apart if within(path, real) and os.path.exists(path)}
    if target.parts and os.path.isdir(real):
        with os.scandir(real) as entries:
            folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
        paths.update(entry.path for entry in folders if entry.name not in target.parts)
    tops = (path for path in paths if not within_any(path, paths - {path}))
    return tuple(sorted(path.removeprefix(f"{real}/") for path in tops))
