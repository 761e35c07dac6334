"""Write a log as one self-contained web page."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..base.text import printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="default: the latest session's log"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.html", help="the page to write"
    )
    parser.add_argument(
        "--key", type=Path, metavar="FILE", help="the key that signed it (default: your own)"
    )


def main(args: argparse.Namespace) -> int:
    from ..audit import files, keys
    from ..audit.views.report import write_report

    log = args.file or files.latest()
    finding = write_report(log, args.output, args.key or keys.key_path())
    if finding is None:
        say(printable(f"{log}: unverified: the report says why"))
    elif finding.state != "intact":
        say(printable(f"{log}: {finding.state}: {finding.detail}"))
    return 0
