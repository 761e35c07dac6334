"""The inside of a session: what it owns, and the path of one request."""

from __future__ import annotations

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import anyio
from anyio.abc import TaskGroup

from ..approval.open_questions import WITHDRAWN, Outcome
from ..audit import AuditLog
from ..audit.masking import mask_text
from ..base.hostcall import HostCall
from ..base.tasks import race
from ..base.text import printable
from ..decision import describe
from ..decision.asking import Asking, needs_a_person
from ..decision.judge import decide, decide_at_once, refusal
from ..decision.recorder import Recorder, Ruling
from ..decision.routing import Route, is_own_interpreter
from ..errors import BrokerError
from ..escalation.command import Escalation, WatchHalts
from ..escalation.variables import Variables
from ..keeper.job import Ending, Job
from ..keeper.places import Place, Places
from ..keeper.spawn import Spawn
from ..keeper.tree import Tree
from ..model import ExecRequest, Verdict
from ..sandbox import Scratch, Writable
from ..setup import Setup
from ..wire import budget
from ..wire.budget import Budget, OverLimit, Share
from ..wire.line import Line, LineClosed
from ..wire.protocol import Frame, Kind, ProtocolError
from .shell_gate import ShellGate
from .trace_gate import TraceGate

_LONGEST_REASON = 2000
_SANDBOX_DESCRIPTORS = 6  # that a sandbox made for one command costs the broker


