"""The values that pass between the parts. No I/O.

Paths, arguments and variables are `str` as `os.fsdecode` makes them, so bytes that are not
UTF-8 survive as lone surrogates.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Action = Literal["run", "escalate", "deny"]
Gate = Literal["trace", "shell"]
Where = Literal["sandbox", "grant", "host"]
DecidedBy = Literal["rule", "default", "floor", "host", "person", "broker"]


def _never(_request: ExecRequest) -> bool:
    return False


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecRequest:
    """One exec, as a policy sees it. Both gates describe the same exec in the same way."""

    program: str
    """The file with links resolved. For a script, the script."""
    argv: tuple[str, ...]
    """The arguments with `argv[0]`, which the caller chose freely."""
    cwd: str
    path: str = ""
    """The file as called, made absolute, links unresolved. Defaults to `program`."""
    interpreter: str | None = None
    """For a script, the resolved file that will run it."""
    shebang: tuple[str, ...] = ()
    """For a script, the interpreter as written after `#!`, then its argument if it has one."""
    pid: int = 0
    """The process id as the caller's own namespace numbers it."""
    gate: Gate = "trace"
    where: Where = "sandbox"
    """Where the caller runs."""
    parent: ExecRequest | None = field(default=None, repr=False, compare=False)
    """The exec that this one descends from, if known."""
    _writable: Callable[[ExecRequest], bool] = field(default=_never, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.path:
            object.__setattr__(self, "path", self.program)

    @property
    def writable(self) -> bool:
        """Whether the sandbox can write, replace or re-point the program or its interpreter.

        The broker looks at the file system each time, so ask only when it matters.
        """
        return self._writable(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    """A policy's answer."""

    action: Action
    reason: str = ""
    """Logged, and shown to the caller on a denial."""
    rule: str | None = None
    """The deciding rule, as `file:line`."""
    env: tuple[str, ...] = ()
    """The caller's variables that an escalated command may have."""
    name: str | None = None
    """The name that the rule matched: an escalated command's `argv[0]`."""
    watch: bool = True
    """False runs the program untraced, as debuggers and setuid programs need."""
    decided_by: DecidedBy = "host"

    @classmethod
    def run(cls, reason: str = "") -> Verdict:
        """The program runs where it is."""
        return cls(action="run", reason=reason)

    @classmethod
    def escalate(cls, reason: str = "", *, env: Iterable[str] = ()) -> Verdict:
        """The broker runs the program outside the sandbox, on the caller's descriptors."""
        return cls(action="escalate", reason=reason, env=tuple(env))

    @classmethod
    def deny(cls, reason: str = "") -> Verdict:
        """The program does not run."""
        return cls(action="deny", reason=reason)


@dataclass(frozen=True, slots=True, kw_only=True)
class Command:
    """What the broker is about to start."""

    program: str
    argv: tuple[str, ...]
    cwd: str
    env: Mapping[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecResult:
    """How a command ended, and what it wrote."""

    exit_code: int
    """As a shell gives it: 128+N after signal N. 124 after a timeout."""
    stdout: bytes
    stderr: bytes
    output: bytes
    """Both streams, in the order in which they arrived."""
    timed_out: bool
    truncated: bool
    """Whether the middle of the output was left out."""
    hint: str | None
    """If the command failed and the sandbox is the likely cause, a line that says so."""
