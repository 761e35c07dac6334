"""The values that the parts of execbroker pass to each other. This module does no I/O.

Paths, arguments and variables are `str` as `os.fsdecode` makes them, so bytes that are not
UTF-8 survive as lone surrogates.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

Action = Literal["run", "escalate", "deny"]
Gate = Literal["trace", "shell"]
Where = Literal["sandbox", "grant", "host"]
Surface = Literal["cli", "gateway", "cron"]
Approval = Literal[
    "approved",
    "remembered",
    "auto",
    "denied",
    "timeout",
    "missed",
    "withdrawn",
    "no_approver",
    "error",
]
Stream = Literal["stdout", "stderr"]
LayerName = Literal["administrator", "user", "project"]
DecidedBy = Literal["rule", "default", "floor", "host", "person", "broker"]


def as_tuple(given: Any) -> Any:
    """A list argument as a tuple, or None for None.

    A lone string or path is one item. Split into characters, the pattern "git-*" would hold "*".
    """
    if isinstance(given, str | bytes | os.PathLike):
        return (os.fsdecode(given),)
    return None if given is None else tuple(given)


def freeze_lists(instance: object, *names: str) -> None:
    """Apply `as_tuple` to these fields of a frozen dataclass."""
    for name in names:
        if type(given := getattr(instance, name)) is not tuple and given is not None:
            object.__setattr__(instance, name, as_tuple(given))


def stored_form(instance: Any, always: Sequence[str]) -> dict[str, Any]:
    """A dataclass as JSON: the fields in `always`, then any other that is not at its default.

    So a new field changes nothing that is stored or hashed until somebody uses it.
    """
    form = {name: getattr(instance, name) for name in always}
    for each in sorted(fields(instance), key=lambda each: each.name):
        if each.name not in form:
            default = each.default if each.default_factory is MISSING else each.default_factory()
            if (value := getattr(instance, each.name)) != default:
                form[each.name] = value
    return {name: json_value(value) for name, value in form.items()}


def json_value(value: object) -> Any:
    """A field's value as `json.loads` would give it back."""
    if isinstance(value, Grant):
        return value.to_json()
    return list(value) if isinstance(value, tuple) else value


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
    """Where the caller runs: in the sandbox, under a grant, or ("host") with no sandbox."""
    parent: ExecRequest | None = field(default=None, repr=False, compare=False)
    """The exec that this one descends from, if known."""
    _writable: Callable[[ExecRequest], bool] = field(default=_never, repr=False, compare=False)
    own_folder: bool = field(default=False, repr=False, compare=False)
    """The caller has changed a variable, such as GNUPGHOME, that names a folder in the grant.

    The broker learns this only after a first verdict, and then judges again with this set.
    """

    def __post_init__(self) -> None:
        if not self.path:
            object.__setattr__(self, "path", self.program)
        if type(self.argv) is not tuple or type(self.shebang) is not tuple:  # saves a call per exec
            freeze_lists(self, "argv", "shebang")

    @property
    def writable(self) -> bool:
        """Whether the sandbox can write, replace or re-point the program or its interpreter.

        The broker looks at the file system each time, so ask only when it matters.
        """
        return self._writable(self)


@dataclass(frozen=True, slots=True)
class Connection:
    """One TCP connection that a command tries to make, as a policy sees it."""

    host: str
    """A name in lower-case ASCII with no trailing dot, or an address."""
    port: int
    request: ExecRequest | None = None
    """The program that connects, or None if it is not known, as on the shell gate."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """What one escalated command gets, in a sandbox that is otherwise the default one.

    A path is absolute, starts with `~/`, or counts from the workspace.
    """

    write: Sequence[str] = ()
    """Files and folders that the command may write."""
    read: Sequence[str] = ()
    """Files and folders that the command may read, though the sandbox normally hides them."""
    network: bool = False
    """Whether the command gets the machine's whole network, local services included."""
    sockets: Sequence[str] = ()
    """Unix sockets that the command may connect to."""
    secrets: Sequence[str] = ()
    """The names of variables that the command gets from the broker's environment."""
    hosts: Sequence[str] = ()
    """Hosts that the command may reach besides the session's, each as `HOST[:PORT]`."""

    def __post_init__(self) -> None:
        for name in ("write", "read", "sockets", "secrets", "hosts"):
            items = as_tuple(getattr(self, name))
            object.__setattr__(self, name, tuple(sorted({os.fspath(item) for item in items})))

    def to_json(self) -> dict[str, Any]:
        """The grant as the log, a question and the approvals file hold it, for `json.dumps`."""
        # Do not add to this list. Stored approvals depend on a new field's absence at its default.
        return stored_form(self, ("write", "read", "network", "sockets", "secrets"))

    def __or__(self, other: Grant) -> Grant:
        return Grant(
            write=(*self.write, *other.write),
            read=(*self.read, *other.read),
            network=self.network or other.network,
            sockets=(*self.sockets, *other.sockets),
            secrets=(*self.secrets, *other.secrets),
            hosts=(*self.hosts, *other.hosts),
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
    """What an escalated command's sandbox adds to the default. With None, it has no sandbox."""
    children: tuple[str, ...] | None = None
    """Patterns for the programs that keep an escalated command's access when it starts them."""
    writable: bool = False
    """With a grant, the program may escalate though the sandbox can write it. Otherwise such a
    program escalates only if `ask` is set and a person approves that one run."""
    watch: bool = True
    """False runs the program untraced, as debuggers and setuid programs need."""
    decided_by: DecidedBy = "host"
    """Who decided. "host" stands for the application's own policy."""
    layer: LayerName | None = None
    """Whose rules decided. execbroker sets it if an administrator or the project has any."""
    reads_git: bool = False
    """The escalated program is ssh, and the broker judges git's fetches and pushes through it."""
    from_codex: bool = False
    """Only prefix rules escalate it. Many of those are there just to spare a question in Codex."""

    def __post_init__(self) -> None:
        freeze_lists(self, "env", "children")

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
            env=as_tuple(env),
            children=as_tuple(children),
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

    def __post_init__(self) -> None:
        freeze_lists(self, "argv")
