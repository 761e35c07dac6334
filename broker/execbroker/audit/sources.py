"""Which logs a reader asked for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import AuditError
from . import files, reader

_NAMED = re.compile(r"\d{8}T\d{6}\.\d{6}Z-([0-9a-f]{16})\.jsonl")


def named_session(path: Path) -> str | None:
    """The session id in a log's file name, if execbroker chose that name."""
    match = _NAMED.fullmatch(path.name)
    return match[1] if match else None


def find(paths: Sequence[Path], sessions: Sequence[str] = ()) -> list[Path]:
    """The logs in `paths`, or in the logs folder, of sessions whose ids start as given."""
    if not paths and not sessions:
        return [files.latest()]
    unique: dict[object, Path] = {}
    for path in paths or [files.logs_dir()]:
        for log in _inside(path) if path.is_dir() else [path]:
            unique.setdefault(log.absolute(), log)
    if not sessions:
        return list(unique.values())
    ids = {log: _session(log) for log in unique.values()}
    for prefix in sessions:
        if not any(each.startswith(prefix) for each in ids.values()):
            place = ", ".join(map(str, paths or [files.logs_dir()]))
            raise AuditError(f"no session in {place} has an id that starts with {prefix!r}")
    return [log for log, each in ids.items() if each.startswith(tuple(sessions))]


def _inside(folder: Path) -> list[Path]:
    try:
        found = [path for path in folder.iterdir() if path.suffix == ".jsonl"]
        if (folder / "logs").is_dir():  # a state folder
            found += [path for path in (folder / "logs").iterdir() if path.suffix == ".jsonl"]
    except OSError as error:
        raise AuditError(f"cannot list {error.filename}: {error.strerror}") from error
    # A link to a deleted log is kept, so that it gets reported. A FIFO would hang the reader.
    found = sorted(path for path in found if path.is_file() or not path.exists())
    if not found:
        raise AuditError(f"{folder} holds no audit log (*.jsonl)")
    return found


def _session(log: Path) -> str:
    if named := named_session(log):
        return named
    if log.exists() and not log.is_file():
        raise AuditError(f"{log} can be read only once, so it cannot be chosen by session")
    return str(next(reader.records(log, lambda _: None), {}).get("session", ""))
