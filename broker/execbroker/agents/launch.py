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
from ..base.hostnames import canonical
from ..base.locations import cache_dir
from ..base.text import printable, quote
from ..base.threads import off_loop
from ..decision import describe
from ..errors import BrokerError
from ..keeper.job import Job
from ..keeper.spawn import own_attributes
from ..model import Verdict
from ..policy.layers.administrator import TIGHTEN
from ..runtime import launch
from ..runtime.launch import LaunchSpec
from ..runtime.owner import Owner
from ..sandbox import Scratch
from ..sandbox.backends.choose import backend_named
from ..setup import AgentSetup, Setup
from . import entry, profile
from .access import grant_for, programs_of
from .keys import keys_for
from .state import State
from .turns import TurnHook

_SYNC_SECONDS = 0.5


class Agent:
    """Call `fit`, then `start` in a session with the setup that it gave, and `finish` after it."""

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self._name = name
        self._profile, self._files = profile.load(name)
        program = entry.find(name, self._profile, self._files[-1])
        self._hook = TurnHook(self._profile.turns, arguments)
        self.argv = (program, *self._profile.args, *self._hook.args, *arguments)
        self.log: Path | None = None
        """The session's log, once the agent has started."""
        self._store: Scratch | None = None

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
        self._store = Scratch(sweep=False)
        self._state = State(self._name, self._profile, setup, self._store.path)
        self._hook.install(self._state)
        self._grant = grant_for(self._profile, self._state, setup.notify)
        setup.administrator.require_grantable(self._grant, f"the profile of {self._name}")
        keys = keys_for(self._name, self._profile, self._state.copies, self._grant.secrets)
        for copy in self._state.copies:
            copy.conceal({key.value: placeholder for key, placeholder in keys if key.value})
        agent = AgentSetup(
            name=self._name,
            files=tuple(self._files[-1:]),
            grant=self._grant,
            entries=tuple(self._state.for_commands(self._grant.read)),
            programs=(self.argv[0], *programs_of(self._state)),
            never_ask=tuple(map(canonical, self._profile.never_ask)),
            git_caches=self._profile.git_caches,
            keys=keys,
        )
        return replace(setup, agent=agent)

    async def start(self, owner: Owner, spec: LaunchSpec) -> Job:
        return await launch.start(owner, spec, self._begin)

    async def _begin(self, owner: Owner, spec: LaunchSpec, app_call: ApplicationCall) -> Job:
        places, setup = owner.places, owner.setup
        place = await places.fresh(self._grant, traced=True, adjust=self._state.for_agent)
        owner.writable.relied_on |= dict.fromkeys(self._state.settings, "the agent's own")
        owner.writable.relied_on[self.argv[0]] = "the agent itself"
        with ExitStack() as undo, ExitStack() as lent:
            line = undo.enter_context(await place.keeper.open_job())
            cwd, can_write = os.path.realpath(spec.cwd or ""), owner.writable.can_write
            request = describe.from_command_line(self.argv, cwd, "trace", can_write)
            if request.writable:
                raise BrokerError(
                    f"commands could change {quote(request.path)} or its interpreter, so it cannot"
                    " have the agent's login: install it outside the workspace, /tmp and the"
                    " caches. If a command has installed its own copy over yours, delete"
                    f" {quote(str(cache_dir()))}"
                )
            verdict = Verdict(
                action="escalate",
                reason=f"the profile of {self._name}",
                rule=os.path.basename(self._files[-1]),
                grant=self._grant,
                children=(),
            )
            env = owner.variables.granted(self._grant, place) | {"PWD": cwd}
            env |= {name: profile.expand(text) for name, text in self._profile.env.items()}
            env |= self._hook.variables(env)
            tree = launch.sandbox_tree(owner, env, setup.notify, app_call, place)
            tree.refusals.tell = None  # The agent has the screen.
            tree.intercept = partial(self._hook.intercept, owner.changes)
            root = tree.root = await owner.requests.admit(request, verdict, tree)
            if root.route.where is None:
                reason = printable(root.route.verdict.reason) or "the policy does not allow it"
                raise BrokerError(f"{self._name} may not start: {reason}")
            root.relaunch = entry.Relaunch(self._profile, request)
            if self._profile.notice:
                setup.notify(printable(self._profile.notice))
            fds = await launch.open_descriptors(line, spec, lent)
            first = launch.Start(self.argv, False, cwd, env, fds, own_attributes())
            job = launch.behind_gate(owner, line, tree, first)
            undo.pop_all()
        job.on_end.append(partial(owner.recorder.exit, root))
        owner.start(self._keep_logins)
        self.log = owner.log.path
        return job

    async def _keep_logins(self) -> None:
        while True:
            await anyio.sleep(_SYNC_SECONDS)
            for copy in self._state.copies:
                if copy.file.login:
                    await off_loop(copy.keep_up)

    def finish(self) -> list[str]:
        """Save what the profile lets the agent change. Returns the notices about the rest."""
        try:
            return self._state.finish() if self.log else []
        finally:
            if self._store is not None:
                self._store.remove()
