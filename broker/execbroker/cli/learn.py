"""`execbroker learn`: the least policy that allows what some sessions did."""

from __future__ import annotations

import argparse
import sys

from ..base.text import printable, say
from ..errors import AuditError
from ..history.log import Log
from ..history.proposal import propose
from ..history.replay import Replay
from ..history.usage import Usage
from ..policy import Policy
from .audit import logs as audit_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    audit_logs.add_choice(parser)
    audit_logs.add_key(parser)
    add = parser.add_argument
    add("--unverified", action="store_true", help="only warn about a log that does not verify")


def main(args: argparse.Namespace) -> int:
    logs, usage, text = list(map(Log, audit_logs.chosen(args))), Usage(), ""
    for log in logs:
        if (finding := log.verify(args.key)).state != "intact":
            problem = printable(f"{log.path} does not verify: {finding.state}: {finding.detail}")
            if not args.unverified:
                raise AuditError(f"{problem}; give its --key, or trust it with --unverified")
            say(problem)
            text += f"# WARNING: {problem}\n"
        usage.add(log)
    text += propose(usage)
    replay = Replay(Policy.parse(text, "the learned rules"))
    changed = sum(change.reached for log in logs for change in replay.changes(log))
    sys.stdout.buffer.write(text.encode())  # a rules file is UTF-8 in every locale
    if changed:
        say(f"these rules change {changed} of the logged verdicts; `execbroker replay` lists them")
    return 0
