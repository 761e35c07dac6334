"""What an agent has changed in one workspace, and the user's own files do not have.

It is stored in execbroker's state folder, which no sandbox sees. The agent gets the keys of
`own.json` back at its next start. It gets nothing of a `Batch`, which waits for a yes.
"""

from __future__ import annotations

import json
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from ..base import atomic, content, locations
from ..base.content import MISSING, Content
from ..base.locks import locked_folder
from ..base.paths import open_folder
from ..filestops.edits import Edit
from .merging import KeyChange

UNKNOWN, TRUST = "unknown", "trust"
"""The batches that grow from session to session, and that only a review asks about."""

_PATIENCE = 30  # seconds
T = TypeVar("T")


class Batch(Struct, frozen=True):
    """The changes that one question is about."""

    keys: tuple[KeyChange, ...] = ()
    files: tuple[Edit, ...] = ()
    missed: str | None = None
    """The id of that question, if nobody answered it."""

    def __bool__(self) -> bool:
        return bool(self.keys or self.files)


def folder_for(agent: str, workspace: str) -> Path:
    return locations.state_dir() / "agents" / agent / locations.path_key(workspace, 24)


class Kept:
    """Its methods raise OSError and ValueError. Change it only while it is `locked`."""

    def __init__(self, agent: str, workspace: str) -> None:
        self.folder = folder_for(agent, workspace) / "kept"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One lock serves all workspaces, since it covers the user's own files too."""
        locations.state_dir().mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with locked_folder(locations.state_dir() / "agents", _PATIENCE):
            yield

    def own_keys(self) -> list[KeyChange]:
        return self._read("own.json", list[KeyChange]) or []

    def set_own_keys(self, changes: Iterable[KeyChange]) -> None:
        self._write("own.json", list(changes))

    def names(self) -> list[str]:
        """Those of the batches, with the oldest session's first."""
        return sorted(path.stem for path in self.folder.glob("*.batch"))

    def batch(self, name: str) -> Batch:
        return self._read(f"{name}.batch", Batch) or Batch()

    def put(self, name: str, batch: Batch) -> None:
        if batch:
            self._write(f"{name}.batch", batch)
        else:
            for suffix in ("batch", "diff"):
                (self.folder / f"{name}.{suffix}").unlink(missing_ok=True)

    def add(self, batch: Batch) -> str:
        """Store a batch, and return its name. The same changes are never stored twice."""
        same = (name for name in self.names() if name.isdigit() and _same(self.batch(name), batch))
        if (name := next(same, None)) is None:
            self.put(name := str(time.time_ns()), batch)
        return name

    def extend(self, name: str, keys: Sequence[KeyChange], files: Sequence[Edit] = ()) -> None:
        """A later change of a key or a file replaces the earlier one."""
        old = self.batch(name)
        by_key = {(each.path, each.key): each for each in (*old.keys, *keys)}
        by_path = {each.path: each for each in (*old.files, *files)}
        self.put(name, Batch(tuple(by_key.values()), tuple(by_path.values())))

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            # msgspec's parser would refuse the surrogates that stand for bytes outside UTF-8.
            return msgspec.convert(json.loads((self.folder / name).read_bytes()), kind)
        except FileNotFoundError:
            return None
        except (ValueError, msgspec.ValidationError):
            raise ValueError(f"{self.folder / name} is damaged, so delete it") from None

    def _write(self, name: str, value: object) -> None:
        atomic.write(self.folder / name, json.dumps(msgspec.to_builtins(value)).encode())


def _same(one: Batch, other: Batch) -> bool:
    return (one.keys, one.files) == (other.keys, other.files)


def write_users_file(edit: Edit) -> None:
    """Make the edit, unless the file has changed since it was read. No link is followed."""
    path, before, after = edit.path, edit.before, edit.after
    if after != MISSING:
        os.close(open_folder("/", os.path.dirname(path).split("/")[1:], create=True))
    if read_users_file(path) != before:
        raise OSError(0, "something else has changed it meanwhile", path)
    if not (before.kind == after.kind == stat.S_IFREG and before.mode & stat.S_IWUSR):
        content.write(path, after)
        return
    # Replacing the file would take away the mounts that hide it from sandboxes.
    if os.lstat(path).st_nlink == 1:
        with open(path, "ab") as file:  # A full disk then leaves the old text whole.
            file.write(b"\n" * (len(after.data) - len(before.data)))
    content.overwrite(path, after)


def read_users_file(path: str) -> Content:
    with suppress(NotADirectoryError):
        return content.read(path, 64 << 20)
    return MISSING
