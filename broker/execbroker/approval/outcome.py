"""How a question ended. Every request's path needs this, and few need the rest of the package."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from ..model import Approval, DecidedBy

if TYPE_CHECKING:
    from ..question import Answer, AnswerRecord

CARRY_ON = ". Carry on with other work"
"""In the reason for a missed question, this begins the advice that follows the cause."""


class Outcome(Struct, frozen=True):
    approval: Approval
    decided_by: DecidedBy = "broker"
    reason: str = ""
    """Why the command was refused. The agent sees this."""
    answer: Answer | None = None
    record: AnswerRecord | None = None
    """The answer that decided this, whether it was given now or is remembered."""
    missed: str | None = None
    """The id under which the question is kept, if nobody answered it."""

    @property
    def allowed(self) -> bool:
        return self.approval in ("approved", "remembered", "auto")

    def refusal(self, asked_because: str) -> str:
        """Why the request is refused, with the reason of the rule that asked."""
        return f"{self.reason} ({asked_because})" if asked_because else self.reason


WITHDRAWN = Outcome("withdrawn", reason="the caller ended before the question was answered")
