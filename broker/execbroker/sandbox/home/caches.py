"""Giving a workspace caches of its own, so that no project can poison another's or the user's.

A cache is overlaid where that is possible: the sandbox finds the user's files at the usual path,
and its changes go elsewhere. Any other is redirected, by its tool's variable, to a plain folder.
"""

# ruff: noqa: SIM905 (the tables read best as plain words)

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress

from msgspec import Struct
from msgspec.structs import replace

from ...base import locations
from ...base.paths import homes, touches, within, within_any
from ..profile import Access, Overlay, Profile, access_at
from .overlays import overlay_folder

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_XDG = "XDG_CACHE_HOME"
# These lie in ~/.cache, unless the variable moves them.
_MOVABLE = """
    PIP_CACHE_DIR UV_CACHE_DIR POETRY_CACHE_DIR PRE_COMMIT_HOME YARN_CACHE_FOLDER COREPACK_HOME
    GOCACHE GOMODCACHE NPM_CONFIG_CACHE
""".split()
# Large downloads that their tools only read.
_DOWNLOADS = """
    ms-playwright/*-* puppeteer/*/* Cypress/* huggingface/hub/*--* torch/hub/checkpoints/*
""".split()


class _Cache(Struct, frozen=True):
    variable: str
    folder: str
    """What the variable names for the user."""
    name: str
    """Its place in the workspace's plain folder."""
    links: Sequence[str] = ()
    """Globs for what a redirected cache links to in the user's."""
    kept: str = ""
    """A pattern for the entries that stay read-only in an overlay, such as programs."""
    part: str = ""
    """The subfolder that is written, if the rest is not a cache."""
    overlaid: bool = True

    @property
    def real(self) -> str:
        return os.path.realpath(f"{self.folder}/{self.part}")


def _known() -> Iterator[_Cache]:
    home = os.path.expanduser("~")

    def named(variable: str, usual: str) -> tuple[str, str]:
        value = os.environ.get(variable, "").partition(os.pathsep)[0]
        return variable, value if os.path.isabs(value) else usual

    data = locations.xdg_folder("XDG_DATA_HOME")
    yarn = f"{data}/yarn" if "XDG_DATA_HOME" in os.environ else f"{home}/.yarn"
    yield _Cache(_XDG, locations.xdg_folder(_XDG), "", _DOWNLOADS)
    if "NPM_CONFIG_CACHE" not in os.environ:
        yield _Cache(*named("npm_config_cache", f"{home}/.npm"), "npm")
    yield _Cache(*named("PNPM_HOME", f"{data}/pnpm"), "pnpm-home", kept=r"(?!store$|\.tools$).+")
    yield _Cache(*named("YARN_GLOBAL_FOLDER", f"{yarn}/berry"), "yarn-berry")
    cargo = "bin config config.toml credentials credentials.toml env".split()
    yield _Cache(*named("CARGO_HOME", f"{home}/.cargo"), "cargo", cargo, "|".join(cargo))
    yield _Cache(*named("GOPATH", f"{home}/go"), "go", part="pkg")
    # Java takes the home folder from the user database, whatever HOME says.
    agree = len(homes()) == 1
    gradle = "gradle.properties init.d init.gradle init.gradle.kts".split()
    yield _Cache(
        *named("GRADLE_USER_HOME", f"{home}/.gradle"),
        "gradle",
        gradle,
        "|".join(gradle),
        overlaid=agree or "GRADLE_USER_HOME" in os.environ,
    )
    yield _Cache("MAVEN_USER_HOME", f"{home}/.m2", "maven", kept=r".+\.xml", overlaid=agree)
    # These two hold programs. They are redirected unless an overlay for installs takes them.
    yield _Cache(*named("UV_TOOL_DIR", f"{data}/uv/tools"), "uv-tools", overlaid=False)
    pythons = _Cache(*named("UV_PYTHON_INSTALL_DIR", f"{data}/uv/python"), "uv-pythons")
    if not os.path.isdir(pythons.folder):
        yield pythons
    for variable in _MOVABLE:
        if os.path.isabs(os.environ.get(variable, "")):
            yield _Cache(variable, os.environ[variable], variable.lower())


def _is_written(real: str, written: Sequence[str]) -> bool:
    """Whether the user lets a sandbox write the real cache, or a part of it."""
    return any(within(real, path) or within(path, real) for path in written)


def plan_overlays(profile: Profile, granted: Sequence[str]) -> Profile:
    """The profile with the overlays that it should have. `granted` is what any grant may write."""
    own = os.path.realpath(locations.cache_dir())
    if not within(profile.cache, own):
        return profile
    written = (*profile.workspace.folders, *granted)
    # A sandbox could change its view of these, and so what another sandbox of the session runs.
    needed = (*profile.read_only, *profile.visible, *profile.sockets, *profile.secret)
    needed = tuple(path for path in needed if not within(path, own))
    layout = profile.layout()
    overlays: list[Overlay] = []
    for cache in _known():
        real = cache.real
        if (
            cache.overlaid
            and os.path.isdir(real)
            and access_at(layout, real) is Access.READ
            and not touches(cache.folder, written)
            and not _is_written(real, (*written, *(overlay.real for overlay in overlays)))
            and not any(within(path, real) for path in needed)
            and (os.path.dirname(own) == real or not _is_written(real, [own]))
        ):
            with suppress(OSError):
                overlays.append(_overlay(cache, real, profile, own))
    return replace(profile, overlays=tuple(overlays))


def _overlay(cache: _Cache, real: str, profile: Profile, own: str) -> Overlay:
    hidden = {os.path.relpath(path, real) for path in (*profile.hidden, own) if within(path, real)}
    covered = {name for name in hidden if "/" not in name}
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
    given = profile.workspace.folders
    env = {"UV_LINK_MODE": os.environ.get("UV_LINK_MODE", "copy")}  # Mounts part uv's hard links.
    for cache in _known():
        real = cache.real
        if cache.variable == _XDG:
            stays = within_any(real, profile.workspace.extra)
        else:
            stays = _is_written(real, (*given, *granted))
        if stays or any(overlay.takes(real) for overlay in overlays):
            if cache.variable in os.environ or cache.variable == _XDG:
                env[cache.variable] = os.environ.get(cache.variable) or cache.folder
        elif profile.isolated:  # It learns nothing of the user's cache, not even a name.
            env |= _redirect(replace(cache, folder="/nonexistent"), folder, {})
        else:
            env |= _redirect(cache, folder, profile.copies)
    return replace(profile, overlays=tuple(overlays), cache_env=env)


def _redirect(cache: _Cache, folder: str, copies: Mapping[str, str]) -> dict[str, str]:
    for pattern in cache.links:
        for name in glob.glob(pattern, root_dir=cache.folder):
            target = os.path.realpath(f"{cache.folder}/{name}")
            _link(folder, os.path.join(cache.name, name), copies.get(target, target))
    path = os.path.join(folder, cache.name).rstrip("/")
    env = {cache.variable: path}
    # Gradle, and Maven from 3.9, can read a second cache. Maven's launcher splits at spaces.
    if cache.name == "gradle" and os.path.isdir(f"{cache.folder}/caches/modules-2"):
        env["GRADLE_RO_DEP_CACHE"] = f"{cache.folder}/caches"
    if cache.name == "maven" and not re.search(r"\s", path + cache.folder):
        env["MAVEN_OPTS"] = (
            f"-Dmaven.repo.local={path}/repository"
            f" -Dmaven.repo.local.tail={cache.folder}/repository"
        )
    return env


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
