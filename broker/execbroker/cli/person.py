"""Asking the user of the command line. The code that asks is imported at the first question."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import TYPE_CHECKING

from ..approval.own_terminal import has_terminal

if TYPE_CHECKING:
    from ..approval.inbox import Inbox
    from ..question import Answer, Question
    from .stdio.streams import Streams


def announcing_inbox(timeout: float) -> Inbox:
    from ..approval.inbox import TellingInbox

    return TellingInbox(timeout)


class Person:
    """An approver that asks on the terminal if there is one, and otherwise through the inbox."""

    decided_by = "person"

    def __init__(self, streams: Streams, timeout: float) -> None:
        self._timeout = timeout
        self._streams = streams
        self.on_terminal = has_terminal()

    @cached_property
    def _approver(self) -> Callable[[Question], Awaitable[Answer]]:
        from ..approval.prompt import TerminalApprover

        inbox = announcing_inbox(self._timeout)
        return TerminalApprover(self._streams.held, inbox) if self.on_terminal else inbox

    async def __call__(self, question: Question) -> Answer:
        return await self._approver(question)
