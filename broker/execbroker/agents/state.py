"""What an agent sees of its state folders.

A temporary folder is mounted in the place of each one, and the real entries are mounted in that:
writable if the profile says so, and otherwise read-only. So the agent can make lock files and
replace files by a rename, while a name that the profile does not know never reaches the user.
"""

from __future__ import annotations

import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from ..base import locations
from ..base.paths import touches, within, within_any
from ..base.text import quote
from ..errors import BrokerError
from ..sandbox.entries import Effect, Entry, Origin
from ..sandbox.home.named import link_targets
from ..sandbox.patterns import matching
from ..sandbox.profile import Profile
from ..setup import Setup
from .copies import Copy
from .documents import Document
from .profile import AgentProfile, Folder, expand

_DATABASES = "execbroker"
_LONGEST = 200


class Bind(NamedTuple):
    """A file or folder of the machine that a sandbox has at some path."""

    source: str
    writable: bool

    def entries(self, path: str) -> Iterator[Entry]:
        source = "" if self.source == path else self.source
        if self.writable:
            yield Entry(path, Effect.PRIVATE if source else Effect.WRITE, Origin.AGENT, source)
        else:
            yield Entry(path, Effect.SHOW, Origin.AGENT, source)
            yield Entry(path, Effect.PROTECT, Origin.AGENT)


