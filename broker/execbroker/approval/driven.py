"""Asking the person when an editor or a script drives the agent through its streams.

A terminal that was inherited is that program's, so no key is taken from it.
"""

from __future__ import annotations

import os
import termios
from contextlib import suppress

from ..base.text import printable
from ..errors import BrokerError
from ..question import Question, topic
from .inbox import TellingInbox
from .own_terminal import open_terminal


class DrivenInbox(TellingInbox):
    """Most such programs hide stderr, so this also rings their terminal, if they have one."""

    answered_in = "`execbroker approvals`"

    def _announce(self, question: Question) -> None:
        super()._announce(question)
        with suppress(BrokerError, OSError, termios.error), open_terminal() as fd:
            if os.tcgetpgrp(fd) == os.getpgrp():
                line = printable(f"execbroker: {topic(question)} waits in `execbroker approvals`")
                by_lines = termios.tcgetattr(fd)[3] & termios.ICANON  # Otherwise something draws.
                os.write(fd, f"\a{line}\n".encode() if by_lines else b"\a")
