"""The workspace's remotes, less those that a sandbox has added or changed.

A fetch from a remote needs no question. But a sandbox may give any remote to a repository that it
has made, and the next session finds that in the config like one of the user's. So each session
notes which remotes appeared while it ran, and only those that appear between sessions count.
"""

from __future__ import annotations

import fcntl
import os
import re
from contextlib import ExitStack, suppress

from ..base import locations
from ..base.paths import ancestors
from ..errors import SandboxError
from ..sandbox import cache_owners
from ..sandbox.gitfiles import git_dir_of, read_text, settings_in
from ..sandbox.workspace import Workspace, find_workspace

Setting = tuple[str, str]

_NAMES_A_REMOTE = r"remote\..+\.(?:push|lfs|lfspush)?url|submodule\..+\.url|lfs\.(?:push)?url"
_REWRITES = r"url\..+\.(?:push)?insteadof"
_MOST_FOLDERS = 200
_MOST_NEW = 1000
_USERS, _DOUBTED = "user-", "doubted-"


def names_a_remote(key: str) -> bool:
    return re.fullmatch(_NAMES_A_REMOTE, key) is not None


def _configs(workspace: Workspace) -> list[str]:
    """The repository's, its worktree's and its submodules'. What they include is left out, and so
    is .gitmodules, since a checkout can change those."""
    if (common := workspace.git_common_dir) is None:
        return []
    own = git_dir_of(workspace.root) or common
    files, folders = [f"{common}/config", f"{own}/config.worktree"], [f"{own}/modules"]
    for number, folder in enumerate(folders):  # The list grows.
        if number == _MOST_FOLDERS:
            break
        with suppress(OSError), os.scandir(folder) as entries:
            for path in sorted(e.path for e in entries if e.is_dir(follow_symlinks=False)):
                is_repository = os.path.lexists(f"{path}/HEAD")  # A name may have slashes.
                files += [f"{path}/config"] * is_repository
                folders.append(f"{path}/modules" if is_repository else path)
    return files


def _settings(workspace: Workspace) -> dict[str, list[Setting]]:
    """Those that say where a remote is, by a digest that a renamed remote keeps."""
    found: dict[str, list[Setting]] = {}
    for file in _configs(workspace):
        for key, value in settings_in(read_text(file)):
            if (is_url := names_a_remote(key)) or re.fullmatch(_REWRITES, key):
                digest = locations.path_key(value if is_url else f"{key}\0{value}", 32)
                found.setdefault(digest, []).append((key, value))
    return found


def _folder(workspace: Workspace) -> str:
    """Where the notes are. A repository's worktrees share them."""
    repository = workspace.git_common_dir or f"{workspace.root}/.git"
    return f"{locations.state_dir()}/remotes/{locations.path_key(repository, 24)}"


def _by_identity(workspace: Workspace) -> str:
    """A second place for doubts, which follows a repository that is renamed."""
    status = os.stat(workspace.git_common_dir or workspace.root)
    return f"{locations.state_dir()}/remotes/{status.st_dev:x}-{status.st_ino:x}"


def _names(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except FileNotFoundError:
        return set()


def _note(folder: str, name: str) -> int:
    os.makedirs(locations.state_dir(), 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)
    first = os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o600)
    try:  # The numbers of stdio may be free, and must stay so.
        return fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(first)


def _was_within_reach(workspace: Workspace) -> bool:
    """Whether a config has changed since a folder around this one first was a workspace."""
    for folder in ancestors(workspace.root):
        with suppress(OSError):
            since = os.stat(cache_owners.record_path(cache_owners.key_of(folder))).st_mtime_ns
            files = filter(os.path.exists, _configs(workspace))
            if any(os.stat(file).st_ctime_ns >= since for file in files):
                return True
    return False


def _doubt_new(workspace: Workspace) -> None:
    folder = _folder(workspace)
    noted = {name.partition("-")[2] for name in _names(folder)}
    if len(new := _settings(workspace).keys() - noted) > _MOST_NEW:
        raise SandboxError("the repository has too many new remotes to note")
    for digest in new:
        for each in (_by_identity(workspace), folder):
            os.close(_note(each, _DOUBTED + digest))


def _end(workspace: Workspace, mark: str, lock: int) -> None:
    """The mark stays if anything fails, so that the next session has the doubts."""
    try:
        with suppress(OSError, SandboxError):
            _doubt_new(workspace)
            if (now := find_workspace(workspace.root)).git_common_dir != workspace.git_common_dir:
                _doubt_new(now)
            os.unlink(mark)
    finally:
        os.close(lock)


def _forget_if_ended(mark: str) -> None:
    with suppress(OSError), open(mark, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(mark)


def users_remotes(workspace: Workspace, session: ExitStack) -> list[Setting]:
    """The settings about remotes that the user has made. Call it before a sandbox starts.

    `session` must close after the last one has ended.
    """
    try:
        workspace = find_workspace(workspace.root)  # A server may be older than the repository.
        folder, settings = _folder(workspace), _settings(workspace)
        notes = _names(folder)
        running, key = f"{os.path.dirname(folder)}/running", os.path.basename(folder)
        marks = [name for name in _names(running) if name.startswith(key)]
        new = {digest for digest in settings if _USERS + digest not in notes}
        if new and (marks or _was_within_reach(workspace)):
            _doubt_new(workspace)
        elif new:
            doubts = notes | _names(_by_identity(workspace))
            for digest in new:
                kind = _DOUBTED if _DOUBTED + digest in doubts else _USERS
                os.close(_note(folder, kind + digest))
        lock = _note(running, mark := f"{key}-{os.urandom(6).hex()}")
        session.callback(_end, workspace, f"{running}/{mark}", lock)
        fcntl.flock(lock, fcntl.LOCK_SH)
        for name in marks:
            _forget_if_ended(f"{running}/{name}")
        notes = _names(folder) if new else notes
    except (
        OSError,
        SandboxError,
    ):  # With no notes, nothing tells the user's remotes from a sandbox's.
        return []
    return [each for digest in settings if _USERS + digest in notes for each in settings[digest]]