class State:
    def __init__(self, name: str, profile: AgentProfile, setup: Setup, store: str) -> None:
        """`store` is a folder that lasts for the session, and that no sandbox sees."""
        self._folders: list[tuple[Folder, str, str]] = []
        self._links: set[str] = set()
        self._added: set[str] = set()
        self.copies: list[Copy] = []
        self.written: list[str] = []
        """The user's own files and folders that the agent may write."""
        self.settings: list[str] = []
        """The agent's folders and the sources of its copies, which no command may write."""
        self.own: dict[str, Bind] = {}
        """The mounts that only the agent has."""
        self.shared: dict[str, Bind] = {}
        """The mounts that the agent's commands have too."""
        self._workspace = workspace = setup.workspace
        self._hidden, self._protected = (
            [os.path.realpath(path) for path in matching(patterns, workspace)]
            for patterns in (
                setup.administrator.settings.get("paths.hide", ()),
                setup.settings.paths.protect,
            )
        )
        key = locations.path_key(workspace.root, 24)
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
        self.settings.append(path)
        return self._require_open(path)

    def _require_open(self, path: str) -> str:
        """The real path. Its mount or its copy would uncover what a sandbox hides."""
        if within_any(real := os.path.realpath(path), self._hidden):
            raise BrokerError(f"{quote(path)} is refused: it is in the administrator's paths.hide")
        return real

    def _add(self, folder: Folder, stand_in: str) -> None:
        real = self._outside_workspace(expand(folder.path))
        os.makedirs(real, 0o700, exist_ok=True)
        self._folders.append((folder, real, stand_in))
        self.own[real] = Bind(stand_in, writable=True)
        for name, file in folder.files.items():
            source = self._outside_workspace(expand(file.source) or f"{real}/{name}")
            if within_any(source, self._protected):
                file = replace(file, save=(), login=False)
            self.copies.append(Copy(file, source, f"{stand_in}/{name}"))
        if folder.databases:
            for name in os.listdir(real):
                if _matches(name, folder.databases):
                    self._require_open(f"{real}/{name}")
            _copy_databases(real, folder.databases)
        for entry in (*folder.write, *([f"{_DATABASES}/"] if folder.databases else [])):
            source = _present(f"{real}/{entry}")
            self.written.append(source)
            self.own[f"{real}/{entry.rstrip('/')}"] = Bind(source, writable=True)
        for entry in folder.protect:
            source = self._require_open(_present(f"{real}/{entry}/"))
            self.own[f"{real}/{entry}"] = Bind(source, writable=False)
        for name in folder.private:
            source = _present(f"{self._kept}/{len(self._folders)}/{name}/")
            self.own[f"{real}/{name}"] = Bind(source, writable=True)
            self.shared[_present(f"{real}/{name}/")] = Bind(source, writable=True)
        for name in os.listdir(real):
            path = f"{real}/{name}"
            if path in self.own or name in folder.files or _matches(name, folder.fresh):
                continue
            if os.path.islink(path):
                os.symlink(os.readlink(path), f"{stand_in}/{name}")
                self._links.add(path)
            elif os.path.isdir(path) or os.path.isfile(path):
                self.own[path] = Bind(path, writable=False)

    def _stand_in(self, path: str) -> str | None:
        """Where the agent's file of this name is kept, if it is directly in one of its folders."""
        above, name = os.path.split(path)
        for _, real, stand_in in self._folders:
            if real == os.path.realpath(above) and f"{real}/{name}" not in self.own:
                return f"{stand_in}/{name}"
        return None

    def add_settings(self, path: str, more: Document) -> None:
        """Add to the agent's copy of a JSON file, if it has one."""
        for copy in self.copies:
            if copy.path == self._stand_in(path) and path.endswith((".json", ".jsonc")):
                copy.extend(more)

    def add_file(self, path: str, text: str) -> None:
        """Give the agent a file of its own, if that name is free."""
        kept = self._stand_in(path)
        if kept and not os.path.lexists(kept) and all(kept != copy.path for copy in self.copies):
            with open(kept, "x", encoding="utf-8") as file:
                file.write(text)
            self._added.add(kept)

    def finish(self) -> list[str]:
        """Save what the profile lets the agent change. Returns the notices about the rest."""
        notices = [notice for copy in self.copies if (notice := copy.finish())]
        for folder, real, stand_in in self._folders:
            with suppress(OSError):
                dropped = [
                    quote(entry.name)
                    for entry in os.scandir(stand_in)
                    if not self._is_known(entry, folder, real) and not _is_empty_folder(entry)
                ]
                if dropped:
                    names = ", ".join(sorted(dropped))[:_LONGEST]
                    notices.append(f"the agent's new files in {quote(real)} were not kept: {names}")
        return notices

    def _is_known(self, entry: os.DirEntry[str], folder: Folder, real: str) -> bool:
        path = f"{real}/{entry.name}"
        return (
            path in self.own
            or entry.path in self._added
            or (path in self._links and entry.is_symlink())
            or entry.name in folder.files
            or _matches(entry.name, (*folder.fresh, *folder.quiet))
        )

    def for_commands(self, secret_files: Iterable[str]) -> Iterator[Entry]:
        """What the agent's commands see of its files."""
        for path in secret_files:
            text = b"{}\n" if path.endswith(".json") else None
            yield Entry(path, Effect.HIDE, Origin.AGENT, text=text)
        for path, bind in self.shared.items():
            yield from bind.entries(path)

    def for_agent(self, usual: Profile, widened: Profile) -> Profile:
        """The agent reads its copies, so the user's own files stay as hidden as they were."""
        hidden = usual.paths.select(Effect.HIDE)
        closed = {entry.path for entry in hidden}
        own = {path: bind for path, bind in self.own.items() if bind.source not in closed}
        entries = [each for each in hidden if each.origin is not Origin.OVERLAY]
        entries += (entry for path, bind in own.items() for entry in bind.entries(path))

        def is_undone(entry: Entry) -> bool:
            is_read = entry.origin is Origin.GRANT and entry.effect in (Effect.SHOW, Effect.PROTECT)
            return is_read or entry.origin is Origin.AGENT

        def is_replaced(entry: Entry) -> bool:
            path = entry.path
            return entry.effect is Effect.HIDE and (path in self.own or self._stands_in_for(path))

        profile = widened.changed(entries, drop=is_undone).changed(drop=is_replaced)
        kept = (path for path, bind in own.items() if not bind.writable)
        linked, links = link_targets(profile.paths, sorted({*self._links, *kept}))
        links = {at: to for at, to in (profile.links | links).items() if at not in self._links}
        return replace(profile.changed(linked), links=links)

    def _stands_in_for(self, path: str) -> bool:
        """Whether the agent has something else than the machine's file at `path`."""
        nearest = max((each for each in self.own if within(path, each)), key=len, default="")
        return bool(nearest) and self.own[nearest].source != nearest


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_empty_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False) and not os.listdir(entry)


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
            if _matches(name, patterns):
                with (
                    closing(sqlite3.connect(f"{folder}/{name}")) as source,
                    closing(sqlite3.connect(f"{draft}/{name}")) as target,
                ):
                    source.backup(target)
        os.rename(draft, f"{folder}/{_DATABASES}")
