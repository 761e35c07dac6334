"""Making a profile: the default one, then what a session, its backend and a grant add."""

from __future__ import annotations

import os
import site
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from ..base import atomic, locations
from ..base.paths import homes, lookup, touches, within_any
from ..base.text import quote
from ..errors import SandboxError
from ..model import Grant
from ..settings import PathSettings
from .grants import granted_paths, granted_writable
from .home.caches import plan_overlays, redirect_caches
from .home.credentials import credential_paths
from .home.installs import plan_installs
from .home.overlays import mount_overlays
from .home.redaction import holds_more, redacted_settings
from .patterns import as_patterns, matching
from .profile import PRIVATE, Profile
from .protect.git import GitProtection
from .protection import Protection
from .scratch import Scratch, session_folders
from .temporary import keep_if_anchored, share_temporary
from .workspace import Workspace

_NO_PATHS = PathSettings()
# Where the machine's services listen.
_RUNTIME = ("/run", "/var/run")
# NixOS and Guix keep the system's programs under /run.
_SYSTEM_PROGRAMS = ("/run/current-system", "/run/opengl-driver")


def default_profile(
    workspace: Workspace,
    *,
    tmpdir: str,
    protect: Iterable[str | os.PathLike[str]] = (),
    paths: PathSettings = _NO_PATHS,
    keeps_cache: bool = True,
) -> Profile:
    """`protect` names files that must stay as they are. Programs among them stay visible.

    Without `keeps_cache`, the caches are in `tmpdir`, and so end with the session.
    """
    tmpdir = os.path.realpath(tmpdir)
    cache = _cache(workspace, tmpdir) if keeps_cache else tmpdir
    writable = (*workspace.folders, tmpdir, cache)
    texts = {
        path: text for path, text in redacted_settings().items() if not touches(path, writable)
    }
    concealed = list(matching(paths.hide, workspace))
    wished = [os.path.realpath(path) for path in concealed if os.path.exists(path)]
    hidden = _hidden([*(path for path in texts if holds_more(path, texts[path])), *wished])
    if clash := [path for path in workspace.extra if path in hidden]:
        raise SandboxError(f"cannot make {quote(clash[0])} writable, as the sandbox hides it")
    if workspace.root in hidden:
        raise SandboxError(
            f"{quote(workspace.root)} cannot be the workspace, as the sandbox hides it: "
            "name another folder with --workspace"
        )

    protection = Protection(writable)
    installation, given = _installation(workspace), [os.path.abspath(path) for path in protect]
    installed = [protection.keep(path) for path in installation]
    protection.reserve_folder(str(locations.config_dir()))
    protection.reserve_folder(str(locations.config_dir() / "rules"))
    protection.keep_links(str(locations.state_dir()))
    named = [protection.keep(path) for path in given]
    sealed = (*protection.read_only, os.path.realpath(locations.cache_dir()))
    folders = (locations.config_dir(), locations.state_dir(), locations.cache_dir())
    if protection.exposed(sealed[-1]):  # It holds the caches of other workspaces.
        protection.keep(str(locations.cache_dir()))
    for path in concealed:
        protection.keep_links(path)
    protected = [protection.keep(path) for path in matching(paths.protect, workspace)]
    git = GitProtection(workspace, protection)

    covered = (*PRIVATE, *wished)
    visible = [os.path.realpath(locations.PACKAGE / "bin")]
    visible += [path for path in named if os.path.isfile(path) and os.access(path, os.X_OK)]
    visible += [path for path in installed if within_any(path, covered) and os.path.exists(path)]
    visible += filter(os.path.exists, _SYSTEM_PROGRAMS)

    env = {"TMPDIR": tmpdir, "XDG_CACHE_HOME": cache}
    if "XDG_RUNTIME_DIR" in os.environ:
        env["XDG_RUNTIME_DIR"] = tmpdir  # the real one is hidden
    return Profile(
        workspace,
        writable=writable,
        read_only=tuple(protection.read_only),
        hidden=hidden,
        visible=tuple(visible),
        env=env,
        cache=cache,
        protected=tuple(protected),
        protect=as_patterns(paths.protect, workspace),
        hide=as_patterns(paths.hide, workspace),
        devices=_devices(paths.devices, workspace),
        texts={path: texts[path] for path in hidden if path in texts and path not in wished},
        stubs=protection.stubs,
        restored=protection.restored,
        sealed=sealed,
        secret=(*map(os.path.realpath, _state_folders()), *session_folders()),
        routes=(*installation, *given, *map(str, folders)),
        git=git.current,
    )


