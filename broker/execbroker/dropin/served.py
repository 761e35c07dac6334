"""Making the scripts of an agent that is outside the sandbox work inside it.

Claude Code and Gemini CLI each name a file that their shell is to write. Sharing those folders
would let a command plant code that runs outside, so the script is given another path instead.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from ..base.agent_scripts import WORD, unquoted

_SNAPSHOT = re.compile(
    rf"(source |\s*\\builtin echo '--- claude-code-snapshot-started ---'\s+SNAPSHOT_FILE=)({WORD})"
)
_SNAPSHOT_NAME = re.compile(r"snapshot-[\w-]+\.sh")
_PROCESS_IDS = re.compile(rf"\A(shopt -u [a-z ]+; _bgpids_file=){WORD}(?=\n)")


class ServedAgent:
    """Create it before any of the agent's commands has run, since it writes in `tmpdir`."""

    def __init__(self, tmpdir: str) -> None:
        state = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
        self._outside = os.path.join(os.path.abspath(state), "shell-snapshots")
        self._inside = os.path.join(tmpdir, "shell-snapshots")
        os.mkdir(self._inside)
        self.used_shell = False

    def adapt(self, arguments: Sequence[str]) -> list[str]:
        """The arguments for the shell inside, given those of the drop-in shell."""
        self.used_shell = True
        return [*arguments[:-1], *map(self._script, arguments[-1:])]

    def _script(self, script: str) -> str:
        if found := _SNAPSHOT.match(script):
            folder, name = os.path.split(path := unquoted(found[2]))
            if folder == self._outside and _SNAPSHOT_NAME.fullmatch(name):
                if found[1] != "source ":
                    # Claude Code checks that the file exists, and removes it when it exits.
                    with suppress(OSError):
                        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
                return found[1] + shlex.quote(f"{self._inside}/{name}") + script[found.end() :]
        # Outside the sandbox, these process ids would name other processes.
        return _PROCESS_IDS.sub(r"\1/dev/null", script)
