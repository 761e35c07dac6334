"""What the application gets back from a command."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .model import ExecRequest


@dataclass(frozen=True, slots=True, kw_only=True)
class Denial:
    """Something that a command was refused. It comes from the broker, and never from output."""

    kind: Literal["exec", "connect", "request", "push", "write", "read"]
    target: str
    """A path, HOST:PORT, the METHOD and URL of a request, or the repository of a push."""
    reason: str
    rule: str | None = None
    request: ExecRequest | None = None
    """The exec that was denied, or the program that was refused something, if that is known."""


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
    """If the command failed, a line for each thing that the sandbox refused it."""
    denials: tuple[Denial, ...] = ()
    """Each different refusal at any depth, in order, whether or not the command failed."""
