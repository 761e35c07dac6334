"""Keeping a session apart from the user's files and from every other session.

Another session's workspace may be anywhere, and may not exist yet. So an isolated sandbox starts
from nothing and is shown the system's folders, where the default one starts from everything.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from ..base import locations
from ..base.locks import locked_folder
from ..base.paths import homes, within, within_any
from ..base.text import quote
from ..errors import SandboxError
from .entries import Effect, Entry, Origin
from .profile import Profile
from .scratch import Scratch
from .workspace import Workspace

_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/sys"),
    *("/nix/store", "/gnu/store", "/run/current-system", "/run/opengl-driver"),
)
# Some system accounts have one of these as their home.
_NOT_HOMES = (*_SYSTEM, "/usr/bin", "/usr/sbin")
_CLAIM = "isolated"


def _shown() -> list[str]:
    return [os.path.realpath(path) for path in _SYSTEM if os.path.isdir(path)]


def require_isolable(workspace: Workspace, sockets: Iterable[str], audit: str | None) -> None:
    """Raise unless the workspace and the logs lie where no other isolated session can look."""
    root, shown = workspace.root, (*_shown(), *sockets)
    if holder := next((path for path in shown if within(root, path)), None):
        raise _refusal(root, f"every session can read {quote(holder)}")
    if len(workspace.folders) > 1:
        raise _refusal(root, "it shares a git folder with other worktrees: use a clone")
    if audit is not None and within_any(os.path.realpath(audit), (root, *shown)):
        raise _refusal(root, f"it could read the logs in {quote(audit)}")


def isolated(profile: Profile, programs: Iterable[str]) -> Profile:
    """`profile` with only the system's folders in view, and execbroker's own `programs`."""
    shown = _shown()
    own = (str(locations.config_dir()), str(locations.cache_dir()), *homes())
    private = [path for path in map(os.path.realpath, own) if path not in _NOT_HOMES]
    hidden = (path for path in private if within_any(path, shown))
    needed = map(os.path.realpath, (f"{locations.PACKAGE}/bin", *programs))
    entries = [Entry(path, Effect.SHOW, Origin.SYSTEM) for path in shown]
    entries += (Entry(path, Effect.SHOW, Origin.EXECBROKER) for path in needed)
    entries += (Entry(path, Effect.HIDE, Origin.SYSTEM) for path in hidden)
    table = profile.paths.changed(entries, drop=lambda entry: entry.effect is Effect.SHOW)
    links = {path: os.path.realpath(path) for path in _SYSTEM if os.path.islink(path)}
    return replace(profile, paths=dataclasses.replace(table, isolated=True), links=links)


def claim(workspace: Workspace, scratch: Scratch) -> None:
    """Reserve the workspace for as long as `scratch` lasts, against the user's other processes too.

    Making `scratch` has swept away the folders of dead sessions, and their claims with them.
    """
    sessions = os.path.dirname(scratch.path)
    with locked_folder(sessions):
        for name in os.listdir(sessions):
            with suppress(OSError):  # That session is not isolated, or has just ended.
                taken = os.readlink(f"{sessions}/{name}/{_CLAIM}")
                if within(taken, workspace.root) or within(workspace.root, taken):
                    raise _refusal(workspace.root, f"another isolated session has {quote(taken)}")
        os.symlink(workspace.root, f"{scratch.path}/{_CLAIM}")


def _refusal(root: str, why: str) -> SandboxError:
    return SandboxError(f"cannot isolate the workspace {quote(root)}, as {why}")
