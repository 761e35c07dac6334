"""The table of commands. Only the one that is called gets imported."""

from __future__ import annotations

import argparse
import atexit
import fcntl
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..base import import_path
from ..base.rlimits import raise_descriptor_limit
from ..base.text import printable, say
from ..base.users_commands import USERS_COMMANDS, is_below_a_keeper, only_for_the_user
from ..errors import BrokerError
from ..version import __version__

REFUSED = 125

COMMANDS = {
    "agent": "run Claude Code, Codex, Gemini CLI or opencode, whole, in the sandbox",
    "run": "run a command in the sandbox, with a verdict for every exec",
    "mcp": "serve a sandboxed shell tool to an MCP client, on stdin and stdout",
    "serve": "keep a session warm for execbroker-bash, or start an agent that uses it",
    "status": "show each live session: its command, ports and questions",
    "stop": "end a live session",
    "check": "show the verdict that a command would get",
    "approvals": "answer open questions; list and revoke remembered approvals",
    "allow": "open a folder, a host or a port in a running session",
    "trust": "show the project's rules, and let them give access",
    "audit": "read and verify audit logs",
    "changes": "list the files that a session changed, by command",
    "undo": "take back a command's changes to the workspace",
    "clean": "show what execbroker holds on disk, and free what is safe to free",
    "learn": "print the least policy that allows what some logs show",
    "replay": "list the logged verdicts that new rules would change",
    "init": "write commented settings and a starter policy into your config folder",
    "doctor": "show what works on this machine, and how to fix what does not",
    "build-bash": "build the patched shell for the shell gate",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Not argparse's status 2, which could be the command's own."""
        self.exit(REFUSED, f"{self.prog}: {printable(message)}\nTry `{self.prog} --help`.\n")


def describe(error: OSError) -> str:
    """A failure of the system that no command foresaw, such as a full disk under stdout."""
    cause = error.strerror or str(error)
    if error.filename is not None:
        return printable(f"{error.filename}: {cause}")
    try:
        os.getcwd()
    except FileNotFoundError:
        return "the current folder has been deleted"
    return printable(cause)


def _prepare_stdout() -> None:
    if sys.stdout is None:
        # It is closed. Writes to this one fail as they should, and number 1 stays free for `run`.
        null = os.open(os.devnull, os.O_RDONLY)
        sys.stdout = os.fdopen(fcntl.fcntl(null, fcntl.F_DUPFD_CLOEXEC, 3), "w")
        os.close(null)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII


def _flush_or_drop_stdout() -> None:
    """Or Python would fail again, loudly, when it flushes on the way out."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv`, the process is taken to be execbroker's own, and to end after this."""
    if argv is not None:
        return _run(_parser(argv), argv)
    import_path.trim()
    raise_descriptor_limit()
    words = sys.argv[1:]
    ending: list[int] = []
    gc.disable()  # imports make many objects and almost no garbage
    if words[:1] == ["run"]:
        # Registered first, so called last: all that it skips is the freeing of memory.
        atexit.register(lambda: ending and os._exit(ending[0]))
    parser = _parser(words)
    gc.freeze()
    gc.set_threshold(50_000)  # A start makes most of that many objects more, and keeps them.
    gc.enable()
    ending.append(_run(parser, words))
    return ending[0]


def _parser(words: Sequence[str]) -> _Parser:
    parser = _Parser(prog="execbroker", description="Decide what an AI agent may execute.")
    parser.add_argument("--version", action="version", version=f"execbroker {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    called = [name for name in words[:1] if name in COMMANDS]
    for name in called or COMMANDS:  # the rest are only for help and errors
        summary = COMMANDS[name]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if called:
            module = importlib.import_module(f".{name.replace('-', '_')}", __package__)
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    return parser


def _run(parser: _Parser, words: Sequence[str]) -> int:
    _prepare_stdout()
    try:
        if not USERS_COMMANDS.isdisjoint(words[:1]) and is_below_a_keeper():
            raise BrokerError(only_for_the_user(words[0]))
        args = parser.parse_args(words or ["--help"])
        status: int = args.main(args)
        sys.stdout.flush()
    except BrokerError as error:
        say(str(error))
        return REFUSED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        say(describe(error))
        return REFUSED
    finally:
        _flush_or_drop_stdout()
    return status
