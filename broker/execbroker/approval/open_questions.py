"""A session's open questions.

A command runs only if the approver says yes before the timeout, and while the process that asked is
still alive.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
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
from .presence import Absence, presence_of
from .shared import SharedOutcomes

MAX_OPEN = 32
LONGEST_NOTE = 1000
_NOTICEABLE = 1.0  # seconds: a question that is withdrawn sooner was not missed

Call = Callable[..., Awaitable[Any]]
"""Calls one of the application's functions in the context of the command that asked."""
Keep = Callable[[int, Outcome], Awaitable[Outcome]]
"""Keeps a question that nobody answered, given the `seq` of its record. Returns its outcome."""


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
        on_open: Callable[[Question], int | None],
        on_close: Callable[[Question, Outcome], AnswerRecord | None],
    ) -> None:
        self._approver = approver
        self._timeout = timeout
        self._on_open = on_open
        self._on_close = on_close
        self._open = SharedOutcomes(start)
        presence = presence_of(approver)
        self._absence = presence and Absence(presence)
        self._deadlines: dict[anyio.CancelScope, float] = {}

    @property
    def would_wait(self) -> bool:
        return not (self._absence and self._absence.reason)

    async def put(
        self, question: Question, key: Hashable, call: Call, keep: Keep | None = None
    ) -> Outcome | None:
        """Ask the question, or wait for the open one that has the same key.

        Returns None if the answer was a yes that an earlier request has used, so that this one must
        ask again. Cancel the call when the process that asked is gone.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        is_full = key not in self._open.pending and len(self._open.pending) >= MAX_OPEN
        if is_full and self.would_wait:
            return Outcome("denied", reason=f"{MAX_OPEN} questions are open already")
        outcome, taken = await self._open.join(key, partial(self._attend, question, call, keep))
        return None if taken and outcome.allowed else outcome

    async def _attend(self, question: Question, call: Call, keep: Keep | None) -> Outcome:
        outcome, seq, began = WITHDRAWN, None, anyio.current_time()
        try:
            try:
                seq = self._on_open(question)
                heard = await self._hear(question, call)
                await anyio.lowlevel.checkpoint_if_cancelled()
                outcome = heard
            finally:
                if keep is not None and _was_missed(outcome, anyio.current_time() - began):
                    with anyio.CancelScope(shield=True):
                        outcome = await keep(seq or 0, outcome)
        finally:
            record = self._on_close(question, outcome)
        return structs.replace(outcome, record=record)

    async def _hear(self, question: Question, call: Call) -> Outcome:
        absence, began = self._absence, anyio.current_time()
        if absence and (reason := absence.reason):
            return Outcome("missed", reason=reason)
        signs = absence and absence.signs()
        try:
            with self._patience() as patience:
                try:
                    outcome = self._read(question, await call(self._approver, question))
                except Unanswered as error:
                    outcome = Outcome("timeout", reason=str(error))
                except (Exception, SystemExit) as error:
                    outcome = _failed(f"{type(error).__name__}: {error}")
                # An approver may swallow its cancellation, or hold up the loop, and answer late.
                if anyio.current_time() < patience.deadline and not patience.cancel_called:
                    return outcome
        except anyio.get_cancelled_exc_class():
            if absence and absence.signs() == signs:
                absence.given_up(began, anyio.current_time())
            raise
        if not absence:
            return Outcome("timeout", reason=f"nobody approved this within {self._timeout:g} s")
        absence.timed_out()
        return Outcome("timeout", reason=f"nobody answered within {self._timeout:g} s")

    @contextmanager
    def _patience(self) -> Iterator[anyio.CancelScope]:
        """A person's questions all end with the first that times out, so that none waits anew."""
        with anyio.move_on_after(self._timeout) as scope:
            self._deadlines[scope] = scope.deadline
            self._align()
            try:
                yield scope
            finally:
                del self._deadlines[scope]
                self._align()

    def _align(self) -> None:
        first = min(self._deadlines.values(), default=math.inf)
        for scope in self._deadlines if self._absence else ():
            if anyio.current_time() < scope.deadline:
                scope.deadline = first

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
        note = answer.note[:LONGEST_NOTE]
        if answer.choice == "deny":
            reason = said_no("a person" if person else "the approver", note)
            answer = replace(answer, note=note, prefix=False)
            return Outcome("denied", by, reason, answer)
        choice = answer.choice if answer.choice in question.choices else "once"
        prefix = answer.prefix and choice != "once" and question.prefix is not None
        return Outcome("approved", by, "", replace(answer, choice=choice, note=note, prefix=prefix))


def _was_missed(outcome: Outcome, waited: float) -> bool:
    if outcome is WITHDRAWN:
        return waited >= _NOTICEABLE
    return outcome.approval in ("timeout", "missed")


def said_no(who: str, note: str) -> str:
    return f"{who} said no: {note}" if note else f"{who} said no"


def _failed(cause: str) -> Outcome:
    return Outcome("error", reason=f"the approver failed: {cause}")
