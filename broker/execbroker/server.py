"""The server: a policy, a workspace and settings, from which sessions are started."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import anyio.from_thread
from msgspec.structs import replace

from .base.application_call import ApplicationCall
from .blocking import BlockingSession, CodeOptions, ExecOptions
from .decision.preview import preview
from .errors import BrokerError
from .model import ExecRequest, Verdict
from .result import ExecResult
from .runtime.owner import Lease
from .sandbox import Writable
from .session import EscalationSession
from .setup import Configured

if TYPE_CHECKING:
    from .events import Event
    from .traffic import Credential


class EscalateServer(Configured):
    """Holds no process or descriptor of its own, and may be shared between threads and loops.

    `policy` is a `Policy`, or any callable from `ExecRequest` to `Verdict`, sync or async.
    `approver` answers a `Question`, sync or async; without one, what asks is denied.
    `heartbeat` is called each second while a command waits for an answer.
    `carry` is called in the thread that starts a command. It returns a function that makes a
    context manager, which is entered around the policy, the approver and the heartbeat.
    `audit` is a file or a folder; by default logs go to the user's state folder.
    `sockets` names sockets outside, or folders of them, that the sandbox may read and connect to.
    `read` and `write` name further folders or files that the sandbox may read, or write too.
    `allow_hosts` names hosts that commands may reach, each as `HOST[:PORT]`.
    `credentials` are secrets for which commands get placeholders, as with a rule's `credential()`.
    `connect_policy` decides each `Connection` that no rule is about, sync or async. It returns
    `Verdict.run()` to allow it. `expose` names ports of the sandbox, or ranges such as
    "3000-3010", to open at the machine's `localhost`.
    `gate`, `sandbox`, `isolate` and `approval_timeout` override `settings`; the user's own are not
    read unless they are passed.
    With `watch_rules`, a session reloads the rules when their files change.
    `on_notice` gets each warning as a line of text; by default they go to stderr.
    """

    @property
    def workspace(self) -> Path:
        return Path(self._setup.workspace.root)

    def start_session(
        self,
        *,
        workspace: str | os.PathLike[str] | None = None,
        isolate: bool | None = None,
        labels: Mapping[str, str] | None = None,
        credentials: Iterable[Credential] = (),
        on_event: Callable[[Event], object] | None = None,
        keep_shell: bool = False,
        writable: Iterable[str | os.PathLike[str]] | None = None,
    ) -> EscalationSession:
        """A session, for `async with`.

        `workspace` takes the place of the server's. With `isolate`, the session sees only that and
        the system's programs, and shares no port, cache or approval with another. That is the
        default on the gateway surface, wherever the backend can isolate.
        `labels` go into the log, events and questions. `on_event`, sync or async, gets each record.
        `credentials` are this session's alone, and replace the server's of the same name.
        With `keep_shell`, each script of `exec` has the directory and variables that the last left.

        A caller that spawns the shell for itself names in `writable` all that its sandbox can
        write. If it does not, only programs that root alone can change will escalate.
        """
        if isinstance(writable, str | os.PathLike):
            writable = [writable]
        if on_event is not None and not callable(on_event):
            raise BrokerError(f"on_event must be callable, not {type(on_event).__name__}")
        if not isinstance(workspace, str | os.PathLike | None) or workspace == "":
            raise BrokerError(f"a workspace must be a folder's path, not {workspace!r}")
        setup = replace(self._setup, labels=_checked(labels)).with_credentials(credentials)
        if isolate is None and writable is not None:
            isolate = bool(setup.settings.isolate)  # The sandbox is the caller's.
        if isolate is None and workspace is None:
            self._occupy(setup.labels)
        lease = Lease(
            setup,
            None if writable is None else Writable.of(writable),
            workspace=None if workspace is None else str(Path(workspace).absolute()),
            isolate=None if isolate is None else bool(isolate),
            on_event=on_event,
        )
        return EscalationSession(lease, keep_shell)

    def _occupy(self, labels: Mapping[str, str]) -> None:
        """Keep the server's workspace for one chat, since the next could read what that left."""
        root = self._setup.workspace.root
        if self._setup.isolates() and self._occupant.setdefault(root, labels) != labels:
            from .sandbox.isolation import taken_error

            raise taken_error(root, "a session with other labels has had it")

    def _session_for_call(self, credentials: Iterable[Credential] = ()) -> EscalationSession:
        setup = replace(self._setup, one_call=True).with_credentials(credentials)
        self._occupy({})
        return EscalationSession(Lease(setup))

    def start_blocking_session(
        self,
        *,
        workspace: str | os.PathLike[str] | None = None,
        isolate: bool | None = None,
        labels: Mapping[str, str] | None = None,
        credentials: Iterable[Credential] = (),
        on_event: Callable[[Event], object] | None = None,
        keep_shell: bool = False,
    ) -> BlockingSession:
        """A session for an application with no event loop, for `with`. Threads may share it."""
        session = self.start_session(
            workspace=workspace,
            isolate=isolate,
            labels=labels,
            credentials=credentials,
            on_event=on_event,
            keep_shell=keep_shell,
        )
        return BlockingSession(session, self._setup.carry)

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        credentials: Iterable[Credential] = (),
        **options: Unpack[ExecOptions],
    ) -> ExecResult:
        """`EscalationSession.exec`, in a session of its own that ends with the command."""
        async with self._session_for_call(credentials) as session:
            return await session.exec(command, **options)

    def exec_blocking(
        self,
        command: str | Sequence[str],
        *,
        credentials: Iterable[Credential] = (),
        **options: Unpack[ExecOptions],
    ) -> ExecResult:
        """`exec` for an application with no event loop."""
        with anyio.from_thread.start_blocking_portal() as portal:
            return ApplicationCall(self._setup.carry).block_on(
                portal, partial(self.exec, command, credentials=credentials, **options)
            )

    async def exec_code(
        self, source: str, *, credentials: Iterable[Credential] = (), **options: Unpack[CodeOptions]
    ) -> ExecResult:
        """`EscalationSession.exec_code`, in a session of its own that ends with the script."""
        async with self._session_for_call(credentials) as session:
            return await session.exec_code(source, **options)

    def exec_code_blocking(
        self, source: str, *, credentials: Iterable[Credential] = (), **options: Unpack[CodeOptions]
    ) -> ExecResult:
        """`exec_code` for an application with no event loop."""
        with BlockingSession(self._session_for_call(credentials), self._setup.carry) as session:
            return session.exec_code(source, **options)

    def check(
        self, argv: Sequence[str], *, cwd: str | os.PathLike[str] | None = None
    ) -> tuple[ExecRequest, Verdict]:
        """The request that `argv` would make, and its verdict. Nothing is run or logged."""
        request, planned = preview(self._setup, argv, cwd)
        return request, planned.route.verdict


def _checked(labels: Mapping[str, str] | None) -> Mapping[str, str]:
    labels = {} if labels is None else labels
    if not isinstance(labels, Mapping) or not all(
        isinstance(text, str) for pair in labels.items() for text in pair
    ):
        raise BrokerError('labels must map text to text, as {"chat": "42"} does')
    return dict(labels)
