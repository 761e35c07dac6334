"""Making a profile: the default one, then what a session, its backend and a grant add."""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from ..base import locations
from ..base.paths import homes, links_to, touches, within, within_any
from ..base.text import quote
from ..errors import SandboxError
from ..model import Grant
from ..settings import PathSettings
from . import cache_owners
from .backend import Backend
from .dot_folders import DotFolders
from .entries import Effect, Entry, Origin
from .grants import granted_paths, granted_writable
from .home.caches import plan_overlays, redirect_caches
from .home.credentials import credential_entries
from .home.installs import missing_installs, plan_installs
from .home.opened import opened
from .home.other_names import under_other_names
from .home.overlays import mount_overlays, overlays_folder, store_of
from .home.tools import package_tools, remade_folders
from .patterns import Pattern, as_patterns, matching
from .profile import Profile
from .protect.dotfiles import protect_dotfiles
from .protect.git import GitProtection
from .protect.githooks import links_to_hooks
from .protect.gitsettings import require_gits_settings
from .protect.project import ProjectProtection, Together
from .protect.protection import Protection
from .protect.start_up import start_up_patterns
from .scratch import Scratch, session_folders
from .system import base_entries, system_folders
from .table import PRIVATE, Names, PathTable
from .temporary import keep_if_anchored, share_temporary
from .workspace import Workspace, too_wide

_NO_PATHS = PathSettings()


def default_profile(
    workspace: Workspace,
    *,
    tmpdir: str,
    protect: Iterable[str | os.PathLike[str]] = (),
    programs: Iterable[str] = (),
    project_rules: Iterable[str] = (),
    reloaded: Callable[[], tuple[str, ...]] = tuple,
    paths: PathSettings = _NO_PATHS,
    administrators: PathSettings = _NO_PATHS,
    isolated: bool = False,
) -> Profile:
    """`protect` and `programs` name execbroker's own files. The latter stay visible anywhere.

    `reloaded` returns the rules files that reloads have read by now. An `isolated` session's
    caches are in `tmpdir`, and so end with it.
    """
    tmpdir = os.path.realpath(tmpdir)
    cache = tmpdir if isolated else _cache(workspace, tmpdir)
    writable = (*workspace.folders, tmpdir, cache)
    system, links = system_folders(isolated)
    entries = base_entries(system, workspace.read)
    entries += (Entry(path, Effect.WRITE, Origin.SESSION) for path in writable)

    protection = Protection(writable, Origin.EXECBROKER)
    installation, given = _installation(workspace), map(os.path.abspath, (*protect, *programs))
    routes = _protect_own(protection, [*installation, *given])
    for path in project_rules:
        protection.on_behalf_of(Origin.PROJECT_RULES).keep(path)

    patterns = dict.fromkeys(start_up_patterns(workspace, installation), Origin.PROJECT)
    later: dict[Pattern, Origin] = {}
    chosen: dict[str, Origin] = {}
    for origin, settings in ((Origin.SETTINGS, paths), (Origin.ADMINISTRATOR, administrators)):
        patterns |= dict.fromkeys(as_patterns(settings.protect, workspace), origin)
        later |= dict.fromkeys(as_patterns(settings.hide, workspace), origin)
        keeper = protection.on_behalf_of(origin)
        chosen |= {keeper.keep_links(path): origin for path in matching(settings.hide, workspace)}
        for path in matching(settings.protect, workspace):
            keeper.keep(path)
    entries += (_hide(path, origin) for path, origin in chosen.items() if os.path.exists(path))
    entries += (each for each in credential_entries(writable, workspace) if each.path not in chosen)
    entries += _hide_own(isolated, has_cache=cache != tmpdir)
    _require_in_view(workspace, {entry.path for entry in entries if entry.effect is Effect.HIDE})

    shown = [f"{locations.PACKAGE}/bin", *programs]
    if not isolated:
        present = [path for path in map(os.path.realpath, installation) if os.path.exists(path)]
        shown += (path for path in present if within_any(path, (*PRIVATE, *chosen)))
        # After `python -m venv ~`, one of these is the home folder.
        present = [path for path in present if not (too_wide(path) or within_any(path, writable))]
        entries += (Entry(path, Effect.SHOW, Origin.TOOL, why="execbroker") for path in present)
    entries += (
        Entry(path, Effect.SHOW, Origin.EXECBROKER, why="execbroker")
        for path in map(os.path.realpath, shown)
    )

    project = ProjectProtection(workspace.root, protection)
    git = GitProtection(workspace, protection)
    protect_dotfiles(workspace, protection)
    entries += protection.entries
    names = Names(workspace, patterns)
    finder = Together(project, git)
    table = PathTable(names, tuple(entries), isolated, later, finder, reloaded, git.follow)
    env = {"TMPDIR": tmpdir, "XDG_CACHE_HOME": cache}
    if "XDG_RUNTIME_DIR" in os.environ:
        env["XDG_RUNTIME_DIR"] = tmpdir  # The real one is closed.
    devices = _devices(paths.devices, workspace)
    return Profile(table, env=env, cache=cache, links=links, routes=routes, devices=devices)


