"""Starting an agent as a session's first command, in a sandbox that its profile widens."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from ..base.application_call import ApplicationCall
from ..base.expansion import expand
from ..base.hostnames import canonical
from ..base.text import printable
from ..base.threads import off_loop
from ..errors import BrokerError
from ..keeper.job import Job
from ..keeper.spawn import own_attributes
from ..model import Grant, Verdict
from ..policy.layers.administrator import TIGHTEN
from ..runtime import launch
from ..runtime.launch import LaunchSpec
from ..runtime.owner import Owner
from ..sandbox import Scratch
from ..sandbox.backends.choose import backend_named
from ..setup import AgentSetup, Setup
from . import entry, profile
from .access import grant_for, programs_of
from .acp import Guard
from .auth import Chosen
from .desktop import Desktop
from .flags import Flags
from .keys import keys_for
from .lasting import Lasting
from .logins import Login
from .notes import Notes
from .refreshing import Refresh
from .servers import McpServers
from .state import Bind, State
from .turns import TurnHook

_HISTORY_SECONDS = 2


class Agent:
    """Call `fit`, then `start` in a session with the setup that it gave, and `finish` after it."""

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self._name = name
        self._profile, self._files = profile.load(name)
        self.flags = Flags(self._profile, arguments)
        self._profile = self.flags.profile
        program = entry.find(name, self._profile)
        self._hook = TurnHook(self._profile.turns, arguments)
        self.argv: tuple[str, ...] = (program, *self._profile.args, *self._hook.args)
        """`fit` adds the user's arguments."""
        self.log: Path | None = None
        """The session's log, once the agent has started."""
        self.lasting: Lasting | None = None
        self._store: Scratch | None = None
        self._refreshes: list[Refresh] = []
        self._speaks_acp = not set(arguments).isdisjoint(self._profile.acp)
        self._guard: Guard | None = None

    def fit(self, setup: Setup) -> Setup:
        if not backend_named(setup.sandbox).overlays:
            raise BrokerError(f"a whole agent needs the bwrap sandbox, not {setup.sandbox}")
        if setup.gate != "trace":
            raise BrokerError(
                "a whole agent needs the trace gate, since the shell gate does not see what it"
                " starts: `execbroker doctor` says whether this machine can trace"
            )
        if self._profile.folder and setup.administrator.tightens:  # No grant lists its mounts.
            raise BrokerError(f"the profile of {self._name} is refused, since {TIGHTEN}")
        if setup.settings.isolate is None and setup.isolates():
            setup.notify("a whole agent is not isolated, so use it only if every sender is you")
        writable = setup.session_writable().folders
        self._entry = entry.EntryPoint(self._name, self.argv[0], self._files[-1], writable)
        self._store = Scratch(sweep=False)
        self._state = State(self._name, self._profile, setup, self._store.path)
        self._hook.install(self._state)
        self.desktop = Desktop(self._profile, self._state, self._store.path)
        folders = setup.workspace.folders
        self._auth = auth = Chosen(self._profile, self._state.copies, self._store.path, folders)
        self.argv += (*auth.args, *self.flags.arguments(setup, self._state))
        for notice in self._state.history.take_notices():
            setup.notify(notice)
        self._profile = auth.profile
        for notice in auth.notices:
            setup.notify(printable(notice))
        for path, source in auth.lent.items():
            self._state.own[os.path.realpath(path)] = Bind(source, writable=False)
        self._grant = grant_for(self._profile, self._state, setup.notify)
        secret_files = [*self._grant.read, *auth.unhidden]
        self._grant = self._grant | Grant(read=[*auth.lent])
        setup.administrator.require_grantable(self._grant, f"the profile of {self._name}")
        keys = keys_for(self._name, self._profile, self._state.copies, self._grant.secrets)
        servers = McpServers(self._name, self._state.copies, setup)
        keys = servers.with_keys(keys, self._profile.real_keys)
        self._grant = servers.widened(self._grant)
        for copy in self._state.copies:
            copy.conceal({key.value: placeholder for key, placeholder in keys if key.value})
        self.lasting = Lasting(self._name, self._state, setup.workspace.root, self._profile.auth)
        self._logins = logins = [copy for copy in self._state.copies if isinstance(copy, Login)]
        secret_files += (login.real for login in logins if login.is_missing)
        self._refreshes = [Refresh(self._name, login) for login in logins]
        agent = AgentSetup(
            name=self._name,
            files=tuple(self._files[-1:]),
            grant=self._grant,
            entries=(*self._state.for_commands(secret_files), *self.desktop.editors.for_commands()),
            programs=(*self._entry.programs, *programs_of(self._state)),
            never_ask=tuple(map(canonical, self._profile.never_ask)),
            git_caches=self._profile.git_caches,
            keys=keys,
            servers=tuple(servers.local),
            never_writes=tuple(map(os.path.realpath, map(expand, self._profile.never_writes))),
            login_ports=self._profile.login_ports,
            is_editor=self.desktop.editors.has_port,
            before_dial={host: each.wait for each in self._refreshes for host in each.hosts},
        )
        return replace(setup, agent=agent)

    async def start(self, owner: Owner, spec: LaunchSpec) -> Job:
        with ExitStack() as stack:
            if self._speaks_acp and {0, 1} <= spec.fds.keys():
                self._guard = Guard(spec.fds, owner.setup.notify)
                stack.callback(self._guard.handed_over)
                spec = replace(spec, fds={**spec.fds, **self._guard.fds})
            return await launch.start(owner, spec, self._begin)

    async def _begin(self, owner: Owner, spec: LaunchSpec, app_call: ApplicationCall) -> Job:
        places, setup = owner.places, owner.setup
        place = await places.fresh(self._grant, traced=True, adjust=self.desktop.for_agent)
        owner.writable.relied_on |= dict.fromkeys(self._state.settings, "the agent's own")
        owner.writable.relied_on |= dict.fromkeys(self._entry.files, "the agent itself")
        assert place.granted is not None
        can_write = entry.can_change(owner.writable, place.granted)
        with ExitStack() as undo, ExitStack() as lent:
            line = undo.enter_context(await place.keeper.open_job())
            cwd = os.path.realpath(spec.cwd or "")
            request = self._entry.request(self.argv[1:], cwd, can_write)
            verdict = Verdict(
                action="escalate",
                reason=f"the profile of {self._name}",
                rule=os.path.basename(self._files[-1]),
                grant=self._grant,
                children=(),
            )
            env = owner.variables.granted(self._grant, place) | {"PWD": cwd}
            for table in (*(each.env for each in self._profile.folder), self._profile.env):
                env |= {name: profile.expand(text) for name, text in table.items()}
            env |= self._hook.variables(env)
            tree = launch.sandbox_tree(owner, env, setup.notify, app_call, place)
            tree.refusals.tell = None  # The agent has the screen.
            assert self.lasting is not None
            hook, notes = self._hook, Notes(self._profile.turns, owner, tree)
            prompts = self.lasting.before_prompts(partial(hook.for_turn, owner.changes, notes))
            tree.intercept = lambda request: prompts(request) or hook.for_notes(notes, request)
            root = tree.root = await owner.requests.admit(request, verdict, tree)
            if root.route.where is None:
                reason = printable(root.route.verdict.reason) or "the policy does not allow it"
                raise BrokerError(f"{self._name} may not start: {reason}")
            root.relaunch = entry.Relaunch(self._profile, request, can_write)
            for notice in filter(None, (self._profile.notice, hook.notice)):
                setup.notify(printable(notice))
            fds = await launch.open_descriptors(line, spec, lent)
            command = self._entry.command(self.argv[1:])
            first = launch.Start(command, False, cwd, env, fds, own_attributes())
            job = launch.behind_gate(owner, line, tree, first)
            undo.pop_all()
        job.on_end.append(partial(owner.recorder.exit, root))
        owner.start(self._auth.renew)
        for refresh in self._refreshes:
            owner.start(refresh.follow, places.upkeep.run)
        owner.start(self._keep_history)
        owner.start(self.lasting.keep_up)
        self.desktop.start(owner, tree)
        self.log = owner.log.path
        return job

    async def _keep_history(self) -> None:
        while True:
            await anyio.sleep(_HISTORY_SECONDS)
            await off_loop(self._state.history.save)

    def finish(self) -> list[str]:
        """Save what the profile lets the agent change. Returns the notices about the rest."""
        try:
            if not self.log or self.lasting is None:
                return []
            notices = [notice for login in self._logins if (notice := login.finish())]
            return [*notices, *self._state.history.finish(), *self.lasting.finish()]
        finally:
            if self._guard is not None:
                self._guard.wait()
            for refresh in self._refreshes:
                refresh.release()
            if self._store is not None:
                self._store.remove()
