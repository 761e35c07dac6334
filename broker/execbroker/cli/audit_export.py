"""Print an audit log in a format that security tools read."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ..audit import files, reader, to_json
from ..audit.views import ocsf
from ..base.text import printable, say
from ..errors import AuditError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=["ocsf"],
        default="ocsf",
        help=f"ocsf: Process Activity events of OCSF {ocsf.SCHEMA_VERSION}, one a line",
    )
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="default: the latest session's log"
    )


def main(args: argparse.Namespace) -> int:
    path = args.file or files.latest()
    damaged, count = False, 0

    def warn(problem: str) -> None:
        nonlocal damaged
        damaged = True
        say(printable(f"{path}: {problem}"))

    try:
        for event in ocsf.events(reader.records(path, warn), warn):
            sys.stdout.buffer.write(to_json(event) + b"\n")
            count += 1
        sys.stdout.buffer.flush()
    except OSError as error:
        # Or Python would fail again, loudly, when it flushes on the way out.
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 0
        raise AuditError(f"cannot write the output: {error.strerror}") from error
    if damaged:
        warn(f"the log is damaged; events exported from its whole records: {count}")
    return int(damaged)
