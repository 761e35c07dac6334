"""`execbroker agent`: a whole agent in the sandbox, with what its profile gives it."""

from __future__ import annotations

import argparse
from pathlib import Path

from msgspec.structs import replace

from ..agents.launch import Agent
from ..base import locations
from ..base.text import quote, say
from ..errors import AuditError, BrokerError
from .options import add_approval_options, add_server_options, load_setup, seconds
from .run import execute


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] claude|codex|gemini|opencode [ARG…]"
    parser.epilog = "All that follows the agent's name goes to the agent."
    add_server_options(parser)
    add_approval_options(parser)
    add = parser.add_argument
    add("--timeout", type=seconds, metavar="SECONDS", help="then end it all, and exit 124")
    add("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        raise BrokerError("agent takes an agent's name: claude, codex, gemini or opencode")
    agent = Agent(argv[0], argv[1:])
    if not args.rules and not any((locations.config_dir() / "rules").glob("*.rules")):
        from .init import initialize

        say("you have no rules yet, so `execbroker init` runs first")
        initialize(say=say)
    try:
        return execute(
            args,
            agent.argv,
            lambda streams: agent.fit(
                replace(load_setup(args, streams=streams), notify=streams.notify)
            ),
            agent.start,
        )
    finally:
        for notice in agent.finish():
            say(notice)
        if agent.log is not None:
            _sum_up(agent.log)


def _sum_up(log: Path) -> None:
    from ..audit.reader import records
    from ..audit.views.recap import recap

    try:
        for line in recap(records(log, say)) if log.is_file() else ():
            say(line)
    except AuditError as error:
        say(str(error))
    say(f"log: {quote(str(log))}")
