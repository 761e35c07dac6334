"""Carrying a shell's directory, variables and functions from one script to the next.

Each script has a bash of its own, so a timeout or an `exit` ends only that script. Through BASH_ENV
it first reads a file in TMPDIR, which restores the state and sets a trap that writes the new state
over that file. The state is shell code from the sandbox. Only a shell in the sandbox ever runs it.
"""

from __future__ import annotations

import os
import shlex
import string
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ..errors import BrokerError
from .launch import LaunchSpec

_NOT_KEPT = (
    "this command's directory and variables are not kept: it replaced the shell or its EXIT trap,"
    " it was killed, or the shell is not bash"
)
_LARGEST = 4 << 20  # bytes of state
_END = b"\0end"
_ALL_NAMES = " ".join(f'"${{!{letter}@}}"' for letter in f"{string.ascii_letters}_")
# These belong to one bash or to its gate. BASH_ENV is ours to set.
_NOT_STATE = (
    "BASH|BASH_*|BASHOPTS|BASHPID|COMP_WORDBREAKS|DIRSTACK|EPOCHREALTIME|EPOCHSECONDS|EUID|FUNCNAME"
    "|GROUPS|HISTCMD|LINENO|OPTIND|PIPESTATUS|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID"
    "|EXEC_WRAPPER|ESCALATE_SOCKET|_|_execbroker"
)


def _for_each_variable(action: str) -> str:
    case = f"case $_execbroker in {_NOT_STATE}) ;; *) {action};; esac"
    return f"for _execbroker in {_ALL_NAMES}; do {case}; done; builtin unset _execbroker"


def _trap(path: str) -> str:
    """The state is fields that end in NUL: the directory, names with declarations, functions."""
    declare = r"""builtin printf '%s\0' "$_execbroker"; builtin declare -p "$_execbroker";"""
    save = (
        r"""builtin printf '%s\0' "$PWD"; """
        + _for_each_variable(rf"{declare} builtin printf '\0'")
        + r"; builtin declare -f; builtin printf '\0end'"
    )
    quiet = "builtin set +euvx; builtin trap - DEBUG ERR; builtin shopt -u nocasematch"
    action = f"{{ {quiet}; {{ {save}; }} >|{shlex.quote(path)}; }} 2>/dev/null"
    return f"trap -- {shlex.quote(action)} EXIT"


class KeptShell:
    """Of scripts that run at the same time, the last to end leaves its state."""

    def __init__(self) -> None:
        self._directory: str | None = None
        self._variables: dict[str, str] = {}
        self._functions = ""

    @contextmanager
    def around(
        self, spec: LaunchSpec, tmpdir: str, usual: Mapping[str, str], notify: Callable[[str], None]
    ) -> Iterator[LaunchSpec]:
        """Gives the spec to run. `usual` is the sandbox's environment."""
        given = dict(spec.env or {})
        path = f"{tmpdir}/.shell-{os.urandom(8).hex()}"
        text = "\n".join(self._preamble(path, spec.cwd is None, given, {**usual, **given}))
        try:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise BrokerError(f"cannot keep the shell's state: {error.strerror}") from None
        # It is read through this descriptor, so whatever takes the file's name is never opened.
        with open(fd, "r+b") as file:
            try:
                file.write(os.fsencode(text))
                file.flush()
                yield replace(spec, env=given | {"BASH_ENV": path})
                if not self._take(os.pread(fd, _LARGEST, 0), given, usual, spec.cwd is None):
                    notify(_NOT_KEPT)
            finally:
                with suppress(OSError):
                    os.unlink(path)

    def _preamble(
        self, path: str, moves: bool, given: Mapping[str, str], env: Mapping[str, str]
    ) -> Iterator[str]:
        yield "unset BASH_ENV"
        if own := env.get("BASH_ENV"):
            yield f'export BASH_ENV={shlex.quote(own)}; [ ! -e "$BASH_ENV" ] || . "$BASH_ENV"'
        yield _trap(path)
        if self._directory is None:
            return
        if moves:
            yield f"cd -- {shlex.quote(self._directory)} 2>/dev/null || set -- lost"
        spared = "|".join(map(shlex.quote, given)) or "''"
        yield _for_each_variable(
            f'case $_execbroker in {spared}) ;; *) unset -v "$_execbroker" 2>/dev/null;; esac'
        )
        yield from (text for name, text in self._variables.items() if name not in given)
        # A function may have been defined under extglob, without which it would not parse.
        yield f"shopt -s extglob\n{self._functions}\nbuiltin shopt -u extglob"
        # To go on in another directory could do harm, as `rm -r *` would.
        gone = f"execbroker: cannot enter {self._directory!r}, so the shell is in the workspace now"
        yield f'case $# in 1) builtin printf "%s\\n" {shlex.quote(gone)} >&2; exit 126;; esac'

    def _take(
        self, saved: bytes, given: Mapping[str, str], usual: Mapping[str, str], moves: bool
    ) -> bool:
        """What one call gave as `env` or `cwd` holds for that call alone."""
        if not saved.endswith(_END) or len(parts := os.fsdecode(saved).split("\0")) % 2 == 0:
            return False
        directory, *pairs, self._functions, _ = parts
        variables = dict(zip(pairs[::2], pairs[1::2], strict=True))
        if self._directory is None:
            names = filter(str.isidentifier, usual)
            self._variables = {k: f"export {k}={shlex.quote(usual[k])}" for k in names}
        earlier = {k: v for k, v in self._variables.items() if k in given and k in variables}
        self._variables = {k: v for k, v in variables.items() if k not in given} | earlier
        self._directory = directory if moves else self._directory or "."
        return True
