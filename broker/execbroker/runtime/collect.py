"""Running a command to its end, and collecting its output."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from io import FileIO
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..base import pipes
from ..base.application_call import ApplicationCall
from ..base.delivery import Delivery
from ..base.ending import KILLED
from ..base.tasks import race
from ..base.text import own_line
from ..errors import BrokerError, ExpiredError
from ..keeper.job import Job
from ..keeper.refusals import Refusal
from ..model import Stream
from ..result import Denial, ExecResult
from ..sandbox.hints import sandbox_hint
from ..setup import Setup
from . import launch
from .owner import Owner

if TYPE_CHECKING:
    from .kept_shell import KeptShell

MAX_OUTPUT = 1024 * 1024
_AHEAD = 64 << 10  # bytes that may wait for `on_output` before the command is made to wait
_AHEAD_AT_END = 4 << 20  # What a command leaves behind has only a moment, so it cannot wait.
_LAST_CALLS = 1  # seconds that `on_output` gets after a cancellation

OnOutput = Callable[[Stream, bytes], object]


class _Output:
    """One command's output: the parts that are kept, and what is on its way to `on_output`."""

    def __init__(self, limit: int, merged: bool) -> None:
        self._streams: tuple[Stream, ...] = ("stdout",) if merged else ("stdout", "stderr")
        self._kept = {"stdout": pipes.Capped(limit), "stderr": pipes.Capped(limit)}
        self._both = pipes.Capped(limit)
        self._collectors: list[pipes.Collector] = []
        self._ahead = _AHEAD
        self.delivery: Delivery[tuple[Stream, bytes]] | None = None

    def _add(self, stream: Stream, data: bytes) -> None:
        self._kept[stream].add(data)
        self._both.add(data)
        if self.delivery is not None:
            self.delivery.put((stream, data), len(data))

    def notify(self, message: str) -> None:
        self._add(self._streams[-1], own_line(message))

    def open(self, owner: Owner, theirs: ExitStack) -> dict[int, int]:
        """The command's stdout and stderr, which `theirs` closes."""
        fds, room = {}, None
        if (delivery := self.delivery) is not None:
            room = partial(delivery.until, lambda: delivery.backlog < self._ahead)
        for number, stream in enumerate(self._streams, 1):
            reading, writing = pipes.pipe()
            fds[2] = fds[number] = theirs.enter_context(writing).fileno()
            self._collectors.append(pipes.Collector(reading, partial(self._add, stream), room=room))
            owner.start(self._collectors[-1].run)
        return fds

    async def follow(self, job: Job) -> int:
        """Collect until the command ends, and return its status."""
        try:
            if self.delivery is not None:
                await race(job.wait, self.delivery.ended.wait)
                if self.delivery.error is not None:
                    raise self.delivery.error
                self._ahead = _AHEAD_AT_END
                self.delivery.wake()
            return await job.status(self._end)
        except BaseException:
            job.kill()
            raise
        finally:
            for collector in self._collectors:
                collector.finish()

    async def _end(self) -> None:
        for collector in self._collectors:
            await collector.ended.wait()

    async def flush(self, patience: float | None = None) -> None:
        if self.delivery is not None:
            self.delivery.close()
            await self.delivery.finish(patience)

    def result(self, setup: Setup, job: Job, status: int) -> ExecResult:
        both = bytes(self._both)
        lines = explanation(setup, job, both) if status else []
        return ExecResult(
            exit_code=status,
            stdout=bytes(self._kept["stdout"]),
            stderr=bytes(self._kept["stderr"]),
            output=both,
            timed_out=job.timed_out,
            truncated=self._both.dropped > 0,
            hint="\n".join(lines) or None,
            denials=tuple(map(_denial, job.tree.refusals.all)),
        )


def _denial(of: Refusal) -> Denial:
    return Denial(
        kind=of.kind, target=of.target, reason=of.reason, rule=of.rule, request=of.request
    )


async def collect(
    owner: Owner,
    spec: launch.LaunchSpec,
    input: bytes = b"",
    max_output: int = MAX_OUTPUT,
    merge_stderr: bool = False,
    on_output: OnOutput | None = None,
    shell: KeptShell | None = None,
) -> ExecResult:
    """`EscalationSession.exec` describes the arguments. Standard streams are added to `spec`."""
    if max_output < 0:
        raise BrokerError(f"max_output cannot be {max_output}")
    if not isinstance(input, bytes | bytearray):
        raise BrokerError(f"input must be bytes, not {type(input).__name__}")
    if on_output is not None and not callable(on_output):
        raise BrokerError(f"on_output must be callable, not {type(on_output).__name__}")
    owner.workers.require_open()
    output = _Output(max_output, merge_stderr)
    if on_output is not None:
        app_call = ApplicationCall(owner.setup.carry)
        output.delivery = Delivery(lambda chunk: app_call.call(on_output, *chunk))
    try:
        with ExitStack() as stack:
            if shell is not None:
                launch.check(spec)
                await owner.places.prepare()
                usual = owner.variables.sandbox
                spec = stack.enter_context(
                    shell.around(spec, owner.scratch.tmpdir, usual, output.notify)
                )
            result = await _run(owner, spec, input, output)
    except BaseException as error:
        await output.flush(None if isinstance(error, Exception) else _LAST_CALLS)
        raise
    await output.flush()
    if output.delivery is not None and output.delivery.error is not None:
        raise output.delivery.error
    return result()


async def _run(
    owner: Owner, spec: launch.LaunchSpec, input: bytes, output: _Output
) -> Callable[[], ExecResult]:
    """The result is made later, so that it has the notices which follow the command."""
    with ExitStack() as theirs:
        if input:
            stdin, feeding = pipes.pipe()
            owner.start(pipes.feed, feeding, input)
        else:
            stdin = FileIO(os.devnull)
        fds = {**spec.fds, 0: theirs.enter_context(stdin).fileno(), **output.open(owner, theirs)}
        spec = replace(spec, fds=fds, notify=output.notify, explains=False, watched_live=False)
        job = await launch.start(owner, spec)
    owner.collected.add(job)
    try:
        status = await output.follow(job)
    except ExpiredError as error:
        error.result = output.result(owner.setup, job, KILLED.status)
        raise
    finally:
        owner.collected.discard(job)
    if job.failure:
        output.notify(job.failure)
    return partial(output.result, owner.setup, job, status)


def explanation(setup: Setup, job: Job, output: bytes) -> list[str]:
    """A line for each thing that a failed command was refused. `output` is the end of its own."""
    if job.tree.refusals.read_output:
        job.tree.refusals.read_output(output)
    is_known = any(each.kind != "exec" for each in job.tree.refusals.all)
    guess = None if is_known else sandbox_hint(output, setup.builtin_backend, setup.gate)
    return [*([guess] if guess else []), *job.tree.refusals.explain()]