def _protect_own(protection: Protection, files: list[str]) -> tuple[str, ...]:
    """Protect these files and execbroker's folders. Returns all their paths as they are spelled."""
    for path in files:
        protection.keep(path)
    config, state = str(locations.config_dir()), str(locations.state_dir())
    protection.reserve_folder(config)
    protection.reserve_folder(f"{config}/rules")
    protection.keep_links(state)
    protection.keep(cache := str(locations.cache_dir()))  # It holds other workspaces' caches.
    return (*files, config, state, cache)


def _hide(path: str, origin: Origin) -> Entry:
    is_absent = path in ("/", *PRIVATE) or not os.path.exists(path)
    return Entry(path, Effect.HIDE, origin, masked=is_absent)


def _hide_own(isolated: bool, has_cache: bool) -> Iterator[Entry]:
    """These stay hidden in a folder that `--read` or a grant opens."""
    # Only what exists can be hidden, and another session may put a key there at any time.
    own = [str(locations.state_dir()), overlays_folder()]
    for folder in own if has_cache else own[:1]:
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
    own += (f"{home}/.local/state/execbroker" for home in homes())
    own += [str(locations.config_dir()), str(locations.cache_dir())] if isolated else []
    for path in (*map(os.path.realpath, own), *session_folders()):
        yield _hide(path, Origin.EXECBROKER)


def _require_in_view(workspace: Workspace, hidden: set[str]) -> None:
    if clash := [path for path in workspace.extra if path in hidden]:
        raise SandboxError(f"cannot make {quote(clash[0])} writable, as the sandbox hides it")
    if clash := [path for path in workspace.read if path in hidden]:
        raise SandboxError(
            f"cannot make {quote(clash[0])} readable, as the sandbox hides it: give it to one"
            " program with a rule's grant(read=[…])"
        )
    if workspace.root in hidden:
        raise SandboxError(
            f"{quote(workspace.root)} cannot be the workspace, as the sandbox hides it: "
            "name another folder with --workspace"
        )


def _devices(patterns: Iterable[str], workspace: Workspace) -> tuple[str, ...]:
    found = sorted({os.path.normpath(path) for path in matching(patterns, workspace)})
    for path in found:
        if not all(each.startswith("/dev/") for each in (path, os.path.realpath(path))):
            raise SandboxError(f"paths.devices names {quote(path)}, which is not a device in /dev")
    # Each sandbox has these of its own.
    own = ("/dev/pts", "/dev/ptmx", "/dev/shm", "/dev/mqueue")
    return tuple(path for path in found if not within_any(os.path.realpath(path), own))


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
    kept = str(locations.cache_dir() / "workspaces" / cache_owners.key_of(workspace.root))
    # Inside the workspace, an earlier sandbox could have left a link to any folder in its place.
    if not touches(kept, workspace.folders):
        with suppress(OSError):
            os.makedirs(kept, 0o700, exist_ok=True)
            cache_owners.record(workspace.root)
            return os.path.realpath(kept)
    return tmpdir


