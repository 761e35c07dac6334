"""A command that is running in a session's sandbox."""

from __future__ import annotations

from .keeper.job import Job


class SandboxProcess:
    """Made by `EscalationSession.spawn`."""

    def __init__(self, job: Job) -> None:
        self._job = job

    async def wait(self) -> int:
        """The exit status as a shell gives it: 128+N after signal N, and 124 after a timeout.

        What the command left in the background goes on until the session ends. Raises
        `BrokerError` if the sandbox was lost while the command ran.
        """
        return await self._job.status()

    @property
    def timed_out(self) -> bool:
        return self._job.timed_out

    @property
    def failure(self) -> str | None:
        """Why the command could not be started, or which limit ended it. Call `wait` first."""
        return self._job.failure

    def send_signal(self, number: int) -> None:
        """Signal the command's process group."""
        self._job.signal(number, True)

    def kill(self) -> None:
        """End the command and all that it started, escalated commands included."""
        self._job.kill()
