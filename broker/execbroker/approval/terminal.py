"""The approver that asks on the terminal and in the inbox at once. The first answer counts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from functools import partial

import anyio

from ..base.tasks import race
from ..base.text import printable, say_without_waiting
from ..errors import BrokerError
from ..question import Answer, Question, came_by
from . import inbox
from .own_terminal import in_foreground
from .prompt import Prompt, ask


class TerminalApprover:
    """It shows one question at a time, on one event loop, and none while it is a background job.

    `hold()` keeps the sandbox from reading keys and from showing output, and yields the
    `recoloured` and `own_screen` of `ask`.
    """

    def __init__(
        self, hold: Callable[[], AbstractAsyncContextManager[tuple[bool, bool]]], timeout: float
    ) -> None:
        self._hold, self._timeout = hold, timeout
        self._turn = anyio.Lock()

    async def __call__(self, question: Question) -> Answer:
        with ExitStack() as stack:
            try:
                letter = stack.enter_context(inbox.posted(question))
            except (BrokerError, OSError) as error:
                say_without_waiting(printable(f"this question is not in the inbox: {error}"))
                return await self._ask(question, None)
            return await race(letter.reply, partial(self._ask, question, letter))

    async def _ask(self, question: Question, letter: inbox.Waiting | None) -> Answer:
        def is_answered() -> bool:
            return letter is not None and letter.is_answered

        while True:
            if letter and not in_foreground():
                inbox.say_where_to_answer(question, self._timeout)
            while not in_foreground():  # `fg` sends no signal to a job that is running
                await anyio.sleep(inbox.POLL)
            async with self._turn:
                if not in_foreground():
                    continue
                async with self._hold() as (recoloured, own_screen):
                    answer = await ask(
                        Prompt.of(question),
                        recoloured=recoloured,
                        own_screen=own_screen,
                        is_answered=is_answered,
                    ) or Answer("deny")
                    answer = came_by("terminal", answer)
                    if letter is None:
                        return answer
                    _offer(letter, answer)
            return await letter.reply()


def _offer(letter: inbox.Waiting, answer: Answer) -> None:
    """The inbox takes one answer only, so putting the terminal's there settles which came first."""
    try:
        letter.answer(answer)
    except BrokerError:
        say_without_waiting("that came too late: the question was answered elsewhere")