def fit_to_backend(
    profile: Profile,
    backend: type[Backend],
    store: str,
    grants: Sequence[Grant],
    programs: Iterable[str],
    stops: bool = False,
) -> Profile:
    """Add all else that decides what a sandbox can write. This makes folders only in `store`.

    `grants` and `programs` are those that the rules or an agent name. `stops` says whether the
    keeper stops commands at their file changes.
    """
    programs = [path for path in programs if os.path.isabs(path)]
    if backend.follows_table and not backend.has_image:
        profile = _open_tools(profile, programs)
    if backend.shares_tmp:
        named = [*granted_paths(grants, profile.workspace), *programs]
        profile = share_temporary(profile, store, named)
    if backend.overlays:
        granted, tools = granted_writable(grants, profile.workspace).folders, [*package_tools()]
        profile = plan_installs(plan_overlays(profile, granted, tools), granted, tools)
        if stops and within(profile.cache, os.path.realpath(locations.cache_dir())):
            dots = DotFolders.of_user(
                f"{store_of(profile.cache)}/home", missing_installs(tools), remade_folders()
            )
            profile = replace(profile, dot_folders=dots)
    if backend.follows_table:
        profile = replace(profile, links=links_to_hooks(profile.paths) | profile.links)
        require_gits_settings(profile.paths, with_users=not backend.has_image)
    return profile


def open_caches(
    profile: Profile, backend: type[Backend], grants: Sequence[Grant], stack: ExitStack
) -> Profile:
    """Make the caches of a fitted profile ready, until `stack` closes."""
    if not backend.confines:
        return profile
    if backend.denies_access:
        from .home.lent_settings import copy_settings

        profile = copy_settings(profile)
    granted = granted_writable(grants, profile.workspace).folders
    return redirect_caches(mount_overlays(profile, stack), granted, profile.cache)


def fit_to_grant(profile: Profile, grants: Sequence[Grant], private: Scratch | None) -> Profile:
    """Fit a widened profile to its command. `grants` has the command's own, and the rules'.

    It has nothing that other commands have installed in the home folder.
    A command that holds a credential has a `private` folder. That takes the place of the caches, in
    which other commands could leave it settings or code, and of the folder for its sockets.
    """
    profile = replace(keep_if_anchored(profile), dot_folders=None)
    if not profile.cache_env:  # There is no sandbox.
        return profile
    granted = granted_writable(grants, profile.workspace).folders
    if private is None:
        caches = (overlay for overlay in profile.overlays if not overlay.installs)
        return redirect_caches(profile.with_overlays(caches), granted, profile.cache)
    copies = {path: copy for path, copy in profile.copies.items() if path in profile.paths.texts}
    lifted = {*profile.copies.values()} - {*copies.values()}
    env = {name: value for name, value in profile.env.items() if value not in lifted}
    profile = profile.with_overlays(()).changed([Entry(private.tmpdir, Effect.WRITE, Origin.GRANT)])
    profile = replace(profile, copies=copies, env=env | {"XDG_RUNTIME_DIR": private.tmpdir})
    return redirect_caches(keep_if_anchored(profile), granted, private.tmpdir)


def caches_without_stops(
    profile: Profile, grants: Sequence[Grant], env: dict[str, str]
) -> dict[str, str]:
    """An untraced command cannot make a folder in ~/.cache. A cache that `env` has moved stays."""
    usual = profile.cache_env
    if profile.dot_folders is None or env.get("XDG_CACHE_HOME") != usual.get("XDG_CACHE_HOME"):
        return env
    granted = granted_writable(grants, profile.workspace).folders
    moved = redirect_caches(replace(profile, dot_folders=None), granted, profile.cache).cache_env
    return env | {name: path for name, path in moved.items() if env.get(name) == usual.get(name)}


def holds_credential(grant: Grant, usual: Profile, widened: Profile) -> bool:
    uncovers = set(usual.paths.latest.paths(Effect.HIDE)) - set(widened.paths.paths(Effect.HIDE))
    return bool(grant.read or grant.sockets or grant.secrets or uncovers)


def _open_tools(profile: Profile, programs: Sequence[str]) -> Profile:
    """Open the toolchains, and what the user names. A program must be seen to be escalated."""
    table, links = profile.paths, dict(profile.links)
    entries, more, files = ([], {}, profile.tool_files) if table.isolated else opened(table)
    for path in profile.workspace.spelled:
        links |= {} if touches(path, table.writable) else links_to(path)
    if programs and not table.isolated:
        from .home.named import named_programs

        named, theirs = named_programs(
            table.changed(entries), programs, "a rule or an agent runs it"
        )
        entries, links = entries + named, links | theirs
    entries += under_other_names(table.changed(entries))
    return replace(profile.changed(entries), links=links | more, tool_files=files)
