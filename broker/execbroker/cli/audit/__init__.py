"""Read and check audit logs."""

from __future__ import annotations

import argparse
import io
import sys

from . import export, listing, report, show, tree, verify

_COMMANDS = {
    "list": (listing, "list the sessions, with what needs attention"),
    "show": (show, "list what a session ran, reached and changed"),
    "tree": (tree, "draw which program started which"),
    "verify": (verify, "check that logs are intact and sealed"),
    "report": (report, "write sessions as one self-contained HTML page"),
    "export": (export, "print logs in a format that other tools read"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(audit_command=module.main)


def main(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # JSON is UTF-8 in every locale; a listing follows the locale and escapes what that lacks.
        encoding = "utf-8" if getattr(args, "json", False) else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    status: int = args.audit_command(args)
    return status