def _state_folders() -> list[str]:
    return [str(locations.state_dir()), *(f"{home}/.local/state/execbroker" for home in homes())]


def _devices(patterns: Iterable[str], workspace: Workspace) -> tuple[str, ...]:
    found = sorted({os.path.normpath(path) for path in matching(patterns, workspace)})
    for path in found:
        if not all(each.startswith("/dev/") for each in (path, os.path.realpath(path))):
            raise SandboxError(f"paths.devices names {quote(path)}, which is not a device in /dev")
    # Each sandbox has these of its own.
    own = ("/dev/pts", "/dev/ptmx", "/dev/shm", "/dev/mqueue")
    return tuple(path for path in found if not within_any(os.path.realpath(path), own))


def runtime_folders() -> list[str]:
    folders = [*_RUNTIME, os.environ.get("XDG_RUNTIME_DIR", "")]
    return [os.path.realpath(path) for path in folders if os.path.isabs(path)]


def _hidden(more: list[str]) -> tuple[str, ...]:
    state = locations.state_dir()
    # Only what exists can be hidden, and another session may put a key there at any time.
    with suppress(OSError):
        os.makedirs(state, 0o700, exist_ok=True)
    folders = [*runtime_folders(), *_state_folders()]
    paths = [os.path.realpath(path) for path in folders if os.path.isabs(path)]
    paths = [path for path in paths if os.path.isdir(path)] + credential_paths()
    # A variable such as GNUPGHOME may name one of these, which must not be hidden whole.
    ordinary = {"/", *PRIVATE, *homes()}
    paths = [path for path in paths if path not in ordinary]
    return tuple(dict.fromkeys(paths + [path for path in more if path not in ("/", *PRIVATE)]))


def _installation(workspace: Workspace) -> list[str]:
    """The code that the next execbroker will run, outside any sandbox."""
    paths = []
    for prefix in dict.fromkeys((sys.prefix, sys.base_prefix)):
        if os.path.realpath(prefix) == workspace.root:  # python -m venv .
            paths += [f"{prefix}/{name}" for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
        else:
            paths.append(prefix)
    # An editable install puts the package's parent on the import path.
    if str(locations.PACKAGE.parent) != workspace.root:
        paths.append(str(locations.PACKAGE.parent))
    if site.ENABLE_USER_SITE:
        paths.append(site.getusersitepackages())
    paths += [str(locations.PACKAGE), str(locations.data_dir()), sys.executable]
    return [os.path.abspath(path) for path in paths if path]


def _cache(workspace: Workspace, tmpdir: str) -> str:
    """A cache of the workspace's own, so that one project cannot poison another's."""
    kept = str(locations.cache_dir() / "workspaces" / locations.path_key(workspace.root, 24))
    # Inside the workspace, an earlier sandbox could have left a link to any folder in its place.
    if not touches(kept, workspace.folders):
        with suppress(OSError):
            os.makedirs(kept, 0o700, exist_ok=True)
            return os.path.realpath(kept)
    return tmpdir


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
        profile = plan_installs(plan_overlays(profile, granted), granted)
    return profile


def open_view(profile: Profile, backend: str, grants: Sequence[Grant], stack: ExitStack) -> Profile:
    """Make the caches of a planned profile ready, until `stack` closes."""
    if backend == "none":
        return profile
    if backend == "landlock":
        profile = _copy_settings(profile)
    granted = granted_writable(grants, profile.workspace).folders
    return redirect_caches(mount_overlays(profile, stack), granted, profile.cache)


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
        caches = tuple(overlay for overlay in profile.overlays if not overlay.installs)
        return redirect_caches(replace(profile, overlays=caches), granted, profile.cache)
    copies = {path: copy for path, copy in profile.copies.items() if path in profile.hidden}
    lifted = {*profile.copies.values()} - {*copies.values()}
    env = {name: value for name, value in profile.env.items() if value not in lifted}
    profile = replace(
        profile,
        writable=(*profile.writable, private.tmpdir),
        overlays=(),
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
        name = locations.path_key(path, 16)
        folder = f"{os.path.realpath(locations.cache_dir())}/settings/{name}"
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            atomic.write(copy := f"{folder}/{os.path.basename(path)}", text)
            copies[path] = copy
    config = locations.xdg_folder("XDG_CONFIG_HOME")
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
