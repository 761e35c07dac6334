"""A live session: what it owns, how it starts a job, and how it ends."""

from __future__ import annotations

import os
import socket
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import anyio

from ..audit import AuditLog
from ..audit.digests import Digests
from ..base.application_call import ApplicationCall
from ..base.tasks import Starter, start_beside
from ..base.text import printable
from ..base.threads import off_loop
from ..decision.recorder import Recorder
from ..errors import BrokerError
from ..escalation.variables import Variables
from ..keeper.held import HeldCall
from ..keeper.job import WAS_STOPPED, Job
from ..keeper.places import Places
from ..keeper.root import PATIENCE
from ..keeper.spawn import Spawn
from ..keeper.tree import Tree
from ..live.entry import Entry
from ..network.session import Network
from ..sandbox import Scratch, Writable
from ..sandbox.home.overlays import empty_trash
from ..secrets import known
from ..secrets.dotenv import EnvFiles
from ..setup import Setup
from ..undo.recording.session import Changes
from ..undo.store.expiry import expire_if_due
from ..wire.budget import Share
from ..wire.line import Line
from ..wire.protocol import Calls, Kind
from . import control
from .reload import Reloader
from .request import RequestPath
from .shell_gate import ShellGate
from .workers import Workers

if TYPE_CHECKING:
    from ..decision.asking import Asking
    from ..decision.routing import Ruling
    from ..events import Event
    from ..filestops.change import Listener
    from ..filestops.refused_reads import RefusedReads
    from ..filestops.stops import FileStops, JobFiles
    from ..limits.session import Limits
    from .event_feed import EventFeed
    from .openings import Openings


class _Resources:
    """Opening these can be slow, since it clears away what earlier sessions left. So can closing
    `stack`, which owns them."""

    def __init__(self, setup: Setup, stack: ExitStack, feed: EventFeed | None) -> None:
        if feed is not None:
            stack.callback(feed.close)
        self.scratch = Scratch()
        stack.callback(self.scratch.remove)
        if setup.isolated:
            from ..sandbox.isolation import claim

            claim(setup.workspace, self.scratch, setup.one_call)
        stack = self.running = stack.enter_context(ExitStack())
        """What a stop closes. The scratch folder stays as long as the lease, since an agent whose
        PATH has the drop-in shell there would otherwise find the real bash."""
        listed = stack.enter_context(ExitStack())  # `stop` waits for this, so it closes late.
        self.gate = ShellGate()
        stack.callback(self.gate.close)
        log = self.log = AuditLog.create(
            setup.audit,
            feed.hear if feed else None,
            workspace=setup.workspace.root,
            surface=setup.surface,
            approvals=setup.settings.approvals.mode,
            **({"agent": setup.agent.name} if setup.agent else {}),
            **({"isolated": True} if setup.isolated else {}),
            **({"labels": dict(setup.labels)} if setup.labels else {}),
        )
        stack.callback(log.seal)
        root = setup.workspace.root
        self.scratch.keep_files(log.session, root, setup.settings.tmp, isolated=setup.isolated)
        stack.enter_context(known.in_session(os.environ, EnvFiles(root)))
        expire_if_due(setup.settings.undo.keep_days)
        audit = setup.settings.audit
        if audit.keep_days or audit.keep_megabytes:
            from ..audit.retention import prune

            prune(log, audit.keep_days, audit.keep_megabytes)
        if audit.syslog or audit.ocsf_syslog or audit.ocsf_file:
            from ..audit.syslog.forwarder import Forwarder, destinations

            wanted = destinations(audit, setup.session_writable().folders)
            stack.callback(Forwarder(log, wanted).seal)
        self.digests = Digests(log)
        stack.callback(self.digests.close)
        self.limits: Limits | None = None
        if setup.settings.limits.any:
            from ..limits.session import Limits

            self.limits = Limits(setup)
            stack.callback(self.limits.close)
        self.entry: Entry | None = None
        about = {
            "workspace": root,
            "agent": setup.agent and setup.agent.name,
            "program": _program(),
            "log": str(log.path),
            "labels": dict(setup.labels),
        }
        self.unlisted = ""
        """Why there is no entry."""
        try:
            self.entry = Entry(log.session, about)
            listed.callback(self.entry.close)
        except (OSError, BrokerError) as error:
            self.unlisted = printable(str(error))


