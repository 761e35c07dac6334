"""Fitting the default profile to a session and its backend: temporary folders and caches."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from ..base import locations
from ..base.paths import lookup, within_any
from ..model import Grant
from .caches import plan_layers, redirect_caches
from .default import runtime_folders
from .grants import granted_paths, granted_writable
from .installs import plan_installs
from .layers import mount_layers
from .profile import Profile
from .scratch import Scratch
from .temporary import keep_if_anchored, share_temporary


def plan_view(
    profile: Profile, backend: str, store: str, grants: Sequence[Grant], programs: Iterable[str]
) -> Profile:
    """All that decides what a sandbox can write. It makes folders only in `store`.

    `grants` and `programs` are those that the rules name.
    """
    if backend in ("bwrap", "landlock") and not profile.isolated:
        profile = _keep_path(profile)
    if backend in ("bwrap", "container"):
        named = [*granted_paths(grants, profile.workspace), *filter(os.path.isabs, programs)]
        profile = share_temporary(profile, store, named)
    if backend == "bwrap":
        granted = granted_writable(grants, profile.workspace).folders
        profile = plan_installs(plan_layers(profile, granted), granted)
    return profile


def open_view(profile: Profile, backend: str, grants: Sequence[Grant], stack: ExitStack) -> Profile:
    """Make the caches of a planned profile ready, until `stack` closes."""
    if backend == "none":
        return profile
    if backend == "landlock":
        profile = _copy_settings(profile)
    granted = granted_writable(grants, profile.workspace).folders
    return redirect_caches(mount_layers(profile, stack), granted, profile.cache)


def granted_view(profile: Profile, grants: Sequence[Grant], private: Scratch | None) -> Profile:
    """Fit a widened profile to its command. `grants` has the command's own, and the rules'.

    It has nothing that other commands have installed in the home folder.
    A command that holds a credential has a `private` folder. That takes the place of the caches, in
    which other commands could leave it settings or code, and of the folder for its sockets.
    """
    profile = keep_if_anchored(profile)
    if not profile.cache_env:  # There is no sandbox.
        return profile
    granted = granted_writable(grants, profile.workspace).folders
    if private is None:
        caches = tuple(layer for layer in profile.layers if not layer.installs)
        return redirect_caches(replace(profile, layers=caches), granted, profile.cache)
    copies = {path: copy for path, copy in profile.copies.items() if path in profile.hidden}
    lifted = {*profile.copies.values()} - {*copies.values()}
    env = {name: value for name, value in profile.env.items() if value not in lifted}
    profile = replace(
        profile,
        writable=(*profile.writable, private.tmpdir),
        layers=(),
        copies=copies,
        env=env | {"XDG_RUNTIME_DIR": private.tmpdir},
    )
    return redirect_caches(keep_if_anchored(profile), granted, private.tmpdir)


def holds_credential(grant: Grant, usual: Profile, widened: Profile) -> bool:
    uncovers = not set(usual.current().hidden) <= set(widened.hidden)
    return bool(grant.read or grant.sockets or grant.secrets) or uncovers


def _keep_path(profile: Profile) -> Profile:
    """Keep the parts of PATH that lie in a runtime folder, where fnm links to the chosen Node."""
    runtime, links, visible = runtime_folders(), dict(profile.links), list(profile.visible)
    secret = [path for path in (*profile.hidden, *profile.secret) if path not in runtime]
    for folder in os.get_exec_path():
        if not (os.path.isabs(folder) and os.path.isdir(folder)):
            continue
        with suppress(OSError):
            way = [(entry, status) for entry, status in lookup(folder) if status]
            if not way or any(within_any(entry, (*secret, *profile.writable)) for entry, _ in way):
                continue
            for entry, status in way:
                if stat.S_ISLNK(status.st_mode) and within_any(entry, (*runtime, "/tmp")):
                    links[entry] = os.readlink(entry)
            if within_any(os.path.dirname(real := os.path.realpath(folder)), runtime):
                visible.append(real)
    return replace(profile, links=links, visible=tuple(visible))


def _copy_settings(profile: Profile) -> Profile:
    """Landlock cannot show one file in the place of another, so variables and links name copies."""
    copies = {}
    for path, text in profile.texts.items():
        import tempfile

        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        folder = f"{os.path.realpath(locations.cache_dir())}/settings/{name}"
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(text)
            os.replace(file.name, copy := f"{folder}/{os.path.basename(path)}")
            copies[path] = copy
    config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    env = dict(profile.env)
    for variable, usual in (
        ("npm_config_userconfig", ["~/.npmrc"]),
        ("PIP_CONFIG_FILE", ["~/.pip/pip.conf", f"{config}/pip/pip.conf"]),
        ("UV_CONFIG_FILE", [f"{config}/uv/uv.toml"]),
    ):
        named = variable.upper() if variable.upper() in os.environ else variable
        for path in [os.environ[named]] if named in os.environ else usual:
            if (real := os.path.realpath(os.path.expanduser(path))) in copies:
                env[named] = copies[real]
    return replace(profile, copies=copies, env=env)
