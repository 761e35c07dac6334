"""The list of sessions, in the order in which they started.

The logs folder cannot show that a log was deleted, and its names sort by a clock that may have been
wrong. So each session also appends its entry's name to a file beside that folder. Retention appends
the name again, after `removed`.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from ..errors import AuditError

ENTRY = r"\d{8}T\d{6}\.\d{6}Z-([0-9a-f]{16})\.jsonl"


def path_for(logs: Path) -> Path:
    return logs.with_name("sessions.txt")


def note(logs: Path, name: str, *, removed: bool = False) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(path_for(logs), flags, 0o600), "wb") as file:
        file.write(f"{'removed ' if removed else ''}{name}\n".encode())


def names(logs: Path) -> list[str]:
    """The entries that the folder should hold, oldest first."""
    path = path_for(logs)
    try:
        text = path.read_text("latin-1") if path.is_file() else ""
    except OSError as error:
        raise AuditError(f"cannot read {path}: {error.strerror}") from error
    expected: dict[str, None] = {}
    # A search, unlike a split into lines, also finds the name that follows a failed write.
    for removed, name, _ in re.findall(f"(removed )?({ENTRY})", text):
        if removed:
            expected.pop(name, None)
        else:
            expected[name] = None
    return list(expected)
