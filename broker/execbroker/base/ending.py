"""How a command ended."""

from __future__ import annotations

import signal
from typing import NamedTuple


class Ending(NamedTuple):
    code: int = 0
    signal: int = 0
    failure: str = ""
    """Why the command never started, why it was lost, or which limit ended it."""
    lost: bool = False
    """Whether its sandbox or keeper failed, so that the status says nothing about the command."""
    expired: bool = False
    """Whether it was lost because its container reached its lifetime."""

    @property
    def status(self) -> int:
        """The exit status as a shell gives it."""
        return 128 + self.signal if self.signal else self.code


KILLED = Ending(signal=signal.SIGKILL.value)
