"""`execbroker run`: one command, in the sandbox, on this process's own streams."""

from __future__ import annotations

import argparse
import os
import select
import signal
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import anyio
from msgspec.structs import replace

from ..base.tasks import race
from ..base.text import printable, say, say_without_waiting
from ..errors import BrokerError
from ..keeper.job import TIMED_OUT, Job
from ..runtime import launch
from ..runtime.owner import Lease, Owner
from ..setup import Setup
from .main import REFUSED, describe
from .options import add_approval_options, add_server_options, load_setup, seconds
from .stdio.streams import Streams
from .summary import sum_up

PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
PATIENCE = 1.0  # seconds that a reader gets to take the last output of a command that was killed

Start = Callable[[Owner, launch.LaunchSpec], Awaitable[Job]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (-c SCRIPT | -- PROGRAM [ARG…])"
    add_server_options(parser)
    add_approval_options(parser)
    add = parser.add_argument
    add("--timeout", type=seconds, metavar="SECONDS", help="then end it all, and exit 124")
    add("-c", dest="script", metavar="SCRIPT", help="a script for bash")
    add("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if (args.script is None) == (not argv):
        raise BrokerError("run takes either -c SCRIPT or -- PROGRAM [ARG…]")
    return execute(args, argv or args.script, lambda streams: load_setup(args, streams=streams))


def execute(
    args: argparse.Namespace,
    command: str | Sequence[str],
    load: Callable[[Streams], Setup],
    start: Start = launch.start,
) -> int:
    """Run one command in a session of its own, on this process's streams, and give its status."""
    restore_locale()
    with ExitStack() as last_output:
        try:
            with Streams() as streams, _bounded_failure(args.timeout, last_output) as received:
                setup = load(streams)
                status, job, owner = anyio.run(
                    _run, setup, command, start, args, streams, last_output, received
                )
        except BrokenPipeError:
            raise
        except (BrokerError, OSError) as error:
            # It is said here, where `last_output` still limits the wait for a reader.
            say(describe(error) if isinstance(error, OSError) else str(error))
            return REFUSED
        if status and not job.stopped:
            from ..runtime.collect import explanation

            for line in explanation(setup, job, streams.errors()):
                say(line)
        # A script that reads the output of `run` gets that of its command, and no more.
        sum_up(owner, with_tmp=owner.setup.agent is not None or os.isatty(2))
    if streams.terminal is not None:
        streams.terminal.end_likewise()
    return status


@contextmanager
def _bounded_failure(timeout: float | None, last_output: ExitStack) -> Iterator[set[int]]:
    """If the block fails, a timeout or a signal still ends the wait for a reader of the output.

    Yields a set, in which the block notes the signals that it receives.
    """
    began = time.monotonic()
    received: set[int] = set()
    try:
        yield received
    except Exception:
        if received:
            last_output.enter_context(_exit_if_stalled(PATIENCE, REFUSED))
        elif timeout is not None:
            last_output.enter_context(_exit_if_stalled(began + timeout - time.monotonic(), REFUSED))
        raise


@contextmanager
def _exit_if_stalled(seconds: float, status: int) -> Iterator[None]:
    """Exit with `status` if the block is not done after `seconds` and stdout or stderr is full.

    The command may be over while `run` still has output or a message to write. If the reader has
    stopped, that write blocks forever, and no timeout or signal would seem to have worked.
    No cleanup runs at this exit, so enter this only after the session has ended.
    """
    done = threading.Event()

    def watch() -> None:
        while not done.wait(min(max(seconds, PATIENCE), threading.TIMEOUT_MAX)):
            if len(select.select([], [1, 2], [], 0)[1]) < 2:
                os._exit(status)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def not_ignored(numbers: Sequence[signal.Signals]) -> list[signal.Signals]:
    return [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]


def restore_locale() -> None:
    """In the C locale Python sets LC_CTYPE for itself (PEP 538). The command must not get that."""
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        with suppress(OSError), open("/proc/self/environ", "rb") as file:
            given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
            del os.environ["LC_CTYPE"]
            if given:
                os.environb[b"LC_CTYPE"] = given[0].partition(b"=")[2]


async def _run(
    setup: Setup,
    command: str | Sequence[str],
    start: Start,
    args: argparse.Namespace,
    streams: Streams,
    last_output: ExitStack,
    received: set[int],
) -> tuple[int, Job, Owner]:
    cwd = os.getcwd()
    relay = streams.terminal
    wanted = (*PASSED_ON, *relay.SIGNALS) if relay else PASSED_ON
    with anyio.open_signal_receiver(*not_ignored(wanted)) as signals:
        async with Lease(replace(setup, one_call=True)) as owner:
            owner.exit_when_stopped(partial(received.add, signal.SIGTERM))
            named = args.audit and not os.path.isdir(args.audit)
            if named and str(owner.log.path) != os.path.realpath(args.audit):
                actual = printable(str(owner.log.path))
                say_without_waiting(f"that log is taken, so this one is {actual}")
            pty = relay.pty() if relay else None
            spec = launch.LaunchSpec(
                command, cwd, None, streams.fds, args.timeout, explains=False, pty=pty
            )
            job = await start(owner, spec)
            streams.handed_over()
            if relay is None:
                to_job = partial(job.signal, to_group=True)
                status = await race(job.status, partial(_pass_on, signals, to_job, received))
            else:
                relay.follow(job, timed=args.timeout is not None)
                pass_on = partial(_pass_on, signals, relay.on_signal, received)
                status = await race(job.status, pass_on, relay.run)
                relay.drain()
    if job.timed_out or status - 128 in received:
        last_output.enter_context(_exit_if_stalled(PATIENCE, status))
    elif args.timeout is not None:  # without our relay, the command would still be writing
        last_output.enter_context(_exit_if_stalled(args.timeout, TIMED_OUT))
    if job.stopped and relay is not None:
        relay.drain()
        relay.reset_screen()
    if job.failure:
        say(job.failure)
    if job.timed_out:
        say(f"timed out after {args.timeout:g} s")
    return status, job, owner


async def _pass_on(
    signals: AsyncIterator[signal.Signals], send: Callable[[int], None], received: set[int]
) -> int:
    while True:
        received.add(number := await anext(signals))
        send(number)
