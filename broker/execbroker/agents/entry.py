"""An agent's installed entry point, and which of its execs are the agent starting itself again."""

from __future__ import annotations

import glob
import os
import shutil
from fnmatch import fnmatchcase

from ..base.paths import within
from ..base.programs import is_interpreter, read_shebang
from ..base.text import quote
from ..errors import BrokerError
from ..model import ExecRequest
from ..policy.called_as import is_own_interpreter
from .profile import SHIPPED, AgentProfile, expand, user_folder

_SHIMS = frozenset({"sh", "bash", "dash", "zsh", "mise", "volta-shim"})


def find(name: str, profile: AgentProfile, source: str) -> str:
    """The entry point's path. `source` is the file that had the last word on the profile."""
    path = shutil.which(expand(profile.program))
    remedy = f'put program = "/path/to/it" in {quote(f"{user_folder()}/{name}.toml")}'
    if path is None:
        raise BrokerError(f"{quote(profile.program)} is not on PATH: install it, or {remedy}")
    runs = {os.path.basename(word) for word in (os.path.realpath(path), *read_shebang(path))}
    # None of the agents that we know is a shell script, and what a shim starts has no login.
    if runs & _SHIMS and within(source, str(SHIPPED)):
        raise BrokerError(f"{quote(path)} only starts the real {name}: find that, and {remedy}")
    return os.path.abspath(path)


class Relaunch:
    """Says whether an exec under the agent's grant is the agent itself, and so may stay there.

    The arguments must be those of the launch. An agent's program can be a general tool too:
    opencode runs language servers with its own, and those must not get its key.
    """

    def __init__(self, profile: AgentProfile, launch: ExecRequest) -> None:
        self._launch = launch
        self._options = profile.interpreter_options
        folder = os.path.dirname(launch.program)
        patterns = (os.path.join(glob.escape(folder), expand(each)) for each in profile.relaunch)
        found = (path for pattern in patterns for path in glob.glob(pattern))
        self._programs = {launch.program, *map(os.path.realpath, found)}

    def __call__(self, request: ExecRequest) -> bool:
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
