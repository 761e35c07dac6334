"""`execbroker check`: the verdict that a command would get, without running it."""

from __future__ import annotations

import argparse
import os
import sys

from ..audit import exec_fields, to_json
from ..errors import BrokerError
from ..runtime.routing import route
from ..server import EscalateServer
from ..text import printable
from .options import add_rule_options, load_policy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rule_options(parser)
    parser.add_argument("--json", action="store_true", help="print the audit record's fields")
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="-- PROGRAM [ARG…]")


def main(args: argparse.Namespace) -> int:
    # Only the first "--" is ours: a later one is the program's, as in `git checkout -- file`.
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv or not argv[0]:
        raise BrokerError("check needs a program, as in: execbroker check -- git push")
    request, verdict = EscalateServer(load_policy(args), workspace=args.workspace).check(
        argv, cwd=os.getcwd()
    )
    verdict, where, _ = route(request, verdict, request.gate)
    if args.json:
        fields = exec_fields(request, verdict, parent=None, where=where)
        sys.stdout.buffer.write(to_json(fields) + b"\n")
        return 0
    for label, value in (
        ("verdict", verdict.action),
        ("where", "nowhere" if verdict.action == "deny" else where),
        ("watch", "" if verdict.watch else "no: what it starts is neither judged nor logged"),
        ("program", request.program),
        ("rule", verdict.rule or "none matches"),
        ("reason", verdict.reason),
        ("env", " ".join(verdict.env)),
    ):
        if value:
            line = f"{label:9}{printable(value)}\n"
            # A reason may hold characters that the locale lacks.
            sys.stdout.buffer.write(line.encode(sys.stdout.encoding, "backslashreplace"))
    return 0
