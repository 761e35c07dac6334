"""Running the programs that set a sandbox up from outside."""

from __future__ import annotations

import fcntl
import os
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack


def run_helper(
    argv: Sequence[str],
    timeout: float | None = None,
    stdin: int = subprocess.DEVNULL,
    pass_fds: Sequence[int] = (),
) -> subprocess.CompletedProcess[str]:
    """It gets none of the broker's variables, and is out of the way of Ctrl-C."""
    return subprocess.run(
        argv,
        stdin=stdin,
        capture_output=True,
        errors="surrogateescape",
        pass_fds=pass_fds,
        env={},
        cwd="/",
        timeout=timeout,
        start_new_session=True,
    )


def keep_to_pass(fd: int, held: ExitStack) -> int:
    """Move `fd` above the numbers of stdio, which may be closed, and close it with `held`."""
    try:
        kept = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(fd)
    held.callback(os.close, kept)
    return kept
