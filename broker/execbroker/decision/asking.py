"""Settling a verdict that asks: by a setting, by a remembered answer, or by the approver."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, get_args

import anyio
from msgspec import structs

from ..approval import missed
from ..approval.notifier import Notifier
from ..approval.open_questions import OpenQuestions
from ..approval.outcome import Outcome
from ..approval.presence import note_answer, presence_of
from ..approval.scopes import Scope, scope_of
from ..approval.shared import Settle, SharedOutcomes
from ..approval.traffic_scopes import can_be_remembered
from ..audit.writer import user_name
from ..base.application_call import ApplicationCall
from ..base.tasks import Starter, race
from ..model import Connection, ExecRequest, Grant, Verdict
from ..policy.hosts.judge import HostVerdict
from ..policy.source import PolicySource
from ..question import AnswerRecord, Choice, Question, is_person, subject_json, topic, way_of
from ..sandbox.session_writable import SessionWritable
from ..secrets.masking import mask_arguments, mask_prose
from ..setup import Setup
from ..traffic import HostRequest
from ..traffic_text import as_logged
from .commands import CommandAnswers
from .missed_questions import Attempt, MissedQuestions
from .plan import needs_a_person
from .recorder import Proposal, Recorder
from .remembered import RememberedAnswers
from .routing import Route

HEARTBEAT = 1.0  # seconds
_LATE_ANSWER_POLL = 0.25  # seconds

_LONGEST_DIFF = 200_000  # characters
_WHY_PROTECTED = "These files tell programs outside the sandbox what to run."
_WAITING = (
    "{} is waiting for the user's approval{}. If this command times out first, it was still"
    " waiting: ask the user before you try again"
)
# The paths are known only after the yes, since ssh may run commands to read its settings.
_SSH_GETS_MORE = (
    "Besides this grant, it may add to your known_hosts, and use the agent and the shared"
    " connection that your ssh settings name."
)
_UNKNOWN_PROGRAM = ExecRequest(program="", argv=(), cwd="")

Recall = Callable[[], Awaitable[Outcome | None]]


class Asking:
    def __init__(
        self,
        setup: Setup,
        session: str,
        writable: SessionWritable,
        recorder: Recorder,
        start: Starter,
    ) -> None:
        self._setup = setup
        self._session = session
        self._writable = writable
        self._recorder = recorder
        self._memory = RememberedAnswers(
            None if setup.isolated else setup.workspace.root, setup.notify
        )
        self._choices: tuple[Choice, ...] = tuple(
            choice for choice in get_args(Choice) if choice != "always" or not setup.isolated
        )
        self._shared = SharedOutcomes(start)
        self._commands = CommandAnswers(under_agent=setup.agent is not None)
        has_person = presence_of(setup.approver) is not None
        self._missed = None
        if has_person or (setup.surface == "cron" and not setup.settings.approvals.approve_with):
            self._missed = MissedQuestions(setup, session, recorder, self._memory)
        notify = setup.settings.approvals.notify if is_person(setup.approver) else ""
        if notify is None and not has_person:
            notify = ""  # The application has a way of its own to reach its person.
        self._notifier = Notifier(notify, lambda: writable.folders, start, setup.notify)
        self._questions = None
        if setup.approver is not None:
            timeout = setup.settings.approvals.timeout
            self._questions = OpenQuestions(
                setup.approver, timeout, start, self._opened, self._closed
            )

    async def about_exec(
        self,
        app_call: ApplicationCall,
        request: ExecRequest,
        route: Route,
        policy: PolicySource,
        own_lost: Sequence[str] = (),
        others_lost: Sequence[str] = (),
    ) -> Outcome:
        """No answer is remembered or recalled for a tool that would lack variables of its own."""
        question = replace(self._question(request, route), lost_env=(*own_lost, *others_lost))
        scope = scope_of(request)
        if not scope.exact or own_lost or needs_a_person(request, route):
            return await self._settle(app_call, self._attempt(question))
        question = replace(question, choices=self._choices, prefix=scope.prefix)
        # An answer is remembered for the place that the rule names, even with no sandbox.
        stored = replace(question, where=route.where or question.where)
        return await self._settle_and_keep(app_call, question, stored, policy.key(stored), scope)

    async def about_connection(
        self,
        app_call: ApplicationCall,
        connection: Connection,
        verdict: HostVerdict,
        policy: PolicySource,
    ) -> Outcome:
        """Connections that wait for the same host and port share one question and its answer."""
        request = connection.request or _UNKNOWN_PROGRAM
        asking = Verdict(action="run", ask=True, rule=verdict.rule, reason=verdict.reason)
        question = replace(
            self._question(request, Route(asking, request.where)),
            connection=connection,
            choices=self._choices,
        )
        key = (connection.host, connection.port, rule := policy.key(question))
        settle = partial(
            self._settle_and_keep, app_call, question, question, rule, Scope(exact=True)
        )
        return await self._patiently(app_call, partial(self._shared.get, key, settle))

    def covering(self, request: HostRequest, connect: int | None) -> Outcome | None:
        """The outcome, if a setting or a yes to the same command allows this with no waiting."""
        if self._setup.approvals_off:
            return Outcome("auto")
        outcome = self._commands.recall(self._commands.key(request, connect), request)
        return outcome if outcome and outcome.allowed else None

    async def about_request(
        self,
        app_call: ApplicationCall,
        request: HostRequest,
        connect: int | None,
        verdict: HostVerdict,
        policy: PolicySource,
    ) -> Outcome:
        """The requests of a command that one answer would cover share one question."""
        if outcome := self.covering(request, connect):
            return outcome
        question = self._request_question(request, verdict, policy)
        # The entry names its credentials, so one key serves requests with a login and without.
        rule = policy.key(replace(question, traffic=structs.replace(request, credentials=())))
        spending = replace(question, credentials=request.credentials)
        stored = question if request.reads or question.push else spending
        key, scope = self._commands.key(request, connect), Scope(exact=True)

        async def recall(wanted: Question) -> Outcome | None:
            found = None
            if "session" in question.choices:
                found = await self._memory.recall(wanted, rule, scope)
            return found or self._commands.recall(key, request)

        async def settle() -> Outcome:
            attempt = self._attempt(question, rule, stored)
            outcome = await self._settle(app_call, attempt, partial(recall, question))
            self._commands.keep(key, question, outcome)
            if outcome.answer is not None:
                with app_call.clock.stopped():
                    await self._memory.keep(stored, rule, outcome)
            return outcome

        if self._missed is not None:
            await self._missed.take_answers()
        # What was remembered for one request may not cover the next, so each looks for itself.
        if outcome := await recall(spending):
            return outcome
        shared = partial(self._shared.get, (key, question.credentials), settle)
        return await self._patiently(app_call, shared)

    def _request_question(
        self, request: HostRequest, verdict: HostVerdict, policy: PolicySource
    ) -> Question:
        """A client sends its login only after a 401, so this names each that the host has."""
        host, port = request.connection.host, request.connection.port
        known = [] if request.scheme == "ssh" else policy.credentials_for(host, port)
        freely_spent = {each.name for each in known} - {each.name for each in known if each.ask}
        lasting = can_be_remembered(request, login=not freely_spent.issuperset(request.credentials))
        asking = Verdict(action="run", ask=True, rule=verdict.rule, reason=verdict.reason)
        return replace(
            self._question(_UNKNOWN_PROGRAM, Route(asking, "host")),
            traffic=request,
            credentials=tuple(sorted({*request.credentials, *(each.name for each in known)})),
            choices=self._choices if lasting else ("once", "deny"),
        )

    async def about_files(self, app_call: ApplicationCall, proposal: Proposal) -> Outcome:
        """Only a person answers this, or an approver that opts in. No setting does."""
        approver, request = self._setup.approver, proposal.parent and proposal.parent.request
        if approver is not None and not (
            is_person(approver)
            or getattr(approver, "review_files", None) is True
            or self._setup.settings.approvals.review_files
        ):
            reason = "this needs a person's approval, since approvals.review_files is not set"
            return Outcome("no_approver", reason=reason)
        if len(proposal.diff) > _LONGEST_DIFF:
            reason = "the change is too long to show in a question, so make it outside the sandbox"
            return Outcome("denied", reason=reason)
        request = request or _UNKNOWN_PROGRAM
        question = replace(
            self._question(request, Route(Verdict.run(_WHY_PROTECTED, ask=True), request.where)),
            files=tuple(file.path for file in proposal.files),
            diff=proposal.diff,
        )
        return await self._settle(app_call, self._attempt(question, repr(proposal.files)))

    async def about_worktree(
        self, app_call: ApplicationCall, request: ExecRequest, folder: str
    ) -> Outcome:
        """An answer is remembered for the folder, whichever branch and options git is given."""
        why = "git needs a folder outside the workspace for a new worktree."
        route = Route(Verdict.escalate(why, ask=True, grant=Grant(write=[folder])), "grant")
        question = replace(self._question(request, route), folder=folder, choices=self._choices)
        stored = replace(
            question, request=replace(request, argv=("git", "worktree", "add", folder))
        )
        key, scope = "execbroker#worktree", Scope(exact=True)
        return await self._settle_and_keep(app_call, question, stored, key, scope)

    async def host_allowed(self, covers: Callable[[str, int], bool]) -> None:
        """Call this when the user opens a host, before the questions about it are withdrawn."""
        note_answer()
        await self.forget_hosts(covers)

    async def forget_hosts(self, covers: Callable[[str, int], bool]) -> None:
        """The questions so far about these hosts are not to be kept as missed."""
        if self._missed is not None:
            await self._missed.forget_hosts(covers)

    def _attempt(
        self, question: Question, key: str = "", stored: Question | None = None
    ) -> Attempt:
        """`stored` is the question as an answer would be remembered, under the rules of `key`."""
        is_lasting = "session" in question.choices
        entry = self._memory.entry(stored, key) if stored and is_lasting else None
        # An isolated session shares no question and no answer with another.
        return Attempt(question, key + self._session * self._setup.isolated, entry)

    async def _settle_and_keep(
        self,
        app_call: ApplicationCall,
        question: Question,
        stored: Question,
        key: str,
        scope: Scope,
    ) -> Outcome:
        recall = partial(self._memory.recall, stored, key, scope)
        outcome = await self._settle(app_call, self._attempt(question, key, stored), recall)
        if outcome.answer is not None:
            # It is kept only here, so that a yes to an asker that has died leaves nothing behind.
            with app_call.clock.stopped():
                await self._memory.keep(stored, key, outcome)
        return outcome

    async def about_source(
        self, app_call: ApplicationCall, request: ExecRequest, route: Route, source: str
    ) -> Outcome:
        question = replace(self._question(request, route), source=source)
        return await self._settle(app_call, self._attempt(question))

    async def about_rules(self, app_call: ApplicationCall, difference: str) -> Outcome:
        """Only a person, or an approver that opts in, accepts new rules. No setting does."""
        approver = self._setup.approver
        able = is_person(approver) or getattr(approver, "review_rules", None) is True
        if self._questions is None or not able or self._setup.surface == "cron":
            reason = "there is no person to accept the change, so start a new session"
            return Outcome("no_approver", reason=reason)
        verdict = Verdict.run("the sandbox could have written these rules", ask=True)
        question = self._question(_UNKNOWN_PROGRAM, Route(verdict, "sandbox"))
        question = replace(question, rules=difference)
        outcome = await self._questions.put(question, question.id, app_call.call)
        assert outcome is not None  # Nobody shares this question.
        return outcome

    def _question(self, request: ExecRequest, route: Route) -> Question:
        verdict = route.verdict
        assert route.where is not None
        where, reason = self._recorder.in_fact(route.where), verdict.reason
        if verdict.reads_git and route.where == "grant":
            reason = f"{reason} {_SSH_GETS_MORE}".lstrip()
        return Question(
            id=os.urandom(8).hex(),
            request=request,
            rule=verdict.rule,
            reason=reason,
            where=where,
            grant=verdict.grant if route.where == "grant" else None,
            env=tuple(verdict.env),
            children=None if verdict.children is None else tuple(verdict.children),
            watch=verdict.watch,
            workspace=self._setup.workspace.root,
            writable=self._writable.folders,
            session=self._session,
            surface=self._setup.surface,
            labels=dict(self._setup.labels),
        )

    async def _settle(
        self, app_call: ApplicationCall, attempt: Attempt, recall: Recall | None = None
    ) -> Outcome:
        question = attempt.question
        if self._setup.approvals_off and not question.files:
            return Outcome("auto")
        earlier = partial(self._answered_earlier, attempt, recall)
        changed = missed.last_change() if self._missed else 0
        if outcome := await earlier():
            return outcome
        if self._setup.surface == "cron":
            reason = "this needs a person's approval, and a cron job has nobody to ask"
            return await self._unasked(attempt, Outcome("no_approver", reason=reason))
        if (questions := self._questions) is None:
            reason = "this needs a person's approval, and there is no approver"
            return Outcome("no_approver", reason=reason)
        keep = partial(self._missed.keep, attempt) if self._missed else None

        async def put() -> Outcome:
            while True:
                identity = _identity(question)
                if outcome := await questions.put(question, identity, app_call.call, keep):
                    return outcome
                await anyio.lowlevel.checkpoint()
                if recall and (outcome := await recall()):
                    return outcome

        async def ask() -> Outcome:
            if self._missed is None:
                return await put()
            outcome = await race(put, partial(_answered_late, attempt, earlier, changed))
            if outcome.answer is not None:
                await self._missed.forget(attempt)
            return outcome

        # This is said in advance, since an agent that gives up kills the command without warning.
        tell = app_call.tell if is_person(self._setup.approver) and questions.would_wait else None
        if tell:
            how = getattr(self._setup.approver, "answered_in", "")
            tell(_WAITING.format(topic(question), how and f" in {how}"))
        # Each connection or request that shares a question stops its own clock.
        is_shared = question.connection or question.traffic
        outcome = await (ask() if is_shared else self._patiently(app_call, ask))
        if tell and outcome.allowed:
            tell(f"the user approved {topic(question)}")
        return outcome

    async def _answered_earlier(self, attempt: Attempt, recall: Recall | None) -> Outcome | None:
        late = await self._missed.take_answers(attempt) if self._missed else None
        return late or (await recall() if recall else None)

    async def _unasked(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Keep a question that there is nobody to put to."""
        if self._missed is not None:
            seq = self._record_question(attempt.question)
            outcome = await self._missed.keep(attempt, seq or 0, outcome)
            self._closed(attempt.question, outcome)
        return outcome

    async def _patiently(self, app_call: ApplicationCall, ask: Settle) -> Outcome:
        """Wait for an answer with the command's timeout stopped, and its heartbeat going."""
        with app_call.clock.stopped():
            if self._setup.heartbeat is None:
                return await ask()
            return await race(ask, partial(_beat, app_call, self._setup.heartbeat))

    def _opened(self, question: Question) -> int | None:
        if self._questions and self._questions.would_wait:
            self._notifier.opened(question)
        return self._record_question(question)

    def _record_question(self, question: Question) -> int | None:
        request = question.sender or question.request
        argv = mask_arguments(request.argv)[0]
        fields = {
            "question": question.id,
            **_logged_subject(question),
            "pid": request.pid,
            "program": request.program,
            "argv": argv,
            "cwd": request.cwd,
            "rule": question.rule,
            "reason": mask_prose(question.reason, request.argv),
            "where": question.where,
            "grant": question.grant and question.grant.to_json(),
            "choices": question.choices,
            "prefix": None if question.prefix is None else argv[1 : 1 + len(question.prefix)],
        }
        if question.rules is not None:
            fields["rules"] = True
        if question.files:
            fields["files"] = list(question.files)
        if question.source is not None:
            source = question.source.encode(errors="surrogatepass")
            fields["source_sha256"] = hashlib.sha256(source).hexdigest()
        return self._recorder.note("question", **fields)

    def _closed(self, question: Question, outcome: Outcome) -> AnswerRecord | None:
        self._notifier.closed(question)
        answer, request = outcome.answer, question.sender or question.request
        fields: dict[str, Any] = {
            "question": question.id,
            **_logged_subject(question),
            "approval": outcome.approval,
            "decided_by": outcome.decided_by,
            "user": answer and user_name(),
            "via": answer and way_of(answer),
            "choice": answer and answer.choice,
            "prefix": answer and answer.prefix,
            "note": answer and mask_prose(answer.note, request.argv),
        }
        if outcome.missed:
            fields["missed"] = outcome.missed
        seq = self._recorder.note("answer", **fields)
        if seq is None or answer is None:
            return None
        return AnswerRecord(session=self._session, seq=seq, user=fields["user"], via=fields["via"])


def _logged_subject(question: Question) -> dict[str, Any]:
    if question.traffic is not None:
        question = replace(question, traffic=as_logged(question.traffic))
    return subject_json(question)


def _identity(question: Question) -> Hashable:
    """All that a question shows, but for which process asks."""
    if (traffic := question.traffic) and (sender := question.sender):
        connection = replace(traffic.connection, request=replace(sender, pid=0))
        question = replace(question, traffic=structs.replace(traffic, connection=connection))
    return replace(question, id="", request=replace(question.request, pid=0))


async def _answered_late(attempt: Attempt, earlier: Recall, changed: int) -> Outcome:
    """A person may answer the missed question while its next try is waiting already."""
    while True:
        await anyio.sleep(_LATE_ANSWER_POLL)
        if changed != (changed := missed.last_change()) and (outcome := await earlier()):
            attempt.is_settled = True
            return outcome


async def _beat(app_call: ApplicationCall, heartbeat: Callable[[], object]) -> NoReturn:
    while True:
        with suppress(Exception, SystemExit):  # A failed heartbeat must not end the question.
            await app_call.call(heartbeat)
        await anyio.sleep(HEARTBEAT)
