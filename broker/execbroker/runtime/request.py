"""The path of every request: judge, plan, ask, record, act. Execs and connections both take it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

import anyio

from ..approval.outcome import WITHDRAWN, Outcome
from ..base.application_call import ApplicationCall
from ..base.ending import Ending
from ..base.text import printable
from ..decision.connections import ConnectRuling, answered, host_refusal
from ..decision.judge import OWN_SHELL, judge, judge_at_once, judge_host, judge_host_at_once
from ..decision.plan import Mode, Plan, plan, refused
from ..decision.routing import Route, Ruling
from ..escalation.context import Context, WatchHalts
from ..keeper.tree import Tree
from ..model import Connection, ExecRequest, Grant, Verdict
from ..wire.budget import Budget, OverLimit, Share, weight
from ..wire.line import Line
from ..wire.protocol import Kind

if TYPE_CHECKING:
    from ..decision.asking import Asking
    from ..decision.proposal import Proposal

_LONGEST_REASON = 2000
_SANDBOX_DESCRIPTORS = 7  # A sandbox that is made for one command costs the broker so many.
_CALLER_GONE = "the caller ended before the verdict"
_GONE = refused(_CALLER_GONE)

WithWrapper = Callable[[Line, WatchHalts | None], Awaitable[None]]


class Asker(Protocol):
    """A gate's handle on one process that waits for its verdict."""

    def defer(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do `work` in a worker, and cancel it if the process ends first."""

    def run(self, ruling: Ruling) -> None:
        """Let the exec go ahead where it is."""

    def divert(self, ruling: Ruling, then: WithWrapper) -> None:
        """Put the wrapper in the program's place, and call `then` with the line to it."""


class RequestPath:
    def __init__(self, context: Context, asking: Callable[[], Asking]) -> None:
        self._context = context
        self._policy = context.setup.policy
        self._recorder = context.recorder
        self._asking = asking
        self._mode = Mode(context.setup.gate, context.setup.approvals_off)
        self.budget = Budget()
        self._shares: dict[int, Share] = {}  # The key is the id of a ruling that is under way.

    def submit(self, request: ExecRequest, parent: Ruling | None, tree: Tree, asker: Asker) -> None:
        """Take a request from a gate. If it needs no waiting, it is dealt with on the spot.

        This shortcut takes the same steps as `handle`. It spares most execs a task, which would
        cost more than all the rest of their time in Python.
        """
        first, tree.first = tree.first, None
        planned = None
        try:
            if first and first is not OWN_SHELL and self._policy.administrator_restricts(request):
                first = None  # An application chooses a script's interpreter, and could name any.
            if verdict := first or judge_at_once(self._policy, request):
                planned = plan(request, verdict, tree.under, parent, self._mode)
        except Exception as error:
            planned = _failed(error)
        if planned is None or planned.asks:
            asker.defer(partial(self.handle, request, parent, tree, asker))
        else:
            self._act(self._record(request, planned, None, parent, tree), tree, asker)

    async def handle(
        self, request: ExecRequest, parent: Ruling | None, tree: Tree, asker: Asker
    ) -> None:
        """The whole path of a request. It is recorded even if the wait is cancelled."""
        planned, outcome, policy = _GONE, None, self._policy.pinned()
        try:
            with self.budget.waiting(request):
                verdict = await judge(policy, request, tree.app_call)
                await anyio.lowlevel.checkpoint_if_cancelled()
                planned = plan(request, verdict, tree.under, parent, self._mode)
                if planned.asks:
                    outcome = WITHDRAWN  # This stands if the wait is cancelled.
                    outcome = await self._asking().about_exec(
                        tree.app_call, request, planned.route, policy
                    )
        except Exception as error:
            planned, outcome = _failed(error), None
        finally:
            ruling = self._record(request, planned, outcome, parent, tree)
        self._act(ruling, tree, asker)

    def connect_at_once(
        self, connection: Connection, pid: int | None, parent: Ruling | None, grant: Grant | None
    ) -> ConnectRuling | None:
        """The recorded ruling on a connection if it needs no waiting. Otherwise call `connect`.

        `parent` is the exec that connects, and `grant` is that of the sandbox in which it runs.
        """
        verdict = judge_host_at_once(self._policy, connection, grant)
        if verdict is None or verdict.action == "ask":
            return None
        return self._recorder.connect(connection, verdict, pid, parent, grant)

    async def connect(
        self,
        connection: Connection,
        pid: int | None,
        parent: Ruling | None,
        grant: Grant | None,
        app_call: ApplicationCall,
    ) -> ConnectRuling:
        """The whole path of a connection. It is recorded even if the wait is cancelled."""
        verdict, outcome, policy = host_refusal(_CALLER_GONE), None, self._policy.pinned()
        try:
            with self.budget.waiting(connection.request):
                judged = await judge_host(policy, connection, grant, app_call)
                await anyio.lowlevel.checkpoint_if_cancelled()
                verdict = judged
                if verdict.action == "ask" and self._never_asks(connection, grant):
                    verdict = host_refusal("the agent's profile says that it can do without")
                elif verdict.action == "ask":
                    outcome = WITHDRAWN  # This stands if the wait is cancelled.
                    outcome = await self._asking().about_connection(
                        app_call, connection, verdict, policy
                    )
        except Exception as error:
            verdict, outcome = host_refusal(_cause(error)), None
        finally:
            verdict = answered(verdict, outcome)
            ruling = self._recorder.connect(connection, verdict, pid, parent, grant, outcome)
        return ruling

    async def change_files(self, proposal: Proposal, tree: Tree) -> Outcome:
        """The path of a change to protected files. It is recorded even if the wait is cancelled."""
        outcome = WITHDRAWN if proposal.diff else Outcome("auto")
        try:
            if proposal.diff:
                with self.budget.waiting(proposal.parent.request if proposal.parent else None):
                    outcome = await self._asking().about_files(tree.app_call, proposal)
        except Exception as error:
            outcome = Outcome("error", reason=_cause(error))
        finally:
            outcome = self._recorder.protected(proposal, outcome)
        return outcome

    async def ask_about_source(self, request: ExecRequest, source: str, reason: str) -> Outcome:
        """Ask whether a whole script may run with no sandbox. A yes is never remembered.

        Call it from the application's own task. A refusal is logged as a denied exec of `request`.
        """
        planned, outcome = Plan(Route(Verdict.run(reason, ask=True), "host"), asks=True), WITHDRAWN
        try:
            call = ApplicationCall(self._context.setup.carry)
            outcome = await self._asking().about_source(call, request, planned.route, source)
        finally:
            if not outcome.allowed:
                self._recorder.ruling(request, planned.answered(outcome), None, outcome)
        return outcome

    async def admit(self, request: ExecRequest, verdict: Verdict, tree: Tree) -> Ruling:
        """The recorded ruling on a command that the broker itself starts, under `verdict`.

        The policy can still deny it or ask about it, but adds nothing to what it gets.
        """
        planned, outcome, policy = _GONE, None, self._policy.pinned()
        try:
            judged = await judge(policy, request, tree.app_call)
            if judged.action == "deny":
                verdict = judged
            elif judged.ask:
                verdict = replace(verdict, ask=True, rule=judged.rule)
            planned = plan(request, verdict, None, None, self._mode)
            if planned.asks:
                outcome = WITHDRAWN  # This stands if the wait is cancelled.
                outcome = await self._asking().about_exec(
                    tree.app_call, request, planned.route, policy
                )
        finally:
            ruling = self._record(request, planned, outcome, None, tree)
        return ruling

    def share_of(self, ruling: Ruling | None) -> Share | None:
        """The part of the budget that a moved command holds, while its wrapper lives."""
        return self._shares.get(id(ruling))

    def _never_asks(self, connection: Connection, grant: Grant | None) -> bool:
        agent = self._context.setup.agent
        return agent is not None and grant is agent.grant and connection.host in agent.never_ask

    def _record(
        self,
        request: ExecRequest,
        planned: Plan,
        outcome: Outcome | None,
        parent: Ruling | None,
        tree: Tree,
    ) -> Ruling:
        route = planned.answered(outcome)
        file = tree.file_of(request, route.where)
        return self._recorder.ruling(request, route, parent, outcome, file)

    def _act(self, ruling: Ruling, tree: Tree, asker: Asker) -> None:
        if ruling.runs_in_place:
            asker.run(ruling)
        elif ruling.route.moved:
            asker.divert(ruling, partial(self._escalate, ruling, tree))
        else:
            tree.refusals.denied_exec(ruling)
            asker.divert(ruling, partial(_deny, ruling))

    async def _escalate(
        self, ruling: Ruling, tree: Tree, wrapper: Line, watch_halts: WatchHalts | None
    ) -> None:
        from ..escalation.command import Escalation

        where, watch = ruling.route.where, ruling.route.verdict.watch
        fresh = where == "grant" or (where == "sandbox" and not watch)
        try:
            wrapper.charge(self.budget)
            share = Share(self.budget, 1 + fresh * _SANDBOX_DESCRIPTORS, weight(ruling.request))
        except OverLimit as error:
            self._recorder.note("fault", exec=ruling.seq, pid=ruling.request.pid, reason=str(error))
            self._recorder.exit(ruling, Ending(1, failure=str(error)))
            wrapper.send(Kind.DENY, strings=[str(error)])
            return
        self._shares[id(ruling)] = share
        try:
            await Escalation(self._context, wrapper, ruling, tree).run(watch_halts)
        finally:
            self._shares.pop(id(ruling)).release()


async def _deny(ruling: Ruling, wrapper: Line, _: WatchHalts | None) -> None:
    name = os.path.basename(ruling.request.path)
    reason = ruling.route.verdict.reason or f"the policy does not allow {name}"
    wrapper.send(Kind.DENY, strings=[printable(reason[:_LONGEST_REASON])])


def _failed(error: Exception) -> Plan:
    """Whatever goes wrong on the way to a ruling ends in a denial."""
    return refused(_cause(error))


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, OverLimit) else f"{type(error).__name__}: {error}"
