"""Questions under MCP: the form that shows one, and how it reaches the call that caused it."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import anyio
import msgspec
from mcp import types

from ... import Answer, BrokerError, Inbox, Question
from ...approval.open_questions import Unanswered
from ...approval.presence import Presence
from ...question import subject


def form(question: Question) -> types.ElicitRequestFormParams:
    """The form for a question. No field is required, since some clients accept with no content."""
    fields: dict[str, Any] = {
        "choice": {
            "type": "string",
            "title": "Answer",
            "enum": list(question.choices),
            "default": "once",
        },
        "note": {"type": "string", "title": "Note", "description": "With deny, for the agent"},
    }
    if question.prefix is not None:
        fields["prefix"] = {"type": "boolean", "title": "Remember the prefix", "default": False}
    return types.ElicitRequestFormParams(
        message=f"May {subject(question)}?\n\n{question}",
        requested_schema={"type": "object", "properties": fields},
    )


def read(reply: object) -> Answer | BrokerError:
    """Return the person's answer, or the error to raise if the reply holds no answer."""
    if not isinstance(reply, types.ElicitResult):
        return BrokerError("the client's reply was not an elicitation result")
    if reply.action == "cancel":  # in MCP, this means that the form closed with no choice made
        return Unanswered("the question was dismissed without an answer")
    if reply.action != "accept":
        return Answer("deny")
    given = {name: value for name, value in (reply.content or {}).items() if value is not None}
    try:
        return msgspec.convert({"choice": "once", **given}, Answer)
    except msgspec.ValidationError as error:
        return BrokerError(f"the client's reply does not fit the form: {error}")


class Pending:
    """A question that waits for the client."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.answer: Answer | BrokerError | None = None
        self.closed = anyio.Event()

    def close(self, answer: Answer | BrokerError | None = None) -> None:
        """Settle the question, unless it is settled already.

        With no answer, it goes to the inbox.
        """
        if not self.closed.is_set():
            self.answer = answer
            self.closed.set()


class QuestionRoute:
    """Carries one tool call's questions to the client, until the client can no longer be asked."""

    def __init__(self, *, connected: bool) -> None:
        self.connected = connected
        self.pending: dict[str, Pending] = {}
        self.in_inbox = 0
        self._changed = anyio.Event()

    async def ask(self, question: Question) -> Answer | None:
        if not self.connected:
            return None
        pending = self.pending[question.id] = Pending(question)
        self.wake()
        try:
            await pending.closed.wait()
        finally:
            pending.close()
            del self.pending[question.id]
        if isinstance(pending.answer, BrokerError):
            raise pending.answer
        return pending.answer

    def unanswered(self) -> list[Pending]:
        return [each for each in self.pending.values() if not each.closed.is_set()]

    def hang_up(self) -> None:
        self.connected = False
        for pending in self.pending.values():
            pending.close()

    def wake(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def changed(self) -> None:
        await self._changed.wait()


LINE: ContextVar[QuestionRoute] = ContextVar("line")
"""The route of the tool call that started the command, even if that call has since returned."""


class Elicitor:
    """An approver that asks the client while the tool call lasts, and otherwise uses the inbox."""

    decided_by = "person"

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self.in_inbox = 0
        self._shows_forms = False
        # Typing in the client cannot be seen, so one that shows forms is always asked.
        self.presence = Presence(typed=lambda: self._shows_forms and object())

    async def __call__(self, question: Question) -> Answer:
        line = LINE.get()
        self._shows_forms = self._shows_forms or line.connected
        if (answer := await line.ask(question)) is not None:
            return answer
        self.in_inbox += 1
        line.in_inbox += 1
        try:
            return await self._inbox(question)
        finally:
            self.in_inbox -= 1
            line.in_inbox -= 1
