"""The workspace's own copy of an agent's database, kept in step with the user's.

A database can name commands, so only what the profile's SQL selects reaches the user's. The
workspace's is opened only while no agent has it, so that nothing can be swapped meanwhile.
"""

from __future__ import annotations

import fcntl
import glob
import os
import sqlite3
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..base import atomic
from .history_profile import Database
from .project_folders import ProjectFolders

NAME = "execbroker"
_PATIENCE = 10  # seconds to wait for an agent outside that is writing


class Databases:
    def __init__(self, sql: Database, real: str, kept: str, project: ProjectFolders) -> None:
        self.real, self.own = real, f"{kept}/{NAME}"
        self._sql, self._kept, self._project = sql, kept, project
        os.makedirs(self.own, 0o700, exist_ok=True)
        os.makedirs(f"{real}/{NAME}", 0o700, exist_ok=True)  # Only what exists is mounted over.
        self._users = os.open(self.own, os.O_RDONLY | os.O_DIRECTORY)

    def _files(self, folder: str) -> list[str]:
        return glob.glob(self._sql.files, root_dir=folder)

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """Whether no other session has the workspace's databases. From now on, this one has."""
        with open(f"{self._kept}/lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_alone = False
            else:
                is_alone = True
            try:
                if is_alone:
                    self._disarm()
                yield is_alone
            finally:
                fcntl.flock(self._users, fcntl.LOCK_SH)

    def _disarm(self) -> None:
        """SQLite follows a link, and a rollback journal can name any file for it to delete."""
        for entry in os.scandir(self.own):
            mode = entry.stat(follow_symlinks=False).st_mode
            if not stat.S_ISDIR(mode) and (not stat.S_ISREG(mode) or entry.name[-8:] == "-journal"):
                os.unlink(entry.path)

    @contextmanager
    def _since(self, what: str) -> Iterator[int]:
        """When this was last done, in ms."""
        path, since, now = f"{self._kept}/{what}", 0, time.time_ns() // 10**6
        with suppress(FileNotFoundError, ValueError), open(path, "rb") as file:
            since = int(file.read())
        yield min(since, now) - 50  # The times of files lag behind the clock.
        atomic.write(path, b"%d" % now)

    def start(self, transcripts: dict[str, int]) -> None:
        """Take in what has happened outside. Each transcript comes with its time, in ms."""
        with self._turn() as is_alone:
            if not is_alone:
                return
            with self._since("indexed") as since:
                self._reindex(self.own, [x for x, time in transcripts.items() if time >= since])
            if self._sql.copy:
                self._take(self.real, "taken")
                if not os.path.exists(f"{self._kept}/adopted"):  # All workspaces once shared this.
                    self._take(f"{self.real}/{NAME}", "adopted")

    def _take(self, folder: str, what: str) -> None:
        for name in self._files(folder):
            if os.path.islink(source := f"{folder}/{name}") and folder != self.real:
                continue
            if not os.path.exists(target := f"{self.own}/{name}"):
                self._create(source, target)
            with self._since(what) as since:
                self._copy(source, target, since)

    def finish(self, transcripts: Collection[str]) -> None:
        """Tell the user's database of these changed transcripts, and of new conversations."""
        try:
            self._reindex(self.real, transcripts)
            with self._turn() as is_alone:
                for name in self._files(self.own) if is_alone and self._sql.copy else ():
                    if os.path.exists(target := f"{self.real}/{name}"):
                        with self._since("given") as since:
                            self._copy(f"{self.own}/{name}", target, since)
        finally:
            os.close(self._users)

    def _reindex(self, folder: str, changed: Collection[str]) -> None:
        for name in self._files(folder) if changed and self._sql.reindex else ():
            with _connect(f"{folder}/{name}") as database:
                database.execute(self._sql.reindex, {"first": min(changed)})

    def _create(self, source: str, target: str) -> None:
        with atomic.draft_in(self._kept) as draft:
            with _connect(draft, source) as database:
                query = "SELECT name, sql FROM source.sqlite_master WHERE sql NOT NULL"
                for name, sql in database.execute(f"{query} ORDER BY type != 'table'").fetchall():
                    if not name.startswith("sqlite_"):
                        database.execute(sql)
                    if name in self._sql.shared_tables:
                        database.execute(f'INSERT INTO main."{name}" SELECT * FROM source."{name}"')
            os.rename(draft, target)

    def _copy(self, source: str, target: str, since: int) -> None:
        with _connect(target, source) as database:
            database.create_function("since", 0, lambda: since, deterministic=True)
            database.create_function("in_project", 1, self._project.holds, deterministic=True)
            database.executescript(f"BEGIN; {self._sql.copy}; COMMIT")


@contextmanager
def _connect(path: str, source: str = "") -> Iterator[sqlite3.Connection]:
    uri = Path(path).as_uri()
    with closing(sqlite3.connect(uri, _PATIENCE, isolation_level=None, uri=True)) as database:
        deadline = time.monotonic() + 60  # A planted view or trigger may never end.
        database.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        database.execute("PRAGMA trusted_schema = OFF")
        if source:
            database.execute("ATTACH ? AS source", (f"{Path(source).as_uri()}?mode=ro",))
        yield database
