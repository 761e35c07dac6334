"""Measure execbroker beside its peers, and print a Markdown table.

Exits with 1 if a row's work was not really done. A missed figure is only shown in the table.
"""

from __future__ import annotations

import argparse
import compileall
import os
import platform
import sys
import tempfile
from pathlib import Path

import changes
import network_rows
import opened_rows
import rows
import scaling
from harness import Bench, InvalidRun

from execbroker.base.locations import PACKAGE

# Each row, and its rounds unless told otherwise. The slow ones come last.
ROWS = {
    "trace": (rows.trace, 5),
    "shell": (rows.shell, 3),
    "escalate": (rows.escalate, 3),
    "dropin": (rows.dropin, 101),
    "cold": (rows.cold, 21),
    "threads": (scaling.threads, 3),
    "submodules": (scaling.submodules, 3),
    "rules": (rows.rules, 21),
    "download": (network_rows.download, 3),
    "requests": (network_rows.requests, 5),
    "opened-download": (opened_rows.download, 3),
    "opened-requests": (opened_rows.requests, 5),
    "opened-npm": (opened_rows.npm, 5),
    "opened-stream": (opened_rows.stream, 9),
    "unpack": (changes.unpack, 9),
    "edit": (changes.edit, 15),
    "memory": (rows.memory, 1),
    "sessions": (rows.sessions, 1),
    "audit": (rows.audit, 1),
    "build": (rows.build, 5),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} (default: all)")
    parser.add_argument("--rounds", type=int, help="default: what suits each row")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each count of work")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"unknown row {unknown[0]!r}: choose from {', '.join(ROWS)}")
    if (args.rounds is not None and args.rounds < 1) or not 0 < args.scale <= 1000:
        parser.error("--rounds must be 1 or more, and --scale above 0 and at most 1000")
    compileall.compile_dir(PACKAGE, quiet=2)  # as an install does
    print(
        f"Linux {platform.release()}, {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, load {os.getloadavg()[0]:.1f} at the start.\n"
        "\n| Row | Work | Rounds | Result | Must reach | Met | Aim | Beside | Processor time |\n"
        "|---|---|---|---|---|---|---|---|---|",
        flush=True,
    )
    failed = False
    for name in args.rows or ROWS:
        row, usual = ROWS[name]
        rounds = 1 if name == "memory" else args.rounds or usual
        # Not under /tmp, which the sandbox hides.
        with tempfile.TemporaryDirectory(prefix="execbroker-bench-", dir="/var/tmp") as folder:
            try:
                for line in row(Bench(Path(folder).resolve(), args.scale), rounds):
                    met = "yes" if line.met else "**no**"
                    cells = name, line.work, rounds, line.measured, line.must_reach, met
                    rest = line.aim, line.beside, line.processor
                    print("|", " | ".join(map(str, (*cells, *rest))), "|", flush=True)
            except InvalidRun as error:
                print(f"bench: the {name} row is invalid: {error}", file=sys.stderr)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
