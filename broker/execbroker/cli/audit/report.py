"""Write logs as one self-contained web page."""

from __future__ import annotations

import argparse
from pathlib import Path

from ...audit import keys
from . import logs as audit_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    audit_logs.add_choice(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.html", help="the page to write"
    )
    audit_logs.add_key(parser)


def main(args: argparse.Namespace) -> int:
    from ...audit.views.report.page import write_report  # The rest start sooner without it.

    for each in write_report(audit_logs.chosen(args), args.output, args.key or keys.key_path()):
        if each.state != "intact":
            audit_logs.warn(f"{each.log}: {each.state}: {each.detail}")
    return 0
