"""`execbroker agent`: a whole agent in the sandbox, with what its profile gives it."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

from ..agents.kept import Kept
from ..agents.launch import Agent
from ..base import locations
from ..base.text import quote, say
from ..errors import AuditError, BrokerError
from ..keeper.job import TIMED_OUT
from ..sandbox.workspace import find_workspace
from .agent_streams import setup_for
from .options import add_approval_options, add_server_options, seconds
from .run import execute


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] claude|codex|gemini|opencode [ARG…]"
    parser.epilog = "All that follows the agent's name goes to the agent."
    add_server_options(parser)
    add_approval_options(parser)
    add = parser.add_argument
    add("--timeout", type=seconds, metavar="SECONDS", help="then end it all, and exit 124")
    add("--review", action="store_true", help="ask about its kept changes, and do not start it")
    add("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        raise BrokerError("agent takes an agent's name: claude, codex, gemini or opencode")
    agent = Agent(argv[0], argv[1:])
    args.write = [*(args.write or ()), *agent.flags.folders]
    if not args.rules and not any((locations.config_dir() / "rules").glob("*.rules")):
        from .init import initialize

        say("you have no rules yet, so `execbroker init` runs first")
        initialize(say=say)
    workspace = find_workspace(args.workspace)
    root = workspace.root
    if (rest := agent.flags.in_background) is not None:
        from .agent_background import start_in_background

        own = sys.argv[1 : -len(argv)]
        return start_in_background(argv[0], [*own, argv[0], *rest], workspace.folders)
    kept, name, program = Kept(argv[0], root), argv[0], agent.argv[0]
    if args.review:
        from .agent_review import review

        if not kept.names():
            say(f"no change by {name} waits in {quote(root)}")
        return int(bool(kept.names()) and not review(args, name, program, kept.names(), whole=True))
    if any(map(str.isdigit, kept.names())):
        from .agent_review import before_start

        before_start(args, name, program, root)
    status = None
    try:
        status = execute(args, agent.argv, partial(setup_for, agent, args), agent.start)
        return status
    finally:
        for notice in agent.finish():
            say(notice)
        if agent.log is not None:
            _sum_up(agent.log)
        if agent.lasting and (batch := agent.lasting.to_ask):
            from .agent_review import review

            was_ended = status is None or status > 128 or status == TIMED_OUT
            review(args, name, program, [batch], may_wait=not was_ended)


def _sum_up(log: Path) -> None:
    from ..audit.reader import records
    from ..audit.views.recap import recap

    try:
        for line in recap(records(log, say)) if log.is_file() else ():
            say(line)
    except AuditError as error:
        say(str(error))
    say(f"log: {quote(str(log))}")
