"""List what a session ran, reached and changed."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator

from ...audit.reader import Record
from ...audit.views import listing, selection
from ...audit.views.context import Context
from . import filters
from . import logs as audit_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    filters.add_arguments(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the session ends")
    parser.add_argument("--json", action="store_true", help="print the records as JSON Lines")


def main(args: argparse.Namespace) -> int:
    wanted, layout = filters.wanted(args), audit_logs.layout(args)

    def render(records: Iterator[Record]) -> Iterable[str]:
        if args.json:
            return map(listing.json_line, selection.select(records, wanted, heading=False))
        chosen = selection.select(Context().follow(records), wanted, heading=True)
        return listing.text_lines(chosen, layout, hold=not args.follow)

    return filters.view(args, render, follow=args.follow)
