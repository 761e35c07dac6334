"""Check that logs are intact and sealed."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from ...audit import keys, verifier
from ...audit.chain import Signer
from ...audit.copy import Copy
from ...audit.sources import named_session
from ...audit.views.listing import json_line
from ...base.text import printable
from ...errors import AuditError
from . import logs as audit_logs
from .logs import print_lines, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    audit_logs.add_choice(parser)
    audit_logs.add_key(parser)
    parser.add_argument(
        "--copy",
        action="append",
        type=Path,
        metavar="FILE",
        help="compare with the records in this file of a syslog collector; can be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print each finding as a line of JSON")


def main(args: argparse.Namespace) -> int:
    try:
        logs = audit_logs.chosen(args)
        copy = Copy(args.copy) if args.copy else None
    except AuditError as error:
        warn(str(error))
        return 1
    try:
        # Never a key that lies beside the log: whoever forged the one could supply the other.
        key = keys.read_key(args.key or keys.key_path())
    except AuditError as error:
        warn(f"{error}" if args.key else f"{error}; name the signer's with --key")
        return 1
    states: Counter[str] = Counter()
    findings = _findings(logs, key, copy)
    if copy and args.all and not (args.logs or args.session or args.last):
        findings = chain(findings, _only_in(copy, logs, key))
    for path, finding in findings:
        states[finding.state] += 1
        text = f"{path}: {finding.state}: {finding.detail}"
        if args.json:
            found = {"state": finding.state, "detail": finding.detail, "line": finding.line}
            print_lines([json_line({"log": path, **found})])
        elif finding.state == "missing" and logs == [path]:
            warn(text)  # as for any command whose one input is not there
        else:
            print_lines([printable(text)])
    if states.total() > 1 and not args.json:
        rest = "".join(f"; {n} {state}" for state, n in states.items() if state != "intact")
        print_lines([f"{states['intact']} of {states.total()} logs are intact{rest}"])
    return 0 if states["intact"] == states.total() else 1


_Findings = Iterator[tuple[Path | str, verifier.Finding]]


def _findings(logs: list[Path], key: bytes, copy: Copy | None) -> _Findings:
    for path in logs:
        try:
            finding = verifier.verify(path, key)
            finding = copy.compare(path, finding) if copy else finding
        except AuditError as error:
            finding = verifier.Finding("unreadable", str(error))
        yield path, finding


def _only_in(copy: Copy, logs: list[Path], key: bytes) -> _Findings:
    """The sessions whose logs were deleted together with their lines in the index."""
    named = set(map(named_session, logs))
    for session in copy.others(Signer(key).key_id):
        if session not in named:
            yield session, verifier.Finding("missing", "only the collector has this session")
