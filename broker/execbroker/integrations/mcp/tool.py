"""What the `shell` tool takes and returns. No I/O."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from mcp import types
from msgspec import Meta

from ... import ExecResult
from ...base.text import printable

MAX_OUTPUT = 64 * 1024  # kept small, since all of it goes into a model's context
IN_INBOX = "a question is waiting: the user can answer it with `execbroker approvals`"


class Arguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    command: Annotated[str, Meta(description="A bash script")]
    workdir: Annotated[str, Meta(description="Where it starts, counted from the workspace")] = "."
    timeout_ms: Annotated[
        int, Meta(ge=1, le=2**31 - 1, description="Then it is killed; approvals do not count")
    ] = 600_000

    @classmethod
    def of(cls, given: dict[str, Any] | None) -> Arguments:
        """Models send null for an argument that they mean to leave out."""
        named = {name: value for name, value in (given or {}).items() if value is not None}
        return msgspec.convert(named, cls)


class Outcome(msgspec.Struct, frozen=True):
    exit_code: int
    output: str
    timed_out: bool
    truncated: bool
    hint: str | None


def _schema(kind: type) -> dict[str, Any]:
    """The type's JSON schema, without a `$ref` at the top level, where MCP requires an object."""
    return msgspec.json.schema_components([kind])[1][kind.__name__]


SHELL = types.Tool(
    name="shell",
    description=(
        "Run a bash script in a sandbox that can write the workspace. Returns its status, and "
        "stdout and stderr together. Each call is a new shell with empty stdin; /tmp and "
        "background jobs last between calls. The user's rules may deny a program, run it outside "
        "the sandbox, or ask the user first."
    ),
    input_schema=_schema(Arguments),
    output_schema=_schema(Outcome),
)


def refusal(cause: str) -> types.CallToolResult:
    text = f"execbroker: {printable(cause)}"
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def report(result: ExecResult, *, waiting: bool) -> types.CallToolResult:
    output = result.output.decode(errors="replace")
    outcome = Outcome(result.exit_code, output, result.timed_out, result.truncated, result.hint)
    lines = [f"Exit code: {result.exit_code}{' (timed out)' if result.timed_out else ''}"]
    if result.hint:
        lines.append(f"Hint: {result.hint}")
    if waiting:
        lines.append(f"Note: {IN_INBOX}")
    # The output comes last, so that none of it can pass for a line of ours.
    return types.CallToolResult(
        content=[types.TextContent(text="\n".join([*lines, "Output:", output]))],
        structured_content=msgspec.to_builtins(outcome),
        is_error=result.exit_code != 0,
    )
