"""Which logs a reader asked for. A log that should be there and is not is returned too."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import AuditError
from . import files, reader

_NAMED = re.compile(files.ENTRY)


def named_session(path: Path) -> str | None:
    """The session id in a log's file name, if execbroker chose that name."""
    match = _NAMED.fullmatch(path.name)
    return match[1] if match else None


def find(paths: Sequence[Path], sessions: Sequence[str] = (), *, every: bool = False) -> list[Path]:
    """The logs in `paths`, or in the logs folder, of sessions whose ids start as given.

    With neither, this is the latest session's log, or with `every` all of this user's.
    """
    if not paths and not sessions and not every:
        return [files.latest()]
    unique: dict[object, Path] = {}
    for path in paths:
        for log in _inside(path) if path.is_dir() else [path]:
            unique.setdefault(log.absolute(), log)
    logs = list(unique.values()) if paths else _of_state(files.logs_dir())
    if not sessions:
        if not logs:
            raise AuditError(f"no session has been logged in {files.logs_dir()} yet")
        return logs
    ids = {log: _session(log) for log in logs}
    for prefix in sessions:
        if not any(each.startswith(prefix) for each in ids.values()):
            place = ", ".join(map(str, paths or [files.logs_dir()]))
            raise AuditError(f"no session in {place} has an id that starts with {prefix!r}")
    return [log for log, each in ids.items() if each.startswith(tuple(sessions))]


def _inside(folder: Path) -> list[Path]:
    if folder.resolve().name == "logs" and files.index_path(folder.resolve()).exists():
        found = _of_state(folder)
    else:
        found = sorted(_listed(folder) + _deleted_from(folder))
        if (folder / "logs").is_dir() or files.index_path(folder / "logs").exists():
            found += _of_state(folder / "logs")
    if not found:
        raise AuditError(f"{folder} holds no audit log (*.jsonl)")
    return found


def _of_state(logs: Path) -> list[Path]:
    """The logs of a state folder, in the order in which their sessions started."""
    expected = [logs / name for name in files.indexed(logs.resolve())]
    others = set(_listed(logs)).difference(expected) if logs.is_dir() else set()
    return sorted(others) + list(filter(_readable_or_gone, expected))


def _listed(folder: Path) -> list[Path]:
    try:
        named = [path for path in folder.iterdir() if path.suffix == ".jsonl"]
    except OSError as error:
        raise AuditError(f"cannot list {error.filename}: {error.strerror}") from error
    return list(filter(_readable_or_gone, named))


def _readable_or_gone(path: Path) -> bool:
    # A link to a deleted log is kept, so that it gets reported. A FIFO would hang the reader.
    return os.path.isfile(path) or not os.path.exists(path)


def _deleted_from(folder: Path) -> list[Path]:
    """The logs that this user's sessions wrote in the folder, and that are gone."""
    real = folder.resolve()
    targets = (entry.readlink() for entry in files.entries() if entry.is_symlink())
    gone = {each.name for each in targets if each.parent == real and not os.path.lexists(each)}
    return [folder / name for name in gone]


def _session(log: Path) -> str:
    if named := named_session(log):
        return named
    if not log.exists():
        return ""
    if not log.is_file():
        raise AuditError(f"{log} can be read only once, so it cannot be chosen by session")
    return str(next(reader.records(log, lambda _: None), {}).get("session", ""))
