"""The values that pass between the parts. No I/O.

Paths, arguments and variables are `str` as `os.fsdecode` makes them, so bytes that are not
UTF-8 survive as lone surrogates.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Action = Literal["run", "escalate", "deny"]
Gate = Literal["trace", "shell"]
Where = Literal["sandbox", "grant", "host"]
Surface = Literal["cli", "gateway", "cron"]
Approval = Literal[
    "approved", "remembered", "auto", "denied", "timeout", "withdrawn", "no_approver", "error"
]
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
class Grant:
    """What one escalated command gets, in a sandbox that is otherwise the default one.

    A path is absolute, starts with `~/`, or counts from the workspace.
    """

    write: Sequence[str] = ()
    read: Sequence[str] = ()
    """Files and folders that the sandbox hides."""
    network: bool = False
    """The host's, local services included."""
    sockets: Sequence[str] = ()
    secrets: Sequence[str] = ()
    """Names of the broker's variables."""

    def __post_init__(self) -> None:
        for name in ("write", "read", "sockets", "secrets"):
            given = getattr(self, name)
            items = [given] if isinstance(given, str | os.PathLike) else given
            object.__setattr__(self, name, tuple(sorted({os.fspath(item) for item in items})))

    def __or__(self, other: Grant) -> Grant:
        return Grant(
            write=(*self.write, *other.write),
            read=(*self.read, *other.read),
            network=self.network or other.network,
            sockets=(*self.sockets, *other.sockets),
            secrets=(*self.secrets, *other.secrets),
        )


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
    ask: bool = False
    """A person must approve first."""
    grant: Grant | None = None
    """With one, an escalated command gets a sandbox that is that much wider. Without, the host."""
    children: tuple[str, ...] | None = None
    """Patterns for the programs that may stay where an escalated command is."""
    writable: bool = False
    """With a grant, the program may escalate though the sandbox can write it. Otherwise such a
    program escalates only if `ask` is set and a person approves that one run."""
    watch: bool = True
    """False runs the program untraced, as debuggers and setuid programs need."""
    decided_by: DecidedBy = "host"

    @classmethod
    def run(cls, reason: str = "", *, ask: bool = False) -> Verdict:
        """The program runs where it is."""
        return cls(action="run", reason=reason, ask=ask)

    @classmethod
    def escalate(
        cls,
        reason: str = "",
        *,
        ask: bool = False,
        grant: Grant | None = None,
        env: Iterable[str] = (),
        children: Iterable[str] | None = None,
    ) -> Verdict:
        """The broker runs the program outside the sandbox, on the caller's descriptors."""
        return cls(
            action="escalate",
            reason=reason,
            ask=ask,
            grant=grant,
            env=tuple(env),
            children=None if children is None else tuple(children),
        )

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
