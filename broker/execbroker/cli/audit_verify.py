"""Check that logs are intact and sealed."""

from __future__ import annotations

import argparse
from collections import Counter

from ..audit import keys, verifier
from ..audit.views.listing import json_line
from ..base.text import printable
from ..errors import AuditError
from . import audit_logs
from .audit_logs import print_lines, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    audit_logs.add_choice(parser)
    audit_logs.add_key(parser)
    parser.add_argument("--json", action="store_true", help="print each finding as a line of JSON")


def main(args: argparse.Namespace) -> int:
    try:
        logs = audit_logs.chosen(args)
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
    for path in logs:
        try:
            finding = verifier.verify(path, key)
        except AuditError as error:
            finding = verifier.Finding("unreadable", str(error))
        states[finding.state] += 1
        text = f"{path}: {finding.state}: {finding.detail}"
        if args.json:
            found = {"state": finding.state, "detail": finding.detail, "line": finding.line}
            print_lines([json_line({"log": path, **found})])
        elif finding.state == "missing" and len(logs) == 1:
            warn(text)  # as for any command whose one input is not there
        else:
            print_lines([printable(text)])
    if len(logs) > 1 and not args.json:
        rest = "".join(f"; {n} {state}" for state, n in states.items() if state != "intact")
        print_lines([f"{states['intact']} of {len(logs)} logs are intact{rest}"])
    return 0 if states["intact"] == len(logs) else 1
