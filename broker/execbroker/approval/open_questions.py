"""A session's open questions.

A command runs only if the approver says yes before the timeout, and while the process that asked is
still alive.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import anyio
from msgspec import structs

from ..base.tasks import Starter
from ..errors import BrokerError
from ..model import DecidedBy
from ..question import Answer, AnswerRecord, Approver, Choice, Question, is_person
from .outcome import WITHDRAWN, Outcome
from .shared import SharedOutcomes

MAX_OPEN = 32
_LONGEST_NOTE = 1000

Call = Callable[..., Awaitable[Any]]
"""Calls one of the application's functions in the context of the command that asked."""


class Unanswered(BrokerError):
    """Raised by an approver whose prompt closed with no answer. It is logged as a `timeout`."""


class OpenQuestions:
    """Puts questions to the approver, and asks identical ones only once.

    `on_open` and `on_close` write the audit records.
    """

    def __init__(
        self,
        approver: Approver,
        timeout: float,
        start: Starter,
        on_open: Callable[[Question], None],
        on_close: Callable[[Question, Outcome], AnswerRecord | None],
    ) -> None:
        self._approver = approver
        self._timeout = timeout
        self._on_open = on_open
        self._on_close = on_close
        self._open = SharedOutcomes(start)

    async def put(self, question: Question, key: Hashable, call: Call) -> Outcome | None:
        """Ask the question, or wait for the open one that has the same key.

        Returns None if the answer was a yes that an earlier request has used, so that this one must
        ask again. Cancel the call when the process that asked is gone.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        if key not in self._open.pending and len(self._open.pending) >= MAX_OPEN:
            return Outcome("denied", reason=f"{MAX_OPEN} questions are open already")
        outcome, taken = await self._open.join(key, partial(self._attend, question, call))
        return None if taken and outcome.allowed else outcome

    async def _attend(self, question: Question, call: Call) -> Outcome:
        outcome = WITHDRAWN
        try:
            self._on_open(question)
            heard = await self._hear(question, call)
            await anyio.lowlevel.checkpoint_if_cancelled()
            outcome = heard
        finally:
            record = self._on_close(question, outcome)
        return structs.replace(outcome, record=record)

    async def _hear(self, question: Question, call: Call) -> Outcome:
        with anyio.move_on_after(self._timeout) as patience:
            try:
                outcome = self._read(question, await call(self._approver, question))
            except Unanswered as error:
                outcome = Outcome("timeout", reason=str(error))
            except (Exception, SystemExit) as error:
                outcome = _failed(f"{type(error).__name__}: {error}")
            # An approver may swallow its cancellation, or hold up the loop, and answer late.
            if anyio.current_time() < patience.deadline and not patience.cancel_called:
                return outcome
        return Outcome("timeout", reason=f"nobody approved this within {self._timeout:g} s")

    def _read(self, question: Question, reply: object) -> Outcome:
        if isinstance(reply, bool):
            reply = "once" if reply else "deny"
        answer = reply if isinstance(reply, Answer) else Answer(reply)  # type: ignore[arg-type]
        if not isinstance(answer.choice, str) or answer.choice not in get_args(Choice):
            return _failed(f"{answer.choice!r:.80} is not once, session, always or deny")
        if not isinstance(answer.note, str) or not isinstance(answer.prefix, bool):
            return _failed("an answer's note must be text, and its prefix True or False")
        person = is_person(self._approver)
        by: DecidedBy = "person" if person else "host"
        note = answer.note[:_LONGEST_NOTE]
        if answer.choice == "deny":
            reason = f"{'a person' if person else 'the approver'} said no"
            answer = replace(answer, note=note, prefix=False)
            return Outcome("denied", by, f"{reason}: {note}" if note else reason, answer)
        choice = answer.choice if answer.choice in question.choices else "once"
        prefix = answer.prefix and choice != "once" and question.prefix is not None
        return Outcome("approved", by, "", replace(answer, choice=choice, note=note, prefix=prefix))


def _failed(cause: str) -> Outcome:
    return Outcome("error", reason=f"the approver failed: {cause}")
