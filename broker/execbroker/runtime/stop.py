"""Ending a session for `execbroker stop`."""

from __future__ import annotations

import signal

import anyio

from ..keeper.job import GRACE, STOP_GRACE
from ..keeper.refusals import reads_commands
from .owner import Owner


async def handle(owner: Owner) -> None:
    """The reply comes at once. The sender then waits until the session has gone."""
    if not owner.stopped:
        owner.recorder.note("stop")
        owner.begin_stop()
        owner.start(_end, owner)


async def _end(owner: Owner) -> None:
    # The commands that these have moved elsewhere hear of it from their wrappers.
    jobs = [job for job in owner.jobs if not job.tree.above and job.ending is None]
    try:
        for job in jobs:
            job.stopped = True
            # An interactive shell ignores SIGTERM.
            job.signal(signal.SIGHUP if reads_commands(job.argv) else signal.SIGTERM, to_group=True)
            job.signal(signal.SIGCONT, to_group=True)
        with anyio.move_on_after(STOP_GRACE):
            for job in jobs:
                await job.wait()
        with anyio.move_on_after(GRACE):
            for job in jobs:
                await job.gone.wait()
    finally:
        owner.serving.cancel()
