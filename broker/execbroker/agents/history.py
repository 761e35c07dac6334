"""The history that an agent has: this project's part of the user's, and what it adds to that."""

from __future__ import annotations

import fcntl
import glob
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..base.text import printable, quote
from .history_database import Databases
from .history_folder import HistoryFolder, is_named_by
from .history_lines import Lines, lines_of
from .history_profile import Database, Layout
from .project_folders import ProjectFolders

_LONGEST = 200


class History:
    def __init__(self, workspace: str, kept: str, closed: list[str]) -> None:
        """`kept` is the workspace's lasting folder, which no sandbox sees.

        `closed` are the paths that settings hide or protect.
        """
        self._project, self._kept, self._closed = ProjectFolders(workspace), kept, closed
        self._folders: dict[str, HistoryFolder] = {}
        self._files: list[Lines] = []
        self._databases: list[Databases] = []
        self._ids: set[str] = set()
        self._foreign_ids: set[str] = set()
        self._store, self._lock = "", -1
        self._notices: list[str] = []

    def _new_path(self, name: str) -> str:
        """Hard links need the file system of the home folder, which /tmp seldom has."""
        if not self._store:
            os.makedirs(self._kept, 0o700, exist_ok=True)
            for left in glob.glob(f"{glob.escape(self._kept)}/session-*"):
                with suppress(OSError):  # Its session is still running.
                    os.close(_locked(left))
                    shutil.rmtree(left)
            draft = tempfile.mkdtemp(prefix="", dir=self._kept)
            self._lock, self._store = _locked(draft), f"{self._kept}/session-{draft[-8:]}"
            os.rename(draft, self._store)
        return f"{self._store}/{len(self._folders) + len(self._files)}-{name}"

    def add_folder(self, name: str, real: str, layout: Layout) -> HistoryFolder:
        os.mkdir(own := self._new_path(name), 0o700)
        closed = [path for path in self._closed if path.startswith(f"{real}/")]
        folder = HistoryFolder(real, own, layout, self._project, closed)
        self._ids |= folder.fill({x for x in self._ids if not is_named_by(x, self._foreign_ids)})
        self._foreign_ids |= folder.foreign_ids
        if folder.unplaced:
            self._notices.append(
                f"the agent will not find {folder.unplaced} of the files in {quote(real)}, as they"
                " do not say which project they belong to"
            )
        self._folders[f"{name}\0{real}"] = folder
        return folder

    def add_file(self, name: str, real: str, layout: Layout) -> str:
        """Returns the file with this project's lines."""

        def is_shown(line: bytes) -> bool:
            if layout.cwd:
                return self._project.holds(_field(line, layout.cwd))
            return _field(line, layout.id) in self._ids

        text = b"".join(line + b"\n" for line in lines_of(real) if is_shown(line))
        self._ids |= layout.ids_in(text)
        with open(own := self._new_path(name), "xb") as file:
            file.write(text)
        self._files.append(Lines(real, own, is_shown if layout.cwd else bool))
        return own

    def watch(self, real: str) -> None:
        """The agent has the whole of this file."""
        self._files.append(Lines(real, real, lambda _: True))

    def add_databases(self, real: str, sql: Database) -> str:
        """Returns the folder that holds the workspace's own."""
        kept = f"{self._kept}/databases-{len(self._databases)}"
        self._databases.append(databases := Databases(sql, real, kept, self._project))
        times = {path: folder.files[name][2] // 10**6 for path, folder, name in self._transcripts()}
        with self._noting(real):
            databases.start(times)
        return databases.own

    def _transcripts(self) -> Iterator[tuple[str, HistoryFolder, str]]:
        """Each with its path from the agent's folder."""
        for key, folder in self._folders.items():
            top = key.partition("\0")[0]
            yield from ((f"{top}/{name}", folder, name) for name in folder.files)

    @contextmanager
    def _noting(self, real: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            cause = printable(str(error))[:_LONGEST]
            self._notices.append(
                f"the agent's database in {quote(real)} is out of step with the one inside, so"
                f" an older conversation may resume: {cause}"
            )

    def take_notices(self) -> list[str]:
        notices, self._notices = self._notices, []
        return notices

    def save(self) -> None:
        """Called now and then while the agent runs, so that little depends on a clean end."""
        self._project.refresh()
        parts: list[HistoryFolder | Lines] = [*self._folders.values(), *self._files]
        for each in parts:
            with suppress(OSError, RecursionError):  # `finish` reports what lasts.
                each.save()

    def finish(self) -> list[str]:
        """Returns the notices about what was not saved."""
        self._project.refresh()
        self._notices += filter(None, [file.finish() for file in self._files])
        aside = self._store.replace(f"{self._kept}/session-", f"{self._kept}/unsaved-")
        is_saved = [self._finish_folder(folder, aside) for folder in self._folders.values()]
        for folder in self._folders.values() if all(is_saved) else ():
            folder.remove_deleted()  # Otherwise the unsaved files may be these, in a new form.
        changed = [path for path, folder, name in self._transcripts() if name in folder.saved]
        for databases in self._databases:
            with self._noting(databases.real):
                databases.finish(changed)
        if self._store:
            with suppress(OSError, RecursionError):
                shutil.rmtree(self._store) if all(is_saved) else os.rename(self._store, aside)
            os.close(self._lock)
        return self.take_notices()

    def _finish_folder(self, folder: HistoryFolder, aside: str) -> bool:
        try:
            unsaved = folder.save()
        except (OSError, RecursionError):
            unsaved = ["."]
        if unsaved:
            names = ", ".join(map(quote, sorted(unsaved)))[:_LONGEST]
            self._notices.append(
                f"some files did not fit this project's history in {quote(folder.real)}, and were"
                f" left in {quote(f'{aside}/{os.path.basename(folder.own)}')}: {names}"
            )
        return not unsaved


def _locked(folder: str) -> int:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def _field(line: bytes, name: str) -> str | None:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if isinstance(value := json.loads(line)[name], str):
            return value
    return None
