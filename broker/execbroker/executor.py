"""The hook by which an application brings its own sandbox and prepares escalated commands."""

from __future__ import annotations

from collections.abc import Sequence

from .model import Command, ExecRequest


class CommandExecutor:
    """Subclass this, and override either method. As it stands it changes nothing."""

    def sandbox_argv(self, argv: Sequence[str], writable: Sequence[str]) -> Sequence[str] | None:
        """A command that runs `argv` in the application's sandbox, or None for execbroker's.

        It is called for each sandbox that a session starts. The sandbox must keep inherited
        descriptors open, show the programs beside `argv[0]` at their own paths, and let nothing
        be written but `writable`: that is what escalations are judged against.
        """
        return None

    async def prepare_escalated(self, request: ExecRequest, command: Command) -> Command:
        """The command to start for an escalated `request`. If this raises, nothing is started."""
        return command
