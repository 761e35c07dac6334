"""A long-lived session for an application with no event loop."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

from anyio.from_thread import BlockingPortal, start_blocking_portal

from .base.application_call import ApplicationCall, Carry
from .errors import BrokerError
from .model import Stream
from .result import ExecResult
from .session import MAX_FILE, EscalationSession

if TYPE_CHECKING:
    from .dropin.listener import DropInShell

T = TypeVar("T")


class ExecOptions(TypedDict, total=False):
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    input: bytes
    timeout: float | None
    max_output: int
    merge_stderr: bool
    on_output: Callable[[Stream, bytes], object] | None


class CodeOptions(TypedDict, total=False):
    tools: Mapping[str, Callable[..., object]] | None
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    timeout: float | None
    max_output: int
    python: str | os.PathLike[str] | None
    on_output: Callable[[Stream, bytes], object] | None


class BlockingSession:
    """Made by `EscalateServer.start_blocking_session`, and used with `with`.

    Any number of threads may call it at once, each with its own context.
    """

    def __init__(self, session: EscalationSession, carry: Carry | None) -> None:
        self._session = session
        self._carry = carry
        self._portal: BlockingPortal | None = None
        self._owned = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            ApplicationCall(self._carry).block_on(portal, self._session.__aenter__)
            stack.push(lambda error_type, *_: portal.call(self._session.__aexit__, error_type))
            self._portal, self._owned = portal, stack.pop_all()
        return self

    def __exit__(self, *details: Any) -> None:
        self._portal = None
        self._owned.__exit__(*details)

    @property
    def id(self) -> str:
        """As `EscalationSession.id`."""
        return self._session.id

    @property
    def audit_path(self) -> Path:
        """This session's log."""
        return self._session.audit_path

    @property
    def tmpdir(self) -> Path:
        """As `EscalationSession.tmpdir`."""
        return self._session.tmpdir

    def reload_rules(self) -> bool:
        """As `EscalationSession.reload_rules`."""
        return self._block_on(self._session.reload_rules)

    def begin_turn(self, label: str = "", *, ids: Mapping[str, str] | None = None) -> int:
        """As `EscalationSession.begin_turn`."""

        async def begin() -> int:
            return self._session.begin_turn(label, ids=ids)

        return self._block_on(begin)

    def open_shell(self, *, passthrough: Iterable[str] = ()) -> DropInShell:
        """As `EscalationSession.open_shell`."""
        return self._block_on(partial(self._session.open_shell, passthrough=passthrough))

    def exec(self, command: str | Sequence[str], **options: Unpack[ExecOptions]) -> ExecResult:
        """As `EscalationSession.exec`."""
        return self._block_on(partial(self._session.exec, command, **options))

    def exec_code(self, source: str, **options: Unpack[CodeOptions]) -> ExecResult:
        """As `EscalationSession.exec_code`."""
        return self._block_on(partial(self._session.exec_code, source, **options))

    def kill_commands(self) -> None:
        """As `EscalationSession.kill_commands`. Call it from another thread than the `exec`."""

        async def kill() -> None:
            self._session.kill_commands()

        self._block_on(kill)

    def read_file(self, path: str | os.PathLike[str], *, max_bytes: int = MAX_FILE) -> bytes:
        """As `EscalationSession.read_file`."""
        return self._block_on(partial(self._session.read_file, path, max_bytes=max_bytes))

    def write_file(self, path: str | os.PathLike[str], data: bytes) -> None:
        """As `EscalationSession.write_file`."""
        self._block_on(partial(self._session.write_file, path, data))

    def _block_on(self, work: Callable[[], Awaitable[T]]) -> T:
        if (portal := self._portal) is None:
            raise BrokerError("the session is not open: use it inside `with`")
        try:
            return ApplicationCall(self._carry).block_on(portal, work)
        except (RuntimeError, CancelledError):
            if self._portal is None:  # another thread closed it meanwhile
                raise BrokerError("the session is closed") from None
            raise
