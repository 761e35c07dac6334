"""A session's side of missed questions: keeping them, and acting on their late answers."""

from __future__ import annotations

import hashlib
import json
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

import anyio
from msgspec import structs

from ..approval import missed, store
from ..approval.missed import Missed
from ..approval.open_questions import said_no
from ..approval.outcome import CARRY_ON, Outcome
from ..approval.prompt import Prompt
from ..approval.scopes import scope_of
from ..approval.store import Remembered
from ..base.agent_scripts import unwrapped
from ..errors import BrokerError
from ..model import ExecRequest
from ..question import Question, as_text, masked, subject_json, topic
from ..sandbox.project import Project, project_of
from ..secrets.masking import mask_arguments
from ..setup import Setup
from ..traffic import USUAL_PORTS
from .recorder import Recorder
from .remembered import RememberedAnswers

_NOBODY = ExecRequest(program="", argv=(), cwd="")


def _as_retried(question: Question) -> list[object]:
    """What the question shows, less what differs between two tries at the same thing."""
    request, fed_by = replace(question.request, parent=None), None
    if question.connection:
        request = _NOBODY  # Its `once` is for any program.
        question = replace(question, connection=replace(question.connection, request=None))
    elif traffic := question.traffic:
        sender = question.sender and replace(question.sender, parent=None)
        traffic = structs.replace(traffic, connection=replace(traffic.connection, request=sender))
        if traffic.reads and traffic.scheme != "ssh" and not question.push:
            # Its `once` is for every read of the host, with the logins that the question names.
            traffic = structs.replace(traffic, method="GET", path="/", query="", credentials=())
        question = replace(question, traffic=traffic)
    elif not question.files and (parent := question.request.parent) and not scope_of(request).exact:
        # Only the command that starts a bare `bash` says what it will be fed.
        argv = (parent.path, *parent.argv[1:])
        fed_by = (unwrapped(argv) or (argv,))[0]
    question = replace(question, request=request)
    return [
        as_text(question),
        subject_json(question),
        question.traffic and question.traffic.url,
        fed_by,
    ]


class Attempt:
    """One try at what a question is about.

    `key` is whatever else must be the same in a later try, and `entry` is what an answer of
    `session` or `always` would remember.
    """

    def __init__(self, question: Question, key: str, entry: Remembered | None) -> None:
        self.question, self._key, self.entry = question, key, entry
        self.began = time.monotonic()
        self.is_settled = False
        """Whether something other than an answer to this very question has decided it."""

    @cached_property
    def fingerprint(self) -> str:
        # The hash is slow on purpose, because a command may hold a short password.
        shown = json.dumps([_as_retried(self.question), self._key]).encode()
        salt = json.dumps(self.question.workspace).encode()
        return hashlib.pbkdf2_hmac("sha256", shown, salt, 20_000).hex()[:32]


