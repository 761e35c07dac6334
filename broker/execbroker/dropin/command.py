"""One run of the drop-in shell: the session's own bash, on what the client lends it."""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from ..base import linux
from ..base.agent_scripts import unwrapped
from ..base.application_call import ApplicationCall
from ..base.ending import Ending
from ..decision.temporary_paths import in_script
from ..escalation.standin import StandIn
from ..filestops.namesakes import namesakes
from ..keeper.job import Job
from ..keeper.places import Place
from ..keeper.tree import Tree
from ..runtime import launch
from ..runtime.owner import Owner
from ..sandbox.table import Access
from ..wire import protocol
from ..wire.line import Line, close_all
from ..wire.protocol import Frame
from .served import ServedAgent

REFUSED = 125
_MEMORY_DEVICES = {os.makedev(1, minor) for minor in (3, 5, 7, 8, 9)}  # null, zero, full, random


def _own_name(given: str) -> str:
    """The client's path means nothing in the sandbox. A dash asks for a login shell."""
    dash = "-" if given.startswith("-") else ""
    ours = os.path.basename(given.removeprefix("-")) in ("bash", "execbroker-bash")
    return f"{dash}bash" if ours else given


class DropInCommand(StandIn):
    def __init__(
        self,
        owner: Owner,
        client: Line,
        request: Frame,
        app_call: ApplicationCall,
        variables: Callable[[Sequence[str]], Mapping[str, str]],
        agent: ServedAgent | None = None,
    ) -> None:
        super().__init__(owner, client)
        self._owner = owner
        _, _, self._cwd, _, name, *arguments = request.strings
        if agent is not None:
            arguments = agent.adapt(arguments)
            app_call = app_call.telling(self._notify)
        self._argv = (_own_name(name), *arguments)
        self._app_call = app_call
        self._variables = variables

    async def _place(self) -> Place:
        await self._owner.places.prepare()
        return self._owner.places.sandbox

    def _failure(self, cause: str) -> Ending:
        return Ending(REFUSED, failure=cause)

    def _is_for_group(self) -> bool:
        """A signal does not name its target, so a client that leads a group is taken to mean it."""
        pid = linux.peer_pid(self._wrapper.socket)
        try:
            return pid is not None and os.getpgid(pid) == pid
        except OSError:
            return False

    async def _spawn(self, place: Place, line: Line, frame: Frame) -> Job:
        count = protocol.ATTRIBUTE_COUNT
        with ExitStack() as stack:
            stack.callback(close_all, frame.fds)
            await self._owner.reloader.before_command(self._app_call)
            # The directory goes by its name: the descriptor would lead out of the sandbox.
            fds = self._admit(dict(zip(frame.numbers[count:], frame.fds, strict=False)), stack)
            env = {"PWD": self._cwd, **self._variables(frame.strings)}
            tree = launch.sandbox_tree(self._owner, env, self._notify, self._app_call)
            first = launch.Start(self._argv, True, self._cwd, env, fds, frame.numbers[:count])
            job = launch.behind_gate(self._owner, line, tree, first)
            job.on_end.append(partial(self._explain, tree))
            return job

    def _explain(self, tree: Tree, ending: Ending) -> None:
        """The agent's file tools have the machine's /tmp, so even a success can be a mistake."""
        found = unwrapped(self._argv)
        script = (found[0] if found else self._argv)[-1]
        for path, line in namesakes(self._owner.places, tree.place, in_script(script)):
            if ending.status:
                tree.refusals.hold(line, cause=path)
            else:
                self._notify(line)
        tree.explain_failure(ending)

    def _is_writable_inside(self, path: str) -> bool:
        """Unlike `can_write`, this says no in doubt, as for /tmp and granted folders."""
        table = self._owner.places.profile.paths
        return path.startswith("/") and table.lookup(path).access is Access.WRITE

    def _admit(self, fds: Mapping[int, int], stack: ExitStack) -> dict[int, int]:
        """Pass on the descriptors that give the sandbox no extra access, and filter the rest."""
        direct: dict[int, int] = {}
        doubtful: dict[int, int] = {}
        for number, fd in fds.items():
            status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            if stat.S_ISDIR(status.st_mode) or flags & os.O_PATH:
                continue
            if stat.S_ISREG(status.st_mode):
                # Through /proc, a file that is open for reading can be opened again for writing.
                harmless = (
                    flags & os.O_ACCMODE != os.O_RDONLY
                    or status.st_nlink == 0
                    or self._is_writable_inside(os.readlink(f"/proc/self/fd/{fd}"))
                )
            elif stat.S_ISCHR(status.st_mode):
                harmless = status.st_rdev in _MEMORY_DEVICES
            else:  # Node gives its children sockets where others give pipes
                harmless = stat.S_ISSOCK(status.st_mode) and number <= 2
            (direct if harmless else doubtful)[number] = fd
        return direct | self._filter.apply(doubtful, self._terminal, stack)
