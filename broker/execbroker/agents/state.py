"""What an agent sees of its state folders.

A temporary folder is mounted in the place of each one, and the real entries are mounted in that:
writable if the profile says so, and otherwise read-only. So the agent can make lock files and
replace files by a rename, while a name that the profile does not know never reaches the user.
"""

from __future__ import annotations

import hashlib
import os
import sqlite3
import tempfile
from contextlib import closing
from fnmatch import fnmatchcase

from ..base import locations
from ..base.paths import touches, within_any
from ..base.text import quote
from ..errors import BrokerError
from ..sandbox import Workspace
from ..sandbox.profile import Bind
from .copies import Copy
from .profile import AgentProfile, Folder, expand

_DATABASES = "execbroker"


class State:
    def __init__(self, name: str, profile: AgentProfile, workspace: Workspace, store: str) -> None:
        """`store` is a folder that lasts for the session, and that no sandbox sees."""
        self.folders: list[str] = []
        self.copies: list[Copy] = []
        self.written: list[str] = []
        """The user's own files and folders that the agent may write."""
        self.own: dict[str, Bind] = {}
        """The mounts that only the agent has."""
        self.shared: dict[str, Bind] = {}
        """The mounts that the agent's commands have too."""
        self._workspace = workspace
        key = hashlib.sha256(os.fsencode(workspace.root)).hexdigest()[:24]
        self._kept = f"{locations.state_dir()}/agents/{name}/{key}"
        for folder in profile.folder:
            try:
                self._add(folder, tempfile.mkdtemp(dir=store))
            except (OSError, sqlite3.Error) as error:
                where = getattr(error, "filename", None) or expand(folder.path)
                cause = getattr(error, "strerror", None) or error
                raise BrokerError(f"cannot prepare {quote(where)} for {name}: {cause}") from None

    def _outside_workspace(self, path: str) -> str:
        """The real path. A sandbox that could write it would choose the agent's settings."""
        if touches(path, self._workspace.folders):
            raise BrokerError(
                f"{quote(path)} is the agent's own, yet commands could write it:"
                " start the agent in another folder, or name one with --workspace"
            )
        return os.path.realpath(path)

    def _add(self, folder: Folder, stand_in: str) -> None:
        real = self._outside_workspace(expand(folder.path))
        os.makedirs(real, 0o700, exist_ok=True)
        self.folders.append(real)
        self.own[real] = Bind(stand_in, writable=True)
        for name, file in folder.files.items():
            source = self._outside_workspace(expand(file.source) or f"{real}/{name}")
            self.copies.append(Copy(file, source, f"{stand_in}/{name}"))
        if folder.databases:
            _copy_databases(real, folder.databases)
        for entry in (*folder.write, *([f"{_DATABASES}/"] if folder.databases else [])):
            source = _present(f"{real}/{entry}")
            self.written.append(source)
            self.own[f"{real}/{entry.rstrip('/')}"] = Bind(source, writable=True)
        for entry in folder.protect:
            self.own[f"{real}/{entry}"] = Bind(_present(f"{real}/{entry}/"), writable=False)
        for name in folder.private:
            os.makedirs(source := f"{self._kept}/{len(self.folders)}/{name}", 0o700, exist_ok=True)
            self.own[f"{real}/{name}"] = Bind(source, writable=True)
            self.shared[_present(f"{real}/{name}/")] = Bind(source, writable=True)
        for entry_found in os.scandir(real):
            name, path = entry_found.name, entry_found.path
            if path in self.own or name in folder.files:
                continue
            if any(fnmatchcase(name, pattern) for pattern in folder.fresh):
                continue
            if entry_found.is_symlink():
                os.symlink(os.readlink(path), f"{stand_in}/{name}")
            elif entry_found.is_dir() or entry_found.is_file():
                self.own[path] = Bind(path, writable=False)

    def stands_in_for(self, path: str) -> bool:
        """Whether the agent has something else than the machine's file at `path`."""
        nearest = max((each for each in self.own if within_any(path, [each])), key=len, default="")
        return bool(nearest) and self.own[nearest].source != nearest


def _present(path: str) -> str:
    """The real path of a file, or of a folder if it ends in a slash. A missing one is made."""
    real = os.path.realpath(path)
    if path.endswith("/"):
        os.makedirs(real, 0o700, exist_ok=True)
    elif not os.path.exists(real):
        os.close(os.open(real, os.O_WRONLY | os.O_CREAT, 0o600))
    return real


def _copy_databases(folder: str, patterns: tuple[str, ...]) -> None:
    """Start the agent's own databases from the user's, once. A database can name commands."""
    if os.path.lexists(f"{folder}/{_DATABASES}"):
        return
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        os.mkdir(draft := f"{drafts}/{_DATABASES}", 0o700)
        for name in os.listdir(folder):
            if any(fnmatchcase(name, pattern) for pattern in patterns):
                with (
                    closing(sqlite3.connect(f"{folder}/{name}")) as source,
                    closing(sqlite3.connect(f"{draft}/{name}")) as target,
                ):
                    source.backup(target)
        os.rename(draft, f"{folder}/{_DATABASES}")
