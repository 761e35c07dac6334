"""`audit list` and `audit report`: each session's summary, as a line or as part of a web page."""

from __future__ import annotations

import argparse
from pathlib import Path

from ...audit import keys
from ...audit.views import listing, summary
from . import logs as audit_logs


def add_list_arguments(parser: argparse.ArgumentParser) -> None:
    audit_logs.add_choice(parser, every=True)
    audit_logs.add_key(parser)
    audit_logs.add_wide(parser)
    parser.add_argument(
        "--flag",
        action="append",
        choices=[*summary.FLAGS, "any"],
        metavar="NAME",
        help=f"only sessions with this flag: {', '.join(summary.FLAGS)} or any; repeatable",
    )
    parser.add_argument("--json", action="store_true", help="print each session as a line of JSON")


def list_sessions(args: argparse.Namespace) -> int:
    if args.key:
        keys.read_key(args.key)  # a mistyped name is an error, and not a flag on every session
    overview, logs = summary.Overview(args.key or keys.key_path()), audit_logs.chosen(args)
    wanted = set(summary.FLAGS if "any" in (args.flag or ()) else args.flag or ())
    every = (overview.read(log) for log in logs)
    shown = (each for each in every if not wanted or wanted.intersection(each.flags))
    if args.json:
        lines = (listing.json_line(each.to_json()) for each in shown)
        count = audit_logs.print_lines(lines)
    else:
        count = audit_logs.print_lines(summary.table(shown, audit_logs.layout(args)))
    if count == 0:
        audit_logs.warn(f"no session has such a flag, of the {len(logs)} that were searched")
    return 0


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    audit_logs.add_choice(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.html", help="the page to write"
    )
    audit_logs.add_key(parser)


def report(args: argparse.Namespace) -> int:
    from ...audit.views.report.page import write_report  # The rest start sooner without it.

    for each in write_report(audit_logs.chosen(args), args.output, args.key or keys.key_path()):
        if each.state != "intact":
            audit_logs.warn(f"{each.log}: {each.state}: {each.detail}")
    return 0
