"""The server behind `execbroker mcp`: one session, and a `shell` tool that runs commands in it.

Up to protocol 2025-11-25, a server asks the client in the middle of a request. In later versions it
ends the request with its questions, and the client repeats the call with the answers. So a command
belongs to the server and not to a request. A command that is waiting between two requests is called
parked.
"""

from __future__ import annotations

import math
import secrets
import signal
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeAlias

import anyio
import msgspec
from anyio.abc import TaskGroup
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ... import BrokerError, EscalateServer, EscalationSession, ExecResult, __version__
from .questions import LINE, Elicitor, Pending, QuestionRoute, form, read
from .tool import IN_INBOX, MAX_OUTPUT, SHELL, Arguments, refusal, report

_ROUNDS = 10  # the SDK's client gives up on a call that asks in more rounds
_GRACE = 5  # seconds past the approval timeout, for a parked command to finish after its denial
_MAX_PARKED = 64

Context: TypeAlias = ServerRequestContext[Any]


class _Call:
    """A command, from the request that starts it to the one that collects it."""

    def __init__(self, arguments: Arguments, line: QuestionRoute) -> None:
        self.arguments = arguments
        self.line = line
        self.scope = anyio.CancelScope()
        self.started = anyio.current_time()
        self.rounds = 0
        self.shown: list[Pending] = []
        self.result: ExecResult | str | None = None

    async def run(self, session: EscalationSession) -> None:
        LINE.set(self.line)
        with self.scope:
            try:
                self.result = await session.exec(
                    self.arguments.command,
                    cwd=self.arguments.workdir,
                    timeout=self.arguments.timeout_ms / 1000,
                    max_output=MAX_OUTPUT,
                    merge_stderr=True,
                )
            except BrokerError as error:
                self.result = str(error)
            except Exception as error:  # one call's fault must not end the others
                self.result = f"{type(error).__name__}: {error}"
        if self.result is None:
            self.result = "the command was killed: its question was left unanswered for too long"
        self.line.wake()

    def end(self) -> None:
        """Kills the command if it still runs. Its background jobs' questions go to the inbox."""
        self.scope.cancel()
        self.line.hang_up()


class _Shell:
    def __init__(
        self,
        session: EscalationSession,
        tasks: TaskGroup,
        elicitor: Elicitor | None,
        approval_timeout: float,
    ) -> None:
        self._session = session
        self._tasks = tasks
        self._elicitor = elicitor
        self._approval_timeout = approval_timeout
        self._parked: dict[str, _Call] = {}

    async def list_tools(self, _context: Context, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[SHELL])

    async def call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.name != SHELL.name:
            raise MCPError(types.INVALID_PARAMS, f"unknown tool {params.name!r}")
        try:
            arguments = Arguments.of(params.arguments)
        except msgspec.ValidationError as error:
            return refusal(f"bad arguments: {error}")
        if params.request_state is None:
            call = _Call(arguments, QuestionRoute(connected=_can_elicit(context)))
            self._tasks.start_soon(call.run, self._session)
        else:
            call = self._resume(params.request_state, arguments, params.input_responses or {})
        try:
            await _attend(context, call)
            while call.result is None and not call.line.unanswered():  # withdrawn just now
                await _attend(context, call)
        except BaseException:
            call.end()
            raise
        if call.result is None:
            return self._park(call)
        waiting = bool(call.line.unanswered() or (self._elicitor and self._elicitor.in_inbox))
        call.end()
        if isinstance(call.result, str):
            return refusal(call.result)
        return report(call.result, waiting=waiting)

    def _park(self, call: _Call) -> types.InputRequiredResult:
        if len(self._parked) >= _MAX_PARKED:
            self._parked.pop(next(iter(self._parked))).end()
        state = secrets.token_urlsafe(32)
        self._parked[state] = call
        call.rounds += 1
        call.shown = call.line.unanswered()
        call.scope.deadline = anyio.current_time() + self._approval_timeout + _GRACE
        return types.InputRequiredResult(
            request_state=state,
            input_requests={
                each.question.id: types.ElicitRequest(params=form(each.question))
                for each in call.shown
            },
        )

    def _resume(self, state: str, arguments: Arguments, replies: dict[str, Any]) -> _Call:
        call = self._parked.get(state)
        if call is None or call.arguments != arguments:
            raise MCPError(types.INVALID_PARAMS, "the request state is used up, or not this call's")
        del self._parked[state]
        call.scope.deadline = math.inf
        for pending in call.shown:
            if pending.question.id in replies:
                pending.close(read(replies[pending.question.id]))
        if call.rounds >= _ROUNDS:
            call.line.hang_up()
        return call


def _can_elicit(context: Context) -> bool:
    capabilities = context.session.client_capabilities
    modes = capabilities.elicitation if capabilities else None
    # A client that declares no elicitation mode supports forms.
    return modes is not None and (modes.form is not None or modes.url is None)


async def _attend(context: Context, call: _Call) -> None:
    """Wait until the command ends, or has a question that only a new request can answer."""
    asked: set[Pending] = set()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_report_progress, context, call)
        while call.result is None:
            fresh = [each for each in call.line.unanswered() if each not in asked]
            if fresh and context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                break
            for pending in fresh:
                asked.add(pending)
                tasks.start_soon(_elicit, context, pending)
            await call.line.changed()
        tasks.cancel_scope.cancel()


async def _elicit(context: Context, pending: Pending) -> None:
    async def ask() -> None:
        params, answer = form(pending.question), None
        # A client that fails to show the form leaves the question to the inbox.
        with suppress(MCPError, ValueError):
            answer = read(
                await context.session.elicit_form(
                    params.message, params.requested_schema, context.request_id
                )
            )
        pending.close(answer)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask)
        await pending.closed.wait()
        tasks.cancel_scope.cancel()  # this tells the client to close the form


async def _report_progress(context: Context, call: _Call) -> None:
    while True:
        await anyio.sleep(1)
        state = "waiting for an approval" if call.line.pending else "running"
        await context.session.report_progress(
            round(anyio.current_time() - call.started, 1),
            message=IN_INBOX if call.line.in_inbox else state,
        )


async def serve(server: EscalateServer, elicitor: Elicitor | None, approval_timeout: float) -> None:
    """Serve until stdin ends or a signal arrives.

    `elicitor` is the server's approver, or None if the server has another kind.
    """
    stops = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    caught = [number for number in stops if signal.getsignal(number) is not signal.SIG_IGN]
    received: list[int] = []
    with anyio.open_signal_receiver(*caught) as signals:
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(server.start_session())
            async with stdio_server() as (reading, writing):
                async with anyio.create_task_group() as tasks:

                    async def stop_on_signal() -> None:
                        received.append(await anext(signals))
                        tasks.cancel_scope.cancel()

                    tasks.start_soon(stop_on_signal)
                    shell = _Shell(session, tasks, elicitor, approval_timeout)
                    protocol = Server(
                        "execbroker",
                        version=__version__,
                        on_list_tools=shell.list_tools,
                        on_call_tool=shell.call_tool,
                    )
                    await protocol.run(reading, writing, protocol.create_initialization_options())
                    tasks.cancel_scope.cancel()
                if received:
                    # The SDK's read of stdin cannot be cancelled, so seal the log and die here.
                    try:
                        await stack.aclose()
                    finally:
                        signal.signal(received[0], signal.SIG_DFL)
                        signal.raise_signal(received[0])
