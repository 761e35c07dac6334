"""Telling whether git is at work in a folder, outside the sandbox."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...base.paths import within_any

_ROUNDS = 20


def git_runs_in(folders: Sequence[str]) -> bool:
    """Whether a git process has its working directory in one of `folders`.

    Processes that start during the search are looked at too, so the answer is fresh on return.
    """
    seen: set[str] = set()
    for _ in range(_ROUNDS):
        try:
            pids = [name for name in os.listdir("/proc") if name.isdigit() and name not in seen]
        except OSError:
            break
        if not pids:
            break
        if any(_is_git_in(pid, folders) for pid in pids):
            return True
        seen.update(pids)
    return False


def _is_git_in(pid: str, folders: Sequence[str]) -> bool:
    try:
        if not within_any(os.readlink(f"/proc/{pid}/cwd"), folders):
            return False
        with open(f"/proc/{pid}/stat", "rb") as file:
            name, _, rest = file.read().partition(b"(")[2].rpartition(b") ")
    except OSError:  # it has ended, or is another user's
        return False
    # A process that has forked but not yet run its program (PF_FORKNOEXEC) may be about to be git.
    fields = rest.split()
    starting = len(fields) > 6 and fields[0] != b"S" and int(fields[6]) & 0x40
    return name == b"git" or name.startswith(b"git-") or bool(starting and int(pid) != os.getpid())
