"""Ending `run` when nobody reads its output.

The command may be over while `run` still has output or a message to write. If the reader has
stopped, that write blocks forever, and neither a timeout nor a signal would seem to have worked.
"""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE = 1.0  # seconds that a reader gets to take the last output of a command that was killed


def _is_stalled() -> bool:
    return len(select.select([], [1, 2], [], 0)[1]) < 2


@contextmanager
def exit_if_stalled(seconds: float, status: int) -> Iterator[None]:
    """Exit with `status` if the block is not done after `seconds` and stdout or stderr is full.

    No cleanup runs then, so enter this only after the session has ended.
    """
    done = threading.Event()

    def watch() -> None:
        while not done.wait(min(max(seconds, PATIENCE), threading.TIMEOUT_MAX)):
            if _is_stalled():
                os._exit(status)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
