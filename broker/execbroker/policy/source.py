"""One face for both kinds of policy: loaded rules, and an application's own function."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable

from ..model import ExecRequest, Grant, Verdict
from ..question import Question
from .floor import floor
from .policy import Policy, escalated_programs, loaded_files
from .rule_key import rule_key

AnyPolicy = Callable[[ExecRequest], Verdict | Awaitable[Verdict]]


class PolicySource:
    """What a session needs to know of its policy. A function reveals less than rules do."""

    def __init__(self, policy: AnyPolicy | None) -> None:
        self.call: AnyPolicy = Policy() if policy is None else policy
        self.rules = self.call if isinstance(self.call, Policy) else None
        # A subclass of Policy may block, so it is treated like any other function.
        plain = self.rules if type(self.call) is Policy else None
        self.decide_at_once: Callable[[ExecRequest], Verdict | None] = plain or floor
        """The verdict, if it takes no waiting. Rules and the floor are pure and quick."""

    @property
    def files(self) -> tuple[str, ...]:
        """The rules files that the sandbox must not change.

        A function may consult any `Policy`, so for one this is every file that this process loaded.
        """
        if self.rules is not None and type(self.rules) is Policy:
            return self.rules.files
        return tuple(filter(os.path.lexists, loaded_files()))

    @property
    def grants(self) -> tuple[Grant, ...]:
        """The grants that are known beforehand. A function reveals its own only by using them."""
        return self.rules.grants if self.rules else ()

    @property
    def asks(self) -> bool:
        """Whether the policy is known to ask a person about anything."""
        return bool(getattr(self.call, "asks", False))

    @property
    def escalated_names(self) -> tuple[str, ...]:
        """The programs that rules escalate, as names or absolute paths."""
        return escalated_programs(self.rules) if self.rules else ()

    def key(self, question: Question) -> str:
        """What ties a remembered answer to the rules that asked the question."""
        return rule_key(self.call, question)
