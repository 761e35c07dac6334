"""Running a command to its end, and collecting its output."""

from __future__ import annotations

import os
from contextlib import ExitStack
from io import FileIO

from msgspec.structs import replace

from ..base import pipes
from ..base.text import own_line
from ..errors import BrokerError
from ..keeper.job import Job
from ..model import ExecResult
from ..sandbox.hints import sandbox_hint
from ..setup import Setup
from . import launch
from .owner import Owner

MAX_OUTPUT = 1024 * 1024


async def collect(
    owner: Owner,
    spec: launch.LaunchSpec,
    input: bytes = b"",
    max_output: int = MAX_OUTPUT,
    merge_stderr: bool = False,
) -> ExecResult:
    """`EscalationSession.exec` describes the arguments. Standard streams are added to `spec`."""
    if max_output < 0:
        raise BrokerError(f"max_output cannot be {max_output}")
    if not isinstance(input, bytes | bytearray):
        raise BrokerError(f"input must be bytes, not {type(input).__name__}")
    stdout, stderr, both = (pipes.Capped(max_output) for _ in range(3))
    collectors: list[pipes.Collector] = []

    def notify(message: str) -> None:
        for kept in (stdout if merge_stderr else stderr, both):
            kept.add(own_line(message))

    async def end_of_output() -> None:
        for collector in collectors:
            await collector.ended.wait()

    owner.workers.require_open()
    with ExitStack() as theirs:
        if input:
            stdin, feeding = pipes.pipe()
            owner.start(pipes.feed, feeding, input)
        else:
            stdin = FileIO(os.devnull)
        fds = {**spec.fds, 0: theirs.enter_context(stdin).fileno()}
        for number, kept in ((1, stdout), (2, stderr))[: 1 if merge_stderr else 2]:
            reading, writing = pipes.pipe()
            fds[2] = fds[number] = theirs.enter_context(writing).fileno()
            collectors.append(pipes.Collector(reading, kept, both))
            owner.start(collectors[-1].run)
        spec = replace(spec, fds=fds, notify=notify, explains=False, watched_live=False)
        job = await launch.start(owner, spec)
    try:
        status = await job.status(end_of_output)
    except BaseException:
        job.kill()
        raise
    finally:
        for collector in collectors:
            collector.finish()
    if job.failure:
        notify(job.failure)
    lines = explanation(owner.setup, job, bytes(both)) if status else []
    return ExecResult(
        exit_code=status,
        stdout=bytes(stdout),
        stderr=bytes(stderr),
        output=bytes(both),
        timed_out=job.timed_out,
        truncated=both.dropped > 0,
        hint="\n".join(lines) or None,
    )


def explanation(setup: Setup, job: Job, output: bytes) -> list[str]:
    """A line for each thing that a failed command was refused. `output` is the end of its own."""
    is_known = any(each.kind != "exec" for each in job.refusals.all)
    guess = None if is_known else sandbox_hint(output, setup.backend, setup.gate)
    return [*([guess] if guess else []), *job.refusals.explain()]
