"""Asking the user of the command line. The code that asks is imported at the first question."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import TYPE_CHECKING

from ..approval.own_terminal import has_terminal, unread_lines
from ..approval.presence import Presence, in_ci

if TYPE_CHECKING:
    from ..approval.inbox import Inbox
    from ..question import Answer, Question
    from .stdio.streams import Streams


def announcing_inbox(timeout: float) -> Inbox:
    from ..approval.inbox import TellingInbox

    return TellingInbox(timeout)


class Person:
    """An approver that asks through the inbox, and on the terminal too if there is one."""

    decided_by = "person"

    def __init__(self, streams: Streams, timeout: float) -> None:
        self._timeout = timeout
        self._streams = streams
        self.presence = Presence(expected=not in_ci(), typed=self._typed)
        self.on_terminal = has_terminal()

    def _typed(self) -> object:
        relay = self._streams.terminal
        return relay and relay.keys.count, unread_lines()

    @cached_property
    def _approver(self) -> Callable[[Question], Awaitable[Answer]]:
        if not self.on_terminal:
            return announcing_inbox(self._timeout)
        from ..approval.terminal import TerminalApprover

        return TerminalApprover(self._streams.held, self._timeout)

    async def __call__(self, question: Question) -> Answer:
        return await self._approver(question)
