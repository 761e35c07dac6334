"""Removing old logs from the logs folder."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from ..base.locks import locked_folder
from . import files, reader
from .writer import AuditLog


def prune(log: AuditLog, days: float, megabytes: float) -> None:
    """Remove the logs over either limit (0 is none), oldest first. Each is noted in `log` first."""
    try:
        with locked_folder(files.logs_dir(), patience=0):
            _prune(log, days, megabytes)
    except BlockingIOError:
        pass  # another session is already removing old logs
    except OSError as error:
        log.write("fault", {"reason": f"cannot remove old logs: {error.strerror}"})


def _prune(log: AuditLog, days: float, megabytes: float) -> None:
    logs = [(path, status) for path in files.entries() if (status := _own(path))]
    total = sum(status.st_size for _, status in logs)
    for path, status in logs:
        if days and time.time() - status.st_mtime > days * 86400:
            limit = "keep_days"
        elif megabytes and total > megabytes * 1e6:
            limit = "keep_megabytes"
        else:
            continue
        try:
            with files.open_regular(path) as file:
                if path.name == log.path.name or files.in_use(file.fileno()):
                    continue
            log.write("removal", {"file": path.name, "bytes": status.st_size, "limit": limit})
            files.discard(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.write("fault", {"reason": f"cannot remove {path.name}: {error.strerror}"})
            continue
        total -= status.st_size


def _own(path: Path) -> os.stat_result | None:
    """The file's status if it is this user's log and execbroker chose its name, or else None.

    Only such a log has its session's id in its name.
    """
    with suppress(OSError), files.open_regular(path) as file:
        status = os.fstat(file.fileno())
        start = reader.parse(file.readline(1 << 16))
        named = start and path.name.endswith(f"-{start.get('session')}.jsonl")
        if named and status.st_uid == os.geteuid():
            return status
    return None
