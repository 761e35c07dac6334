"""A session's open questions.

A command runs only if the approver says yes before the timeout, and while the process that asked is
still alive.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import replace
from typing import Any, get_args

import anyio
from msgspec import Struct, field, structs

from ..errors import BrokerError
from ..model import DecidedBy
from ..question import Answer, AnswerRecord, Approver, Choice, Question, is_person
from .outcome import WITHDRAWN, Outcome

MAX_OPEN = 32
_LONGEST_NOTE = 1000

Call = Callable[..., Awaitable[Any]]
"""Calls one of the application's functions in the context of the command that asked."""


class Unanswered(BrokerError):
    """Raised by an approver whose prompt closed with no answer. It is logged as a `timeout`."""


class _Open(Struct):
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    closed: anyio.Event = field(default_factory=anyio.Event)
    outcome: Outcome = WITHDRAWN
    askers: list[object] = field(default_factory=list)
    """One token for each request that waits on this question, in order of arrival."""
    spent: bool = False


class OpenQuestions:
    """Puts questions to the approver, and asks identical ones only once.

    `start` starts a task that the session owns. `on_open` and `on_close` write the audit records.
    """

    def __init__(
        self,
        approver: Approver,
        timeout: float,
        start: Callable[..., None],
        on_open: Callable[[Question], None],
        on_close: Callable[[Question, Outcome], AnswerRecord | None],
    ) -> None:
        self._approver = approver
        self._timeout = timeout
        self._start = start
        self._on_open = on_open
        self._on_close = on_close
        self._open: dict[Hashable, _Open] = {}

    async def put(self, question: Question, key: Hashable, call: Call) -> Outcome | None:
        """Ask the question, or wait for the open one that has the same key.

        Returns None if the answer was a yes that an earlier request has used, so that this one must
        ask again. Cancel the call when the process that asked is gone.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        entry = self._open.get(key)
        if entry is None:
            if len(self._open) >= MAX_OPEN:
                return Outcome("denied", reason=f"{MAX_OPEN} questions are open already")
            entry = _Open()
            # The question gets its own task, since it outlives its first asker if others wait.
            self._start(self._attend, entry, question, key, call)
            self._open[key] = entry
        entry.askers.append(me := object())
        try:
            await entry.closed.wait()
            # Trio wakes tasks in any order, but a yes is for the asker that the question showed.
            while entry.askers[0] is not me:
                await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint_if_cancelled()
        finally:
            entry.askers.remove(me)
            if not entry.askers:
                entry.scope.cancel()
                self._forget(key, entry)
        spent, entry.spent = entry.spent, True
        return None if spent and entry.outcome.allowed else entry.outcome

    def _forget(self, key: Hashable, entry: _Open) -> None:
        if self._open.get(key) is entry:
            del self._open[key]

    async def _attend(self, entry: _Open, question: Question, key: Hashable, call: Call) -> None:
        try:
            self._on_open(question)
            with entry.scope:
                outcome = await self._hear(question, call)
                await anyio.lowlevel.checkpoint_if_cancelled()
                entry.outcome = outcome
        finally:
            self._forget(key, entry)
            entry.closed.set()
            record = self._on_close(question, entry.outcome)
            entry.outcome = structs.replace(entry.outcome, record=record)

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
