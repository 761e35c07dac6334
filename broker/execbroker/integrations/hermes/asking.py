"""Putting questions to the person in a Hermes session.

Hermes' `request_tool_approval` is not used. It says yes by itself in yolo mode, treats every chat
as a cron job once one has run, and does not report which answer was given.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import anyio

from ...approval.open_questions import Unanswered
from ...base.hostnames import join_port
from ...base.text import command_line
from ...question import Answer, Question, masked
from ...traffic_text import headline
from . import host

_POLL = 0.05


class Callbacks(NamedTuple):
    """What Hermes keeps in thread-locals of the thread that runs a tool."""

    prompt: Callable[..., str] | None = None
    activity: Callable[[str], None] | None = None

    @classmethod
    def of_this_thread(cls) -> Callbacks:
        return cls(
            host.module("tools.terminal_tool")._get_approval_callback(),
            host.find("tools.environments.base", "_get_activity_callback")(),
        )


callbacks: ContextVar[Callbacks] = ContextVar("execbroker.hermes.callbacks")


def heartbeat() -> None:
    if activity := callbacks.get(Callbacks()).activity:
        activity("waiting for an approval")


class ChatApprover:
    """Shows one question at a time, since `/approve` answers the oldest, not the last shown."""

    decided_by = "person"

    def __init__(self, session_key: str) -> None:
        self._key = session_key
        self._turn = threading.Lock()

    async def __call__(self, question: Question) -> Answer:
        set_interrupt = host.module("tools.interrupt").set_interrupt
        has_question = host.module("tools.approval").has_blocking_approval
        prompt = callbacks.get(Callbacks()).prompt
        withdrawn, guard = threading.Event(), threading.Lock()
        waiting: list[int] = []

        def ask() -> Answer:
            with self._turn:
                while has_question(self._key) and not withdrawn.wait(_POLL):
                    pass  # one of Hermes' own questions is open
                with guard:
                    if withdrawn.is_set():
                        return Answer("deny")
                    waiting.append(threading.get_ident())
                try:
                    return self._show(question, prompt)
                finally:
                    with guard:
                        set_interrupt(False, waiting.pop())

        try:
            return await anyio.to_thread.run_sync(
                ask, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
            )
        finally:
            # An interrupt makes Hermes drop the question. Otherwise it would take the next answer.
            with guard:
                withdrawn.set()
                for thread in waiting:
                    set_interrupt(True, thread)

    def _show(self, question: Question, prompt: Callable[..., str] | None) -> Answer:
        approval = host.module("tools.approval")
        command = _for_chat(_headline(masked(question)))
        # Chats cut the command short, so the description has all of it again.
        description = _for_chat(f"execbroker asks:\n{question}")
        permanent = "always" in question.choices
        if notify := approval._gateway_notify_cbs.get(self._key):
            key = f"execbroker:{question.id}"
            data = {
                "command": command,
                "description": description,
                "pattern_key": key,
                "pattern_keys": [key],
                "allow_permanent": permanent,
            }
            decision = approval._await_gateway_decision(self._key, notify, data)
            if not decision["resolved"] or not decision["choice"] or decision.get("cancelled"):
                raise Unanswered("nobody answered in the chat")
            return _answer(decision["choice"], decision.get("reason") or "")
        if question.surface == "cli" and (prompt or approval._is_interactive_cli()):
            seconds, began = (
                host.find("tools.approval", "_get_approval_timeout")(),
                time.monotonic(),
            )
            answer = _answer(
                approval.prompt_dangerous_approval(
                    command, description, allow_permanent=permanent, approval_callback=prompt
                )
            )
            # Hermes' prompt also returns "deny" when it times out, so only the clock can tell.
            if answer.choice == "deny" and time.monotonic() - began >= seconds:
                raise Unanswered(f"nobody answered Hermes' prompt within {seconds} s")
            return answer
        raise ConnectionError("nobody is in this Hermes session to ask")


def _headline(question: Question) -> str:
    """What Hermes shows as the command. Traffic must not pass for the exec that makes it."""
    if question.rules is not None:
        return "reload execbroker's rules"
    if question.files:
        return f"change {command_line(question.files)}"
    if question.traffic:
        return headline(question.traffic)
    if connection := question.connection:
        return f"connect to {join_port(connection.host, connection.port)}"
    return command_line((question.request.program, *question.request.argv[1:]))


def _answer(choice: Any, note: str = "") -> Answer:
    return Answer(choice if choice in ("once", "session", "always") else "deny", note)


def _for_chat(text: str) -> str:
    """Redact secrets, and escape backticks so that the text cannot close Hermes' code fence."""
    return str(host.module("agent.redact").redact_sensitive_text(text)).replace("`", r"\x60")