def _program() -> str:
    """What `status` calls this process: execbroker's own command, or else the application."""
    path, command = [*sys.argv, "", ""][:2]
    name = os.path.basename(path.removesuffix("/__main__.py"))
    return command if name == "execbroker" else "python" if name in ("", "-", "-c") else name


class Owner:
    """The inside of one session. A `Lease` makes it, and keeps it running."""

    def __init__(self, setup: Setup, resources: _Resources) -> None:
        self.setup = setup
        self.scratch, self.log = resources.scratch, resources.log
        self.entry, self._running = resources.entry, resources.running
        self.gate = resources.gate
        """The shell gate for a shell that the application spawns itself."""
        self.recorder = Recorder(self.log, resources.digests, confined=setup.confines)
        self.workers = Workers(self.recorder)
        self.start: Starter = self.workers.start
        self.places = Places(setup, self.scratch, self.log.path, self.recorder, self.start)
        self.writable = self.places.writable
        self.keyring = self.places.keyring
        self.variables = Variables(setup, self.places)
        self.asking: Callable[[], Asking] = cache(self._make_asking)
        """Most sessions ask nothing, so this is imported and made at the first call."""
        self.openings: Callable[[], Openings] = cache(self._make_openings)
        """Likewise, since only a refusal and `execbroker allow` need it."""
        self.requests = RequestPath(self, self.openings)
        self.changes = Changes(setup, self.log.session, self.places, self.recorder)
        self.network = Network(self, self.requests)
        self.places.on_start = self.network.enter
        self.places.sandbox.keeper.meanwhile = self._prepare_for_commands
        self._limits = resources.limits
        self.jobs: set[Job] = set()
        self.collected: set[Job] = set()
        """The commands whose results the application is waiting for."""
        self.reloader = Reloader(self, self._rules_changed)
        self.starting: set[anyio.CancelScope] = set()
        """One scope for each command that is on its way to becoming a job."""
        self.serving = anyio.CancelScope()
        """Cancelling this ends all that the session runs, although the lease is still held."""
        self.stopped = False
        self._on_stop: list[Callable[[], object]] = []
        self.started = anyio.Event()
        self.ended = anyio.Event()
        self.failure: BrokerError | None = None

    def _make_asking(self) -> Asking:
        from ..decision.asking import Asking

        return Asking(self.setup, self.log.session, self.writable, self.recorder, self.start)

    def _make_openings(self) -> Openings:
        from .openings import Openings

        return Openings(self.setup, self.places, self.log.session if self.entry else None)

    @cached_property
    def files(self) -> FileStops:
        """Only a job needs these, so they are imported and made while the sandbox starts."""
        from ..filestops.refused import RefusedFiles
        from ..filestops.stops import FileStops

        refused = RefusedFiles(self.places, self.recorder)
        listeners: list[Listener] = [self.changes.hear, refused.hear]
        decide, changes = self.requests.change_files, self.changes
        return FileStops(self, decide, changes, listeners, changes.watched)

    def _prepare_for_commands(self) -> None:
        """Do ahead of time what the first command needs. A failure shows again when it does."""
        with suppress(Exception):
            _ = self.variables.sandbox  # The search for secrets is slow the first time.
            if self.places.profile.overlays:
                self.start(off_loop, empty_trash, self.places.profile)
            _ = self.files
            from ..network import dns, routes, sandbox_side  # noqa: F401
            from . import trace_gate  # noqa: F401

            if self.setup.expose:
                from ..network import expose  # noqa: F401

    async def _rules_changed(self) -> None:
        self.keyring.follow_rules()
        await self.places.follow_rules()
        await self.places.upkeep.run()
        await self.network.follow_rules()

    @cached_property
    def _refused_reads(self) -> RefusedReads:
        from ..filestops.refused_reads import RefusedReads  # Only a failure needs it.

        return RefusedReads(self.places, self.recorder)

    def _failed(self, ruling: Ruling, tree: Tree) -> None:
        self._refused_reads.failed(ruling, tree)
        if tree.place.where != "host" and self.places.backend.mounts:
            from ..filestops import process_hints

            process_hints.failed(ruling, tree, self.places.profile.paths.isolated)

    def _read_output(self, tree: Tree, output: bytes) -> None:
        self._refused_reads.in_output(tree, output)

    def _take_ids(self, tree: Tree, told: set[str], call: HeldCall) -> None:
        from ..filestops import ids  # Few commands name another user or group.

        ids.take(call, tree, (tree.place.granted or self.places.profile).paths.latest, told)

    def _take_pids(self, tree: Tree, told: set[str], call: HeldCall) -> None:
        from ..filestops.pids import Outsiders

        Outsiders(call, tree, (tree.place.granted or self.places.profile).paths, told).take()

    def last_word(self, notify: Callable[[str], None]) -> None:
        """A command has failed. Name what the whole session lacks, which may be the cause."""
        self.keyring.tell_missing(notify)
        self.network.tell_unenforced()

    def require_running(self) -> None:
        """Raise unless the application may start a command."""
        self.workers.require_open()
        if self.stopped:
            raise BrokerError(WAS_STOPPED)

    def exit_when_stopped(self, begin_exit: Callable[[], object]) -> None:
        """Promise that this process exits after `execbroker stop`, which then waits for that."""
        self._on_stop.append(begin_exit)
        if self.stopped:
            begin_exit()

    def begin_stop(self) -> None:
        self.stopped, self.workers.why_closed = True, WAS_STOPPED
        if self.entry is not None:
            self.entry.outlives_session = bool(self._on_stop)
        for tell in (*(scope.cancel for scope in self.starting), *self._on_stop):
            tell()

    def start_job(self, line: Line, spawn: Spawn, tree: Tree, traced: bool) -> Job:
        """`line` leads to a new job keeper in `tree.place`. If this returns, the job owns it."""
        from .trace_gate import TraceGate

        self.workers.require_open()
        make_meter = self._limits and self._limits.impose(line, self.recorder)
        # These are the system calls that the job stops at besides exec, and who answers for each.
        calls, handlers = self.network.stops(tree, traced)
        handlers = {**handlers, **self.changes.job_began(tree, traced)}
        files = self.files.watch(line, tree, traced)
        if files.stops:
            calls, handlers = calls | files.stops, {**handlers, Kind.FILE: files.take}
        if tree.place.where != "host" and self.places.backend.confines:
            calls |= Calls.SANDBOX
            handlers = {**handlers, Kind.LINKS: partial(self.files.take_links, tree)}
            handlers[Kind.IDS] = partial(self._take_ids, tree, set())
            handlers[Kind.PIDS] = partial(self._take_pids, tree, set())
        spawn.send(line, traced, judged=tree.root is not None, calls=calls)
        gate = None
        if traced:
            gate = TraceGate(self, self.requests, tree, line, handlers, self._failed, self.jobs)
        job = Job(line, spawn.command, tree, gate, files.explain)
        tree.refusals.read_output = tree.refusals.read_output or partial(self._read_output, tree)
        if traced and (moved := tree.root) and not moved.relaunch:  # The gate does not see its end.
            job.on_end.append(lambda ending: self._failed(moved, tree) if ending.code else None)
        job.on_end.append(partial(self.changes.command_ended, tree))
        if make_meter:
            self.start(make_meter(job).watch)
        if share := self.requests.share_of(tree.root):
            share.hold()  # A daemon keeps the job's line open after its wrapper has gone.
        self.start(self._attend, job, share, files)
        return job

    async def _attend(self, job: Job, share: Share | None, files: JobFiles) -> None:
        self.jobs.add(job)
        try:
            await job.attend()
        finally:
            self.jobs.discard(job)
            files.close()
            self.changes.job_ended(job.tree)
            if share is not None:
                share.release()
            if job.survivors:
                self.recorder.note("survivors", count=job.survivors)
            self.network.job_ended(job.tree)
            await self.places.release(job.tree.place)

    def _kill_jobs(self) -> None:
        for job in self.jobs:
            job.kill()

    def applications_tree(self, writable: Writable, app_call: ApplicationCall) -> Tree:
        """The tree of a shell that the application spawns, in a sandbox that can write this."""
        tree = Tree(
            place=self.places.sandbox,
            can_write=lambda path: writable.can_write(path) or self.writable.can_write(path),
            env=self.variables.own,
            notify=self.setup.notify,
            app_call=app_call,
            rooted=False,
        )
        tree.on_exec = partial(self.changes.own_shell_ran, tree)
        return tree

    async def run(self, tree: Tree, leash: socket.socket, owned: ExitStack) -> None:
        """Serve until the other end of `leash` closes. Then end all commands and close `owned`."""
        try:
            try:
                with leash:
                    await self._serve(tree, leash)
                    if self.stopped:
                        await off_loop(self._running.close)
                        await anyio.wait_readable(leash)
            finally:
                await off_loop(owned.close)
        except BrokerError as error:
            self.failure = error
        except Exception as error:  # If it left a system task, it would bring trio down.
            self.failure = BrokerError(f"the session failed: {type(error).__name__}: {error}")
            self.failure.__cause__ = error
        finally:
            self.started.set()
            self.ended.set()

    async def _serve(self, tree: Tree, leash: socket.socket) -> None:
        try:
            async with self.workers.running():
                self.start(self.gate.serve, self.requests, self.workers, tree)
                self.reloader.begin(tree.app_call)
                if self.entry is not None:
                    self.start(control.serve, self.entry, self.start, self)
                self.started.set()
                with self.serving:
                    await anyio.wait_readable(leash)
                await self.network.drain(self._kill_jobs)
        finally:
            self.network.close()
            self.changes.close()
            await self.places.aclose()


