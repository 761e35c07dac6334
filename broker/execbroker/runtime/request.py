"""The path of every request: judge, plan, ask, record, act. Execs and all traffic take it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

import anyio
from msgspec import Struct

from ..approval.outcome import WITHDRAWN, Outcome
from ..base.application_call import ApplicationCall
from ..base.ending import Ending
from ..base.tasks import race
from ..base.text import printable, quote
from ..decision.connections import ConnectRuling, answered, host_refusal
from ..decision.judge import (
    OWN_SHELL,
    judge,
    judge_at_once,
    judge_host,
    judge_host_at_once,
    judge_request,
    judge_request_at_once,
)
from ..decision.plan import Mode, Plan, plan, refused
from ..decision.requests import RequestRuling
from ..decision.routing import Route, Ruling
from ..errors import BrokerError
from ..escalation.context import WatchHalts
from ..keeper.refusals import Offers
from ..keeper.tree import Tree
from ..model import Connection, ExecRequest, Grant, Verdict
from ..network.caller import Caller
from ..policy.hosts.judge import HostVerdict
from ..traffic import HostRequest
from ..wire.budget import Budget, OverLimit, Share, weight
from ..wire.line import Line
from ..wire.protocol import Kind

if TYPE_CHECKING:
    from ..decision.recorder import Proposal
    from .folders import FolderOwner
    from .new_worktree import NewWorktrees

_LONGEST_REASON = 2000
_SANDBOX_DESCRIPTORS = 10  # A sandbox that is made for one command costs the broker about so many.
_SSH_DESCRIPTORS = 7  # These are the pipes through which the broker reads a push.
_CALLER_GONE = "the caller ended before the verdict"
_CAN_DO_WITHOUT = "the agent's profile says that it can do without"

WithWrapper = Callable[[Line, WatchHalts | None], Awaitable[None]]
P = TypeVar("P")
R = TypeVar("R")
T = TypeVar("T", ConnectRuling, RequestRuling)
Heard = TypeVar("Heard", bound=Outcome | None)


class Asker(Protocol):
    """A gate's handle on one process that waits for its verdict."""

    def defer(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do `work` in a worker, and cancel it if the process ends first."""

    def run(self, ruling: Ruling) -> None:
        """Let the exec go ahead where it is."""

    def divert(self, ruling: Ruling, then: WithWrapper) -> None:
        """Put the wrapper in the program's place, and call `then` with the line to it."""


class _Weighed(Struct, frozen=True):
    plan: Plan
    own_folder: bool = False
    """If set, the request is judged again, since a rule that skips stubs would step aside."""
    own: list[str] = []
    """The tool's own variables that an escalation would lose."""
    others: list[str] = []


class _Decision(Generic[P, R]):
    """One request on its way to a ruling, which is recorded however the `with` block ends.

    `plan` is a refusal until the block sets it. An error makes it one again, and then goes no
    further unless `raises` is set. `ruling` is what `record` returns.
    """

    ruling: R

    def __init__(
        self,
        refuse: Callable[[str], P],
        record: Callable[[P, Outcome | None], R],
        raises: bool = False,
    ) -> None:
        self._refuse, self._record, self._raises = refuse, record, raises
        self.plan = refuse(_CALLER_GONE)
        self._outcome: Outcome | None = None

    def __enter__(self) -> _Decision[P, R]:
        return self

    async def ask(self, question: Awaitable[Heard]) -> Heard:
        self._outcome = WITHDRAWN  # This stands if the wait is cancelled.
        self._outcome = heard = await question
        return heard

    def refuse(self, cause: str) -> None:
        self.plan, self._outcome = self._refuse(cause), None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.refuse(_cause(error))
        self.ruling = self._record(self.plan, self._outcome)
        return isinstance(error, Exception) and not self._raises


class RequestPath:
    def __init__(self, context: FolderOwner, offers: Callable[[], Offers]) -> None:
        self._context = context
        self._offers = offers
        self._hosts_changed = anyio.Event()
        self._policy = context.setup.policy
        self._recorder = context.recorder
        self._asking = context.asking
        self._mode = Mode(context.setup.gate, context.setup.approvals_off)
        self.budget = Budget()
        self._shares: dict[int, Share] = {}  # The key is the id of a ruling that is under way.

    def submit(
        self,
        request: ExecRequest,
        parent: Ruling | None,
        tree: Tree,
        asker: Asker,
        peer: int | None = None,
    ) -> None:
        """Take a request from a gate. If it needs no waiting, it is dealt with on the spot.

        This shortcut takes the same steps as `handle`. It spares most execs a task, which would
        cost more than all the rest of their time in Python. `peer` is the shell gate's wrapper.
        """
        if tree.intercept is not None and (serve := tree.intercept(request)):
            asker.divert(Ruling(request, refused("it is a message").route, None, 0), serve)
            return
        first, tree.first = tree.first, None
        planned = None
        try:
            if first and first is not OWN_SHELL and self._policy.administrator_restricts(request):
                first = None  # An application chooses a script's interpreter, and could name any.
            if verdict := first or judge_at_once(self._policy, request):
                weighed = self._weigh(request, verdict, parent, tree, peer)
                planned = None if weighed.own_folder else weighed.plan
        except Exception as error:
            planned = refused(_cause(error))
        must_wait = not first and (self._is_closing_worktree() or _names_worktree(request))
        if planned is None or planned.asks or must_wait:
            asker.defer(partial(self.handle, request, parent, tree, asker, peer))
        else:
            self._act(self._record(request, parent, tree, planned, None), tree, asker)

    async def handle(
        self,
        request: ExecRequest,
        parent: Ruling | None,
        tree: Tree,
        asker: Asker,
        peer: int | None = None,
    ) -> None:
        """The whole path of an exec."""
        own: list[str] = []
        opened: str | None = None
        policy, record = self._policy.pinned(), partial(self._record, request, parent, tree)
        with _Decision(refused, record) as decision, self.budget.waiting(request):
            while self._is_closing_worktree():  # No program may see a worktree half removed.
                await anyio.sleep(0.002)
            for judged in (request, replace(request, own_folder=True)):
                verdict = await judge(policy, judged, tree.app_call)
                await anyio.lowlevel.checkpoint_if_cancelled()
                weighed = self._weigh(request, verdict, parent, tree, peer)
                decision.plan, own, others = weighed.plan, weighed.own, weighed.others
                if not weighed.own_folder:
                    break
            route = decision.plan.route
            if decision.plan.asks:
                about = self._asking().about_exec
                outcome = await decision.ask(
                    about(tree.app_call, request, route, policy, own, others)
                )
                route = decision.plan.answered(outcome)
            if _names_worktree(request):
                opened = await self._open_worktree(decision, request, route, tree)
        decision.ruling.accepted_losses = own
        if opened is not None:
            decision.ruling.on_exit = partial(self._worktrees.git_ended, opened)
            if decision.ruling.route.where is None:
                decision.ruling.on_exit()
        self._act(decision.ruling, tree, asker)

    @cached_property
    def _worktrees(self) -> NewWorktrees:
        from .new_worktree import NewWorktrees

        return NewWorktrees(self._context)

    def _is_closing_worktree(self) -> bool:
        return bool(self._context.places.worktrees) and self._worktrees.are_closing()

    async def _open_worktree(
        self, decision: _Decision[Plan, Ruling], request: ExecRequest, route: Route, tree: Tree
    ) -> str | None:
        """If this is `git worktree add` to a closed place, ask for that folder and open it."""
        if (folder := self._worktrees.wanted(request, route, tree)) is None:
            return None
        try:
            await self._worktrees.check(folder)
            why = f"for the new worktree {quote(folder)}"
            decision.plan = Plan(route._replace(verdict=replace(route.verdict, reason=why)))
            question = self._asking().about_worktree(tree.app_call, request, folder)
            if (await decision.ask(question)).allowed:
                await self._worktrees.open(folder, request)
                return folder
        except BrokerError as error:
            decision.refuse(str(error))
        return None

    def _weigh(
        self,
        request: ExecRequest,
        verdict: Verdict,
        parent: Ruling | None,
        tree: Tree,
        peer: int | None,
    ) -> _Weighed:
        """Plan a verdict and, for an escalation, compare the caller's variables with its own."""
        if verdict.action == "escalate":
            from ..escalation import own_tmp

            verdict = own_tmp.checked(self._context.places, tree, request, verdict)
        planned = plan(request, verdict, tree.under, parent, self._mode)
        verdict, where, moved = planned.route
        returns = where == "sandbox" != request.where
        if verdict.action != "escalate" or not moved or returns or verdict.reads_git:
            return _Weighed(planned)
        from ..escalation import losses

        if (caller := losses.callers_variables(request, tree, peer)) is None:
            return _Weighed(planned)  # `Escalation` looks again, once the wrapper has sent them.
        lost = losses.find(self._context.variables, request, verdict, tree, caller)
        own_folder = _names_a_folder(verdict.grant, lost.own)
        will_ask = planned.asks and not self._mode.approvals_off
        if lost.own and (heeded := losses.heeded(request, verdict, lost.own, will_ask)) != verdict:
            return _Weighed(plan(request, heeded, tree.under, parent, self._mode), own_folder)
        return _Weighed(planned, own_folder, lost.own, lost.others)

    def connect_at_once(self, connection: Connection, caller: Caller) -> ConnectRuling | None:
        """The recorded ruling on a connection if it needs no waiting. Otherwise call `connect`."""
        verdict = judge_host_at_once(self._policy, connection, caller.grant)
        if verdict is None or verdict.action == "ask":
            return None
        return self._announced(self._record_connection(connection, caller, verdict, None), caller)

    async def connect(self, connection: Connection, caller: Caller) -> ConnectRuling:
        """The whole path of a connection."""
        grant, app_call = caller.grant, caller.app_call
        policy, record = self._policy.pinned(), partial(self._record_connection, connection, caller)
        with _Decision(host_refusal, record) as decision, self.budget.waiting(connection.request):
            verdict = await judge_host(policy, connection, grant, app_call)
            await anyio.lowlevel.checkpoint_if_cancelled()
            decision.plan = verdict
            if verdict.action == "ask" and self._never_asks(connection, grant):
                decision.plan = host_refusal(_CAN_DO_WITHOUT)
            elif verdict.action == "ask":
                ask = partial(
                    self._asking().about_connection, app_call, connection, verdict, policy
                )
                again = partial(judge_host_at_once, self._policy, connection, grant)
                await self._ask_until_allowed(decision, ask, again)
        return self._announced(decision.ruling, caller)

    def request_by_rule(
        self, request: HostRequest, caller: Caller, connect: int | None
    ) -> RequestRuling | None:
        """The recorded ruling on a request if rules alone allow it. Any thread may call this.

        It takes the same steps as `request`, and spares a download the way to the loop and back,
        which costs a third of its time in the broker.
        """
        verdict = judge_request_at_once(self._policy.pinned(), request, caller.grant)
        if verdict is None or verdict.action != "allow":
            return None
        ruling = self._record_request(request, caller, connect, verdict, None)
        return ruling if ruling.allowed else None

    def request_at_once(
        self, request: HostRequest, caller: Caller, connect: int | None
    ) -> RequestRuling | None:
        """The recorded ruling on a request if it needs no waiting. Otherwise call `request`.

        `connect` is the `seq` of its connection's record, or None over SSH.
        """
        verdict, outcome = judge_request_at_once(self._policy, request, caller.grant), None
        if verdict is None:
            return None
        if verdict.action == "ask" and self._never_asks(request.connection, caller.grant):
            verdict = host_refusal(_CAN_DO_WITHOUT)
        elif verdict.action == "ask" and not (outcome := self._asking().covering(request, connect)):
            return None
        return self._announced(
            self._record_request(request, caller, connect, verdict, outcome), caller
        )

    async def request(
        self, request: HostRequest, caller: Caller, connect: int | None
    ) -> RequestRuling:
        """The whole path of a request to an opened host, or of a push."""
        grant, app_call, connection = caller.grant, caller.app_call, request.connection
        policy = self._policy.pinned()

        def record(verdict: HostVerdict, outcome: Outcome | None) -> RequestRuling:
            # The rules may have been reloaded during the wait, and a denial of theirs stands.
            if answered(verdict, outcome).action == "allow":
                now = judge_request_at_once(self._policy, request, grant)
                if now is not None and now.action == "deny":
                    verdict, outcome = now, None
            return self._record_request(request, caller, connect, verdict, outcome)

        with _Decision(host_refusal, record) as decision, self.budget.waiting(connection.request):
            verdict = await judge_request(policy, request, grant, app_call)
            await anyio.lowlevel.checkpoint_if_cancelled()
            decision.plan = verdict
            if verdict.action == "ask" and self._never_asks(connection, grant):
                decision.plan = host_refusal(_CAN_DO_WITHOUT)
            elif verdict.action == "ask":
                about = self._asking().about_request
                ask = partial(about, app_call, request, connect, verdict, policy)
                again = partial(judge_request_at_once, self._policy, request, grant)
                await self._ask_until_allowed(decision, ask, again)
        return self._announced(decision.ruling, caller)

    def hosts_changed(self) -> None:
        """`execbroker allow` has added a host, for which connections or requests may be waiting."""
        self._hosts_changed.set()
        self._hosts_changed = anyio.Event()

    async def _ask_until_allowed(
        self,
        decision: _Decision[HostVerdict, T],
        ask: Callable[[], Awaitable[Outcome | None]],
        judge_again: Callable[[], HostVerdict | None],
    ) -> None:
        """The question is withdrawn if the rules come to allow its subject first."""

        async def allowed() -> Outcome | None:
            while (verdict := judge_again()) is None or verdict.action != "allow":
                await self._hosts_changed.wait()
            decision.plan = verdict
            return None

        await decision.ask(race(ask, allowed))

    def _announced(self, ruling: T, caller: Caller) -> T:
        if not ruling.allowed:
            setup = self._context.setup
            if setup.agent or not setup.one_call:  # A client may show this, as a 403's body.
                ruling = self._offers().offering(ruling, lasts=True)
            caller.refused(ruling)
        return ruling

    def refuse_request(
        self, request: HostRequest, caller: Caller, connect: int | None, reason: str
    ) -> RequestRuling:
        """Record and announce the broker's own refusal of a request, whatever the rules say."""
        ruling = self._record_request(request, caller, connect, host_refusal(reason), None)
        return self._announced(ruling, caller)

    async def change_files(self, proposal: Proposal, tree: Tree) -> Outcome:
        """The path of a change to protected files. No policy judges it, so only a person can."""
        if not proposal.diff:
            return self._recorder.protected(proposal, Outcome("auto"))

        def record(cause: str, outcome: Outcome | None) -> Outcome:
            return self._recorder.protected(proposal, outcome or Outcome("error", reason=cause))

        request = proposal.parent.request if proposal.parent else None
        with _Decision(str, record) as decision, self.budget.waiting(request):
            await decision.ask(self._asking().about_files(tree.app_call, proposal))
        return decision.ruling

    async def ask_about_source(self, request: ExecRequest, source: str, reason: str) -> Outcome:
        """Ask whether a whole script may run with no sandbox. A yes is never remembered.

        Call it from the application's own task. A refusal is logged as a denied exec of `request`.
        """

        def record(planned: Plan, outcome: Outcome | None) -> None:
            if outcome is None or not outcome.allowed:
                self._recorder.ruling(request, planned.answered(outcome), None, outcome)

        call = ApplicationCall(self._context.setup.carry)
        with _Decision(refused, record, raises=True) as decision:
            route, _ = decision.plan = Plan(Route(Verdict.run(reason, ask=True), "host"), asks=True)
            outcome = await decision.ask(self._asking().about_source(call, request, route, source))
        return outcome

    async def admit(self, request: ExecRequest, verdict: Verdict, tree: Tree) -> Ruling:
        """The recorded ruling on a command that the broker itself starts, under `verdict`.

        The policy can still deny it or ask about it, but adds nothing to what it gets.
        """
        policy, record = self._policy.pinned(), partial(self._record, request, None, tree)
        with _Decision(refused, record, raises=True) as decision:
            judged = await judge(policy, request, tree.app_call)
            if judged.action == "deny":
                verdict = judged
            elif judged.ask:
                verdict = replace(verdict, ask=True, rule=judged.rule)
            route, asks = decision.plan = plan(request, verdict, None, None, self._mode)
            if asks:
                await decision.ask(self._asking().about_exec(tree.app_call, request, route, policy))
        return decision.ruling

    def refuse(self, request: ExecRequest, parent: Ruling | None, cause: str) -> None:
        """Record the denial of a request that its gate has no room to keep waiting."""
        self._recorder.ruling(request, refused(cause).route, parent)

    def share_of(self, ruling: Ruling | None) -> Share | None:
        """The part of the budget that a moved command holds, while its wrapper lives."""
        return self._shares.get(id(ruling))

    def _never_asks(self, connection: Connection, grant: Grant | None) -> bool:
        agent = self._context.setup.agent
        return agent is not None and grant is agent.grant and connection.host in agent.never_ask

    def _record(
        self,
        request: ExecRequest,
        parent: Ruling | None,
        tree: Tree,
        planned: Plan,
        outcome: Outcome | None,
    ) -> Ruling:
        route = planned.answered(outcome)
        file = tree.file_of(request, route.where)
        return self._recorder.ruling(request, route, parent, outcome, file)

    def _record_connection(
        self, connection: Connection, caller: Caller, verdict: HostVerdict, outcome: Outcome | None
    ) -> ConnectRuling:
        verdict = answered(verdict, outcome)
        return self._recorder.connect(
            connection, verdict, caller.pid, caller.ruling, caller.grant, outcome
        )

    def _record_request(
        self,
        request: HostRequest,
        caller: Caller,
        connect: int | None,
        verdict: HostVerdict,
        outcome: Outcome | None,
    ) -> RequestRuling:
        verdict = answered(verdict, outcome)
        self._recorder.logins(self._policy.found)
        return self._recorder.request(
            request, verdict, connect, caller.ruling, caller.grant, outcome
        )

    def _act(self, ruling: Ruling, tree: Tree, asker: Asker) -> None:
        if tree.on_exec is not None:
            tree.on_exec(ruling)
        if ruling.runs_in_place:
            if tree.on_run is not None:
                tree.on_run(ruling.request)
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
            extra = fresh * _SANDBOX_DESCRIPTORS + ruling.route.verdict.reads_git * _SSH_DESCRIPTORS
            share = Share(self.budget, 1 + extra, weight(ruling.request))
        except OverLimit as error:
            self._recorder.note("fault", exec=ruling.seq, pid=ruling.request.pid, reason=str(error))
            self._recorder.exit(ruling, Ending(1, failure=str(error)))
            wrapper.send(Kind.DENY, strings=[str(error)])
            return
        self._shares[id(ruling)] = share
        try:
            if ruling.route.verdict.reads_git:
                from ..network.ssh.choice import escalation_of

                await escalation_of(self._context, wrapper, ruling, tree, self).run(watch_halts)
            else:
                await Escalation(self._context, wrapper, ruling, tree).run(watch_halts)
        finally:
            self._shares.pop(id(ruling)).release()


async def _deny(ruling: Ruling, wrapper: Line, _: WatchHalts | None) -> None:
    name = os.path.basename(ruling.request.path)
    reason = ruling.route.verdict.reason or f"the policy does not allow {name}"
    wrapper.send(Kind.DENY, strings=[printable(reason[:_LONGEST_REASON])])


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, OverLimit) else f"{type(error).__name__}: {error}"


def _names_worktree(request: ExecRequest) -> bool:
    """A quick first test, since every exec takes it."""
    return request.program.endswith("/git") and "worktree" in request.argv


def _names_a_folder(grant: Grant | None, variables: list[str]) -> bool:
    return grant is not None and any(f"${name}" in grant.write for name in variables)
