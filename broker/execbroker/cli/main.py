"""The table of commands. Only the one that is called gets imported."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from ..errors import BrokerError
from ..version import __version__

REFUSED = 125

COMMANDS = {
    "run": "run a command in the sandbox, with a verdict for every exec",
    "check": "show the verdict that a command would get",
    "audit": "read and verify audit logs",
    "doctor": "show what works on this machine, and how to fix what does not",
    "build-bash": "build the patched shell for the shell gate",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Not argparse's status 2, which could be the command's own."""
        self.exit(REFUSED, f"{self.prog}: {message}\nTry `{self.prog} --help`.\n")


def say(message: str) -> None:
    """A line of execbroker's own on stderr."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"execbroker: {message}\n"))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="execbroker", description="Decide what an AI agent may execute.")
    parser.add_argument("--version", action="version", version=f"execbroker {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f".{name.replace('-', '_')}", __package__)
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    args = parser.parse_args(words or ["--help"])
    try:
        status: int = args.main(args)
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokerError as error:
        say(str(error))
        return REFUSED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits
        return 128 + signal.SIGPIPE
    return status