class Lease:
    """Keeps a session alive, for `async with`. Leaving it or dropping it ends the session.

    The session's workers never refer to this object, so nothing of theirs keeps it from being
    collected. `writable` is what the application's own sandbox can write, if it has one.
    `EscalateServer.start_session` describes the other arguments.
    """

    def __init__(
        self,
        setup: Setup,
        writable: Writable | None = None,
        *,
        workspace: str | None = None,
        isolate: bool | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        self._setup = setup
        self._workspace, self._on_event = workspace, on_event
        self._isolate = setup.isolates(isolate)
        self._feed: EventFeed | None = None
        self._writable = writable or Writable.unknown()
        self._entered = False
        self._owner: Owner | None = None

    @property
    def owner(self) -> Owner:
        if self._owner is None:
            raise BrokerError("the session has not been entered: use `async with`")
        return self._owner

    async def __aenter__(self) -> Owner:
        if self._entered:
            raise BrokerError("a session can be entered only once")
        self._entered = True
        try:
            await self._open()
        except BaseException as error:
            self._entered = False
            if isinstance(error, OSError):
                raise BrokerError(f"cannot start a session: {error.strerror}") from error
            raise
        try:
            with anyio.CancelScope(shield=True):
                await self.owner.started.wait()
        except BaseException:  # asyncio's own cancel gets through the shield; no exit will follow.
            self._release()
            with anyio.move_on_after(PATIENCE, shield=True):
                await self.owner.ended.wait()
            raise
        return self.owner

    async def _open(self) -> None:
        app_call = ApplicationCall(self._setup.carry)
        with ExitStack() as undo, ExitStack() as owned:
            leash, far_end = socket.socketpair()
            self._release = weakref.finalize(self, _let_go, leash, os.getpid())
            undo.callback(self._release)
            undo.enter_context(far_end)
            if self._workspace is None and not self._isolate:
                setup = self._setup.for_session()
            else:
                setup = await off_loop(self._setup.for_session, self._workspace, self._isolate)
            if self._on_event is not None:
                from .event_feed import EventFeed

                self._feed = EventFeed(self._on_event, setup, app_call)
                undo.callback(self._feed.delivery.abandon)
            resources = await off_loop(_Resources, setup, owned, self._feed)
            if cause := resources.unlisted:
                setup.notify(f"`status`, `stop` and `allow` cannot reach this session: {cause}")
            self._owner = owner = Owner(setup, resources)
            tree = owner.applications_tree(self._writable, app_call)
            start_beside(partial(owner.run, tree, far_end, owned.pop_all()))
            undo.pop_all()

    async def __aexit__(self, error_type: object, *_: object) -> None:
        self._release()
        with anyio.CancelScope(shield=True):
            await self.owner.ended.wait()
        if self._feed is not None:
            await self._feed.delivery.finish(None if error_type is None else PATIENCE)
        if error_type is None and self.owner.failure is not None:
            raise self.owner.failure


def _let_go(leash: socket.socket, pid: int) -> None:
    with leash, suppress(OSError):
        if os.getpid() == pid:  # A fork of the application must not end its parent's session.
            leash.shutdown(socket.SHUT_RDWR)