class MissedQuestions:
    def __init__(
        self, setup: Setup, session: str, recorder: Recorder, memory: RememberedAnswers
    ) -> None:
        self._workspace, self._warn = setup.workspace.root, setup.notify
        self._session, self._recorder, self._memory = session, recorder, memory
        self._settled_hosts: deque[tuple[Callable[[str, int], bool], float]] = deque(maxlen=64)
        # The steps take turns, so that a flood of requests cannot use up the application's threads.
        self._in_thread = partial(anyio.to_thread.run_sync, limiter=anyio.CapacityLimiter(1))

    @property
    def _project(self) -> Project:
        return project_of(self._workspace)

    async def keep(self, attempt: Attempt, seq: int, outcome: Outcome) -> Outcome:
        """Store the question, and add to the refusal what the agent and the user can do."""
        if self._is_settled(attempt):
            return outcome
        try:
            item = await self._in_thread(lambda: missed.keep(self._describe(attempt, seq)))
        except BrokerError as error:
            self._warn(f"a missed question was not kept: {error}")
            return outcome
        reason = (
            f"{outcome.reason}{CARRY_ON}, and tell the user that"
            f" `{item.command}` lets the next try succeed"
        )
        return structs.replace(outcome, reason=reason, missed=item.id)

    def _describe(self, attempt: Attempt, seq: int) -> Missed:
        question, exact, by_prefix = attempt.question, attempt.entry, None
        if exact is not None and question.prefix is not None:
            by_prefix = replace(exact, args=question.prefix, prefix=True)
        return Missed(
            question=question.to_json(),
            prompt=Prompt.of(shown := masked(question)),
            topic=topic(shown),
            fingerprint=attempt.fingerprint,
            workspace=self._workspace,
            belongs_to=self._project,
            sessions={self._session: 1},
            seq=seq,
            exact=exact and store.masked(exact, mask_arguments),
            by_prefix=by_prefix and store.masked(by_prefix, mask_arguments),
        )

    async def take_answers(self, attempt: Attempt | None = None) -> Outcome | None:
        """Log the answers that have come, and return the outcome if one is for this attempt."""
        if not missed.last_change():
            return None
        outcome = None
        try:
            taken = await self._in_thread(self._take, attempt)
        except BrokerError as error:
            self._warn(str(error))
            return None
        for item in taken:
            assert item.answer is not None and item.record is not None
            answer, note = item.answer, item.answer.note
            given = Outcome("approved", "person", answer=answer, record=item.record)
            if answer.choice == "deny":
                given = structs.replace(given, approval="denied", reason=said_no("a person", note))
            self._log(item, given)
            if answer.choice == "session" and (entry := item.entry):
                self._memory.adopt(entry)
            elif item.is_for_one_try:
                outcome = given
        return outcome

    def _take(self, attempt: Attempt | None) -> list[Missed]:
        def is_asked(fingerprint: str) -> bool:
            return attempt is not None and attempt.fingerprint == fingerprint

        return missed.take_answers(self._workspace, self._project, self._session, is_asked)

    def _log(self, item: Missed, outcome: Outcome) -> None:
        assert item.answer is not None and item.record is not None
        subject = ("connection", "push", "credentials")
        self._recorder.note(
            "answer",
            question=item.id,
            **{key: item.question[key] for key in subject if key in item.question},
            approval=outcome.approval,
            decided_by="person",
            user=item.record["user"],
            via=item.record["via"],
            choice=item.answer.choice,
            prefix=item.answer.prefix,
            note=item.answer.note,
            missed=item.id,
            answered=item.time,
        )

    async def forget(self, attempt: Attempt) -> None:
        """A person has answered a later try, so the earlier ones need no answer."""

        def is_same(item: Missed) -> bool:
            return item.workspace == self._workspace and item.fingerprint == attempt.fingerprint

        await self._drop(is_same)

    async def forget_hosts(self, covers: Callable[[str, int], bool]) -> None:
        """The questions so far about these hosts need no answer, whether missed or open."""
        self._settled_hosts.append((covers, time.monotonic()))

        def is_opened(item: Missed) -> bool:
            about = item.question.get("connection") or _plain_read(item.question)
            is_ours_alone = [*item.sessions] == [self._session]
            return bool(about and is_ours_alone and covers(about["host"], about["port"]))

        await self._drop(is_opened)

    def _is_settled(self, attempt: Attempt) -> bool:
        about, sent = attempt.question.connection, attempt.question.traffic
        if sent and sent.reads and sent.scheme != "ssh" and not sent.credentials:
            about = sent.connection
        return attempt.is_settled or any(
            about and attempt.began <= until and covers(about.host, about.port)
            for covers, until in self._settled_hosts
        )

    async def _drop(self, is_settled: Callable[[Missed], bool]) -> None:
        try:
            if missed.last_change():
                await self._in_thread(missed.drop, is_settled)
        except BrokerError as error:
            self._warn(str(error))


def _plain_read(question: dict[str, Any]) -> dict[str, Any] | None:
    """The host and port of a stored question, if it is about a download that needs no login."""
    sent = question.get("http")
    if not sent or sent["method"] not in ("GET", "HEAD") or question.get("credentials"):
        return None
    url = urlsplit(sent["url"])
    return {"host": url.hostname, "port": url.port or USUAL_PORTS[url.scheme]}
