"""A command that is running in a session's sandbox."""

from __future__ import annotations

import math

import anyio

from .errors import BrokerError
from .keeper.job import Job

TIMED_OUT = 124
GRACE = 0.2  # seconds for what the command left behind, as in `prog > >(tee log)`, to finish


class SandboxProcess:
    """Made by `EscalationSession.spawn`."""

    def __init__(self, job: Job, timeout: float | None) -> None:
        self._job = job
        self._limit = job.clock.limit(math.inf if timeout is None else timeout)
        self.timed_out = False

    async def _enforce_timeout(self) -> None:
        with self._limit:
            await self._job.wait()
            return
        self.timed_out = True
        self._job.kill()

    async def wait(self) -> int:
        """The exit status as a shell gives it: 128+N after signal N, and 124 after a timeout.

        What the command left in the background goes on until the session ends. Raises
        `BrokerError` if the sandbox was lost while the command ran.
        """
        ending = await self._job.wait()
        with anyio.move_on_after(GRACE):
            await self._job.gone.wait()
        if ending.lost:
            raise BrokerError(ending.failure)
        return TIMED_OUT if self.timed_out else ending.status

    @property
    def failure(self) -> str | None:
        """Why the command could not be started, once `wait` has given 126 or 127 for that."""
        return (self._job.ending and self._job.ending.failure) or None

    def send_signal(self, number: int) -> None:
        """Signal the command's process group."""
        self._job.signal(number, True)

    def kill(self) -> None:
        """End the command and all that it started, escalated commands included."""
        self._job.kill()
