"""Print audit logs in a format that security tools read."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from ...audit import reader, to_json
from ...audit.views import ocsf
from ...errors import AuditError
from . import logs as audit_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=["ocsf"],
        default="ocsf",
        help=f"ocsf: events of OCSF {ocsf.SCHEMA_VERSION}, one a line",
    )
    audit_logs.add_choice(parser)
    parser.set_defaults(json=True)


def main(args: argparse.Namespace) -> int:
    logs, incomplete = audit_logs.chosen(args), set()

    def export(path: Path) -> Iterator[str]:
        def warn(problem: str) -> None:
            incomplete.add(path)
            audit_logs.warn(f"{path}: {problem}")

        count = 0
        try:
            for event in ocsf.events(reader.records(path, warn), warn):
                yield to_json(event).decode()
                count += 1
        except AuditError as error:
            if len(logs) == 1:
                raise
            incomplete.add(path)
            audit_logs.warn(str(error))
            return
        if path in incomplete:
            warn(f"the log is damaged; events exported from its whole records: {count}")

    printed = audit_logs.print_lines(line for path in logs for line in export(path))
    return int(printed is not None and bool(incomplete))
