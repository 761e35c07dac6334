"""Shell tools for the OpenAI Agents SDK, which enforces no timeout of its own."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import anyio.to_thread

from agents import (
    FunctionTool,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellCommandRequest,
    ShellResult,
    function_tool,
)

from .. import BlockingSession, BrokerError, EscalateServer, EscalationSession

__all__ = ["shell_executor", "shell_function_tool"]

_TIMEOUT = 600.0
_MAX_OUTPUT_LENGTH = 50_000
_GAP = "\n[... left out ...]\n"
_REFUSED = 125

_Session = EscalationSession | BlockingSession


def shell_executor(
    broker: EscalateServer | _Session,
    *,
    timeout: float = _TIMEOUT,
    max_output_length: int = _MAX_OUTPUT_LENGTH,
) -> Callable[[ShellCommandRequest], Awaitable[ShellResult]]:
    """An executor for `ShellTool`. A server gives each call a session of its own.

    The model may lower `timeout` (seconds a command) and `max_output_length` (characters a call).
    """
    shell = _Shell(broker, timeout, max_output_length)

    async def execute(request: ShellCommandRequest) -> ShellResult:
        action = request.data.action
        outputs = await shell.call(action.commands, action.timeout_ms, action.max_output_length)
        return ShellResult(output=outputs)

    return execute


def shell_function_tool(
    broker: EscalateServer | _Session,
    *,
    name: str = "shell",
    timeout: float = _TIMEOUT,
    max_output_length: int = _MAX_OUTPUT_LENGTH,
) -> FunctionTool:
    """As `shell_executor`, for models that have no `ShellTool`."""
    shell = _Shell(broker, timeout, max_output_length)

    async def run(
        command: str, timeout_ms: int | None = None, max_output_length: int | None = None
    ) -> str:
        """Run a bash script in a sandbox. It starts in the workspace, with an empty stdin.

        Args:
            command: The script.
            timeout_ms: Milliseconds until it is killed, or null for the most that is allowed.
            max_output_length: Characters of output to keep, or null for the most that is allowed.
        """
        (output,) = await shell.call([command], timeout_ms, max_output_length)
        end = "timed out" if output.status == "timeout" else f"exit code: {output.exit_code}"
        streams = (("stdout", output.stdout), ("stderr", output.stderr))
        return "\n".join([end, *(f"{label}:\n{text}" for label, text in streams if text)])

    return function_tool(run, name_override=name)


@dataclass(frozen=True)
class _Shell:
    broker: EscalateServer | _Session
    timeout: float
    length: int

    def __post_init__(self) -> None:
        if not isinstance(self.broker, EscalateServer | _Session):
            raise BrokerError(f"expected a server or a session, not {type(self.broker).__name__}")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise BrokerError(f"timeout must be more than 0 seconds, not {self.timeout!r}")
        if not isinstance(self.length, int) or self.length < 0:
            raise BrokerError(f"max_output_length cannot be {self.length!r}")

    async def call(
        self, commands: Sequence[str], timeout_ms: int | None, length: int | None
    ) -> list[ShellCommandOutput]:
        if timeout_ms is not None and timeout_ms < 0:
            return [_refusal(commands[0], f"timeout_ms cannot be {timeout_ms}")]
        # In the SDK, a timeout of 0 means no timeout, and a negative length means 0.
        timeout = min(timeout_ms or math.inf, self.timeout * 1000) / 1000
        length = self.length if length is None else max(0, min(length, self.length))
        if isinstance(self.broker, EscalateServer):
            async with self.broker._session_for_call() as session:  # noqa: SLF001
                return await _run_all(session, commands, timeout, length)
        return await _run_all(self.broker, commands, timeout, length)


async def _run_all(
    session: _Session, commands: Sequence[str], timeout: float, length: int
) -> list[ShellCommandOutput]:
    outputs = []
    for command in commands:
        try:
            outputs.append(await _run(session, command, timeout, length))
        except BrokerError as error:  # raising would lose what the earlier commands wrote
            outputs.append(_refusal(command, str(error)))
            break
        if outputs[-1].status == "timeout":
            break
    # The SDK keeps only the first characters, so a long stdout would hide a denial on stderr.
    share = _share([len(text) for each in outputs for text in (each.stdout, each.stderr)], length)
    for each in outputs:
        each.stdout, each.stderr = _cut(each.stdout, share), _cut(each.stderr, share)
    return outputs


async def _run(session: _Session, command: str, timeout: float, length: int) -> ShellCommandOutput:
    size = 4 * length  # a character is at most four bytes
    if isinstance(session, BlockingSession):
        work = partial(session.exec, command, timeout=timeout, max_output=size)
        result = await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
    else:
        result = await session.exec(command, timeout=timeout, max_output=size)
    hint = f"execbroker: {result.hint}\n" if result.hint else ""
    return ShellCommandOutput(
        command=command,
        stdout=result.stdout.decode(errors="replace"),
        stderr=result.stderr.decode(errors="replace") + hint,
        outcome=ShellCallOutcome("timeout")
        if result.timed_out
        else ShellCallOutcome("exit", result.exit_code),
    )


def _refusal(command: str, cause: str) -> ShellCommandOutput:
    outcome = ShellCallOutcome("exit", _REFUSED)
    return ShellCommandOutput(command=command, stderr=f"execbroker: {cause}\n", outcome=outcome)


def _share(lengths: list[int], room: int) -> int:
    """The most that any one text may keep, if the short ones stay whole and all are to fit."""
    for index, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - index)):
            return share
        room -= length
    return max(lengths, default=0)


def _cut(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    if (kept := length - len(_GAP)) < 2:
        return text[:length]
    return text[: kept // 2] + _GAP + text[-(kept - kept // 2) :]