class Broker:
    """Made whole or not at all. `run` must follow, and releases everything."""

    def __init__(self, setup: Setup, caller_writable: Writable, caller: HostCall) -> None:
        self.setup = setup
        with ExitStack() as stack:
            self.scratch = Scratch()
            stack.callback(self.scratch.remove)
            self.gate = ShellGate()
            stack.callback(self.gate.close)
            self.log = AuditLog.create(
                setup.audit,
                workspace=setup.workspace.root,
                surface=setup.surface,
                approvals=setup.settings.approvals.mode,
            )
            stack.callback(self.log.seal)
            audit = setup.settings.audit
            if audit.keep_days or audit.keep_megabytes:
                from ..audit.retention import prune

                prune(self.log, audit.keep_days, audit.keep_megabytes)
            if audit.syslog:
                from ..audit.syslog.forwarder import Forwarder

                stack.callback(Forwarder(self.log, audit.syslog).seal)
            self._owned = stack.pop_all()
        self.recorder = Recorder(self.log)
        self.places = Places(setup, self.scratch.tmpdir, self.log.path, self.recorder, self.start)
        self.variables = Variables(setup, self.places)
        self.approvals = Asking(setup, self.log.session, self.recorder, self.start)
        self._caller_writable = caller_writable
        self._caller = caller
        self._budget = Budget()
        self._moving: dict[int, Share] = {}  # by the id of a ruling that is being carried out
        self._workers: TaskGroup | None = None
        self.started = anyio.Event()
        self.ended = anyio.Event()
        self.failure: BrokerError | None = None

    # One request: read, judge, ask, record, act. The trace gate does the same in its own way.

    def take_wrapper(self, tree: Tree, line: Line) -> None:
        """Takes `line` over. A plain Run is answered on the spot; all else gets a worker."""
        try:
            frame = line.poll(Kind.EXEC)
            request = None if frame is None else self._claimed(tree, frame)
            ruling = None if request is None else self.rule_at_once(tree, request, tree.root)
            if ruling is not None and ruling.runs_in_place:
                tree.descend_from(ruling)
                line.send(Kind.RUN)
                line.close()
            elif ruling is not None or self._admit(tree, line, request):
                self.start(self._serve_wrapper, tree, line, request, ruling)
        except Exception as error:
            line.close()
            self._note_fault(error)

    def _admit(self, tree: Tree, line: Line, request: ExecRequest | None) -> bool:
        """Whether the line may stay open to wait. If not, it is told why and closed."""
        try:
            line.charge(self._budget)
        except OverLimit as error:
            with line:
                if request is None:
                    self._note_fault(error)
                else:
                    self.recorder.ruling(request, _refused(error), tree.root, None)
                line.send(Kind.DENY, strings=[str(error)])
            return False
        return True

    async def _first_frame(self, line: Line) -> Frame:
        try:
            with anyio.move_on_after(budget.FIRST_FRAME):
                return await line.receive(Kind.EXEC)
            if frame := line.poll(Kind.EXEC):  # it was the host that stood still
                return frame
            raise OverLimit(f"the request did not arrive within {budget.FIRST_FRAME} s")
        except OverLimit as error:
            line.send(Kind.DENY, strings=[str(error)])
            raise

    def _claimed(self, tree: Tree, frame: Frame) -> ExecRequest:
        parent = tree.root.request if tree.root else None
        return describe.from_frame(frame, "shell", tree.place.where, parent, tree.can_write)

    async def _serve_wrapper(
        self, tree: Tree, line: Line, request: ExecRequest | None, ruling: Ruling | None
    ) -> None:
        with line:
            if request is None:
                request = self._claimed(tree, await self._first_frame(line))
                ruling = self.rule_at_once(tree, request, tree.root)
            ruling = ruling or await race(
                partial(self.rule, tree, request, tree.root), partial(_silence, line)
            )
            tree.descend_from(ruling)
            await self.act(line, ruling, tree)

    def rule_at_once(
        self, tree: Tree, request: ExecRequest, parent: Ruling | None
    ) -> Ruling | None:
        """The ruling, if it takes no waiting."""
        first, tree.first = tree.first, None
        verdict = first or decide_at_once(self.setup.policy, request)
        if verdict is None or verdict.ask:
            return None
        route = tree.route(request, verdict, self.setup.gate)
        return self.recorder.ruling(request, route, parent, None)

    async def rule(self, tree: Tree, request: ExecRequest, parent: Ruling | None) -> Ruling:
        """Cancel this when the caller is gone."""
        route = Route(refusal("the caller ended before the verdict"), None)
        outcome: Outcome | None = None
        try:
            with self._budget.waiting(request):
                verdict = await decide(self.setup.policy, request, tree.host_call)
                await anyio.lowlevel.checkpoint_if_cancelled()
                route = tree.route(request, verdict, self.setup.gate)
                if route.verdict.ask and route.where and not was_asked(request, route, parent):
                    if self.approvals.off and needs_a_person(request, route):
                        route = tree.route(request, unescalated(verdict), self.setup.gate)
                    outcome = WITHDRAWN  # which stands if the wait is cancelled
                    outcome = await self.approvals.about_exec(tree.host_call, request, route)
        except OverLimit as error:
            route, outcome = _refused(error), None
        except Exception as error:
            route, outcome = Route(refusal(f"{type(error).__name__}: {error}"), None), None
        finally:
            approval = outcome.approval if outcome else None
            ruling = self.recorder.ruling(request, _answered(route, outcome), parent, approval)
        return ruling

    async def ask_about_source(self, request: ExecRequest, source: str, reason: str) -> Outcome:
        """Ask whether a whole script may run with no sandbox. A yes is never remembered.

        Call it from the host's own task. A refusal is logged as a denied exec of `request`.
        """
        self.require_open()
        route = Route(Verdict.run(reason, ask=True), "host")
        outcome = WITHDRAWN
        try:
            caller = HostCall(self.setup.carry)
            outcome = await self.approvals.about_source(caller, request, route, source)
        finally:
            if not outcome.allowed:
                self.recorder.ruling(request, _answered(route, outcome), None, outcome.approval)
        return outcome

    async def act(
        self, line: Line, ruling: Ruling, tree: Tree, watch_halts: WatchHalts | None = None
    ) -> None:
        if ruling.runs_in_place:
            line.send(Kind.RUN)
        elif ruling.route.moved:
            await self._move(line, ruling, tree, watch_halts)
        else:
            name = os.path.basename(ruling.request.path)
            reason = ruling.route.verdict.reason or f"the policy does not allow {name}"
            line.send(Kind.DENY, strings=[printable(reason[:_LONGEST_REASON])])

    async def _move(
        self, line: Line, ruling: Ruling, tree: Tree, watch_halts: WatchHalts | None
    ) -> None:
        where, watch = ruling.route.where, ruling.route.verdict.watch
        fresh = where == "grant" or (where == "sandbox" and not watch)
        try:
            line.charge(self._budget)
            cost = 1 + fresh * _SANDBOX_DESCRIPTORS
            share = Share(self._budget, cost, budget.weight(ruling.request))
        except OverLimit as error:
            self.recorder.note("fault", exec=ruling.seq, pid=ruling.request.pid, reason=str(error))
            self.recorder.exit(ruling, Ending(1))
            line.send(Kind.DENY, strings=[str(error)])
            return
        self._moving[id(ruling)] = share
        try:
            await Escalation(self, line, ruling, tree).run(watch_halts)
        finally:
            self._moving.pop(id(ruling)).release()

    # Starting commands.

    def start_job(self, line: Line, spawn: Spawn, tree: Tree, traced: bool) -> Job:
        """`line` is a new job keeper's, in `tree.place`. If this returns, the job owns it."""
        self.require_open()
        spawn.send(line, traced, judged=tree.root is not None)
        job = Job(line, spawn.command, TraceGate(self, tree, line) if traced else None)
        if share := self._moving.get(id(tree.root)):
            share.hold()  # a daemon keeps the job's line open after its wrapper has gone
        self.start(self._attend, job, tree.place, share)
        return job

    async def _attend(self, job: Job, place: Place, share: Share | None) -> None:
        try:
            await job.attend()
        finally:
            if share is not None:
                share.release()
            if job.survivors:
                self.recorder.note("survivors", count=job.survivors)
            await self.places.release(place)

    # Ownership.

    def require_open(self) -> TaskGroup:
        if self._workers is None:
            raise BrokerError("the session is closed")
        return self._workers

    def start(self, work: Callable[..., Awaitable[object]], /, *args: Any) -> None:
        self.require_open().start_soon(self._contain, work, args)

    async def _contain(self, work: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        """A worker that fails ends its own request, which then counts as denied, and no other."""
        try:
            await work(*args)
        except Exception as error:
            self._note_fault(error)

    def _note_fault(self, error: Exception) -> None:
        if isinstance(error, OverLimit):
            self.recorder.note("fault", reason=str(error))
        elif not isinstance(error, LineClosed):
            cause = (
                "a peer sent" if isinstance(error, ProtocolError) else f"{type(error).__name__}:"
            )
            self.recorder.note("fault", reason=mask_text(f"{cause} {error}"))

    def _caller_can_write(self, path: str) -> bool:
        return self._caller_writable.can_write(path) or self.places.can_write(path)

    async def run(self, leash: socket.socket) -> None:
        """Serve until the other end of `leash` closes."""
        tree = Tree(
            place=self.places.sandbox,
            can_write=self._caller_can_write,
            env=self.variables.own,
            notify=self.setup.notify,
            host_call=self._caller,
            rooted=False,
        )
        try:
            with self._owned, leash:
                try:
                    async with anyio.create_task_group() as self._workers:
                        self.start(self.gate.serve, self.start, partial(self.take_wrapper, tree))
                        self.started.set()
                        await anyio.wait_readable(leash)
                        self._workers.cancel_scope.cancel()
                finally:
                    self._workers = None
                    await self.places.aclose()
        except BrokerError as error:
            self.failure = error
        except Exception as error:  # let out of a system task, it would bring trio down
            self.failure = BrokerError(f"the session failed: {type(error).__name__}: {error}")
            self.failure.__cause__ = error
        finally:
            self.started.set()
            self.ended.set()


def was_asked(request: ExecRequest, route: Route, parent: Ruling | None) -> bool:
    """Whether the yes to a `#!/usr/bin/env` script was a yes to this, its interpreter."""
    return (
        parent is not None
        and parent.approval is not None
        and parent.route.verdict.rule == route.verdict.rule
        and route.verdict.action == "run"  # to go further out than the script is a new question
        and route.verdict.watch
        and is_own_interpreter(request)
    )


def _refused(error: OverLimit) -> Route:
    return Route(refusal(str(error)), None)


def unescalated(verdict: Verdict) -> Verdict:
    reason = "not escalated, since the sandbox can write this program and no person approved it"
    return Verdict(action="run", reason=reason, rule=verdict.rule)


def _answered(route: Route, outcome: Outcome | None) -> Route:
    if outcome is None:
        return route
    verdict = replace(route.verdict, decided_by=outcome.decided_by)
    if outcome.allowed:
        return route._replace(verdict=verdict)
    reason = f"{outcome.reason} ({verdict.reason})" if verdict.reason else outcome.reason
    return Route(replace(verdict, action="deny", reason=reason), None)


async def _silence(line: Line) -> NoReturn:
    """A wrapper that waits for its verdict has nothing to say, so this ends only by raising."""
    await line.receive()
    raise AssertionError("no kind of frame was acceptable")
