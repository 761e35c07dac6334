"""Read and check audit logs."""

from __future__ import annotations

import argparse
import io
import sys

from . import export, recaps, records, summaries, verify

_COMMANDS = {
    "list": (summaries.add_list_arguments, summaries.list_sessions, "list and flag the sessions"),
    "summary": (recaps.add_arguments, recaps.main, "say what each recent session did"),
    "show": (records.add_show_arguments, records.show, "list what ran, connected and changed"),
    "tree": (records.add_filters, records.draw_tree, "draw which program started which"),
    "verify": (verify.add_arguments, verify.main, "check that logs are intact and sealed"),
    "report": (summaries.add_report_arguments, summaries.report, "write sessions as an HTML page"),
    "export": (export.add_arguments, export.main, "print logs in a format that other tools read"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (add_options, run, summary) in _COMMANDS.items():
        command = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_options(command)
        command.set_defaults(audit_command=run)


def main(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # JSON is UTF-8 in every locale; a listing follows the locale and escapes what that lacks.
        encoding = "utf-8" if getattr(args, "json", False) else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    status: int = args.audit_command(args)
    return status
