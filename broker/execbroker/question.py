"""What an approver is asked, and what it answers. No I/O."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from .approval import describe
from .model import ExecRequest, Grant, Surface, Where

Choice = Literal["once", "session", "always", "deny"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """May this run? Its strings come from the sandbox: show `str(question)`, or escape them."""

    id: str
    request: ExecRequest
    """The real program, its arguments and directory. `request.parent` leads up the chain."""
    rule: str | None
    reason: str
    where: Where
    """Where it would run."""
    grant: Grant | None = None
    env: tuple[str, ...] = ()
    """The caller's variables that it would get."""
    children: tuple[str, ...] | None = None
    watch: bool = True
    choices: tuple[Choice, ...] = ("once", "deny")
    """The answers on offer. A wider yes counts as `once`."""
    prefix: tuple[str, ...] | None = None
    """The leading arguments, without `argv[0]`, that an answer with `prefix=True` would cover."""
    source: str | None = None
    """The whole script, if this is about `exec_code` with no sandbox."""
    workspace: str
    session: str
    surface: Surface

    def __str__(self) -> str:
        """All that a person needs to answer, as plain lines with nothing a terminal acts on."""
        return describe.as_text(self)

    def to_json(self) -> dict[str, Any]:
        """The same for a program, ready for `json.dumps`. Only its `text` is escaped."""
        return describe.as_json(self)


@dataclass(frozen=True, slots=True)
class Answer:
    choice: Choice
    note: str = ""
    """For the log and, with a `deny`, for the agent."""
    prefix: bool = False
    """Remember the question's `prefix` rather than the exact command."""


Reply = Answer | Choice | bool
"""True is `once`, and False is `deny`."""

Approver = Callable[[Question], Reply | Awaitable[Reply]]
