"""An agent's installed entry point, and which of its execs are the agent starting itself again."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ..base.paths import within
from ..base.programs import is_interpreter, is_shell, read_shebang
from ..base.text import quote
from ..decision import describe
from ..decision.describe import CanWrite
from ..errors import BrokerError
from ..model import ExecRequest
from ..policy.called_as import env_command, is_own_interpreter
from ..sandbox.profile import Profile
from ..sandbox.session_writable import SessionWritable
from ..sandbox.writable import Writable
from .profile import SHIPPED, AgentProfile, expand, user_folder
from .shims import Shims


def _remedy(name: str) -> str:
    return f'put program = "/path/to/it" in {quote(f"{user_folder()}/{name}.toml")}'


def find(name: str, profile: AgentProfile) -> str:
    """The path by which the user starts the agent."""
    if (path := shutil.which(expand(profile.program))) is None:
        raise BrokerError(
            f"{quote(profile.program)} is not on PATH: install it, or {_remedy(name)}"
        )
    return os.path.abspath(path)


def can_change(session: SessionWritable, own: Profile) -> CanWrite:
    """A test for the files of an agent whose sandbox is `own`.

    What a command has installed over them is in an overlay, and counts only if the agent has that.
    """
    in_own = Writable(own).can_write
    return lambda path: (
        session.can_write(path) and (in_own(path) or Writable.of(session.folders).can_write(path))
    )


class EntryPoint:
    """What runs as the agent, past any shim for its program or for its interpreter."""

    def __init__(self, name: str, path: str, source: str, writable: Sequence[str]) -> None:
        """`source` is the file that had the last word on the profile."""
        shims = Shims(writable)
        self._called, target = path, shims.follow(path)
        self._program = program = path if target == path else os.path.realpath(target)
        self._interpreter: tuple[str, ...] = ()
        shebang = read_shebang(program) if shims.is_users(target) else ()
        by_env = bool(shebang) and os.path.basename(shebang[0]) == "env"
        runs, *options = (env_command(shebang[1:]) if by_env else shebang) or [""]
        # None of the agents that we know is a shell script, and what one starts has no login.
        if is_shell(os.path.basename(runs)) and within(source, str(SHIPPED)):
            raise BrokerError(
                f"{quote(target)} only starts the real {name}: find that, and {_remedy(name)}"
            )
        if by_env and runs and "/" not in runs:
            if not (found := shims.interpreter(runs)):
                raise BrokerError(
                    f"{quote(path)} needs {quote(runs)}: put one on PATH, outside the workspace"
                )
            if found != shutil.which(runs):  # PATH stays, so that commands get the project's.
                self._interpreter = (found, *options)
        self.programs = tuple(dict.fromkeys((path, program, *self._interpreter[:1])))
        self.files = tuple(dict.fromkeys((*shims.passed, target, *self.programs)))
        """All that had a say in what runs."""

    def command(self, arguments: Sequence[str]) -> tuple[str, ...]:
        return (*self._interpreter, self._program, *arguments)

    def request(self, arguments: Sequence[str], cwd: str, can_write: CanWrite) -> ExecRequest:
        """The launch, under the name by which rules know it."""
        for path in self.files:
            if describe.from_command_line([path], cwd, "trace", can_write).writable:
                raise BrokerError(
                    f"commands could change {quote(path)} or its interpreter, so it cannot have"
                    " the agent's login: install it outside the workspace, /tmp and the caches"
                )
        request = describe.from_command_line((self._program, *arguments), cwd, "trace", can_write)
        if self._interpreter:
            real = os.path.realpath(self._interpreter[0])
            request = replace(request, shebang=self._interpreter, interpreter=real)
        return replace(request, path=self._called, _writable=lambda _: False)


class Relaunch:
    """Says whether an exec under the agent's grant is the agent itself, and so may stay there.

    The arguments must be those of the launch. An agent's program can be a general tool too:
    opencode runs language servers with its own, and those must not get its key.
    """

    def __init__(self, profile: AgentProfile, launch: ExecRequest, can_write: CanWrite) -> None:
        self._launch, self._can_write = launch, can_write
        self._options = (*profile.interpreter_options, *map(glob.escape, launch.shebang[1:]))
        folder = os.path.dirname(launch.program)
        patterns = (os.path.join(glob.escape(folder), expand(each)) for each in profile.relaunch)
        found = (path for pattern in patterns for path in glob.glob(pattern))
        self._programs = {launch.program, *map(os.path.realpath, found)}

    def __call__(self, request: ExecRequest) -> bool:
        return self._fits(request) and not describe.is_writable(self._can_write, request)

    def _fits(self, request: ExecRequest) -> bool:
        wanted, given = self._launch.argv[1:], request.argv[1:]
        if request.program in self._programs:
            return given == wanted
        before = len(given) - len(wanted)
        if before < 1 or given[before:] != wanted or not self._is_interpreter(request):
            return False
        *options, script = given[:before]
        if script not in (self._launch.path, *self._programs):
            return False
        return is_own_interpreter(request) or all(
            any(fnmatchcase(option, pattern) for pattern in self._options) for option in options
        )

    def _is_interpreter(self, request: ExecRequest) -> bool:
        """Whether this is the interpreter that the agent's script names, or runs in."""
        parent = request.parent
        if parent is None or not is_interpreter(os.path.basename(request.program)):
            return False
        return is_own_interpreter(request) or request.program in (
            parent.program,
            parent.interpreter,
        )
