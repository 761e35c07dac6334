"""`execbroker check`: the verdict that a command would get, and why, without running it."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator

from ..audit import exec_fields, to_json
from ..base.text import printable, say
from ..decision.preview import preview
from ..errors import BrokerError
from ..model import ExecRequest, Grant, Verdict, Where
from ..policy.explanation import Explanation
from ..policy.rules import Rule
from .options import add_rule_options, load_policy, load_setup

_MAX_MISSES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rule_options(parser)
    parser.add_argument("--json", action="store_true", help="print the audit record's fields")
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="-- PROGRAM [ARG…]")


def main(args: argparse.Namespace) -> int:
    # Only the first "--" is ours: a later one is the program's, as in `git checkout -- file`.
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv or not argv[0]:
        raise BrokerError("check needs a program, as in: execbroker check -- git push")
    policy = load_policy(args)
    setup = load_setup(args, policy)
    request, planned = preview(setup, argv, os.getcwd())
    verdict, where = planned.route.verdict, planned.route.where
    if where and setup.sandbox == "none":
        where = "host"
    explanation = policy.explain(request)
    for warning in policy.warnings:
        say(printable(warning))
    if args.json:
        fields = exec_fields(request, verdict, parent=None, where=where)
        fields["ask"] = _asks(verdict)
        fields["matches"] = [rule.source for rule in explanation.matches]
        fields["misses"] = [{"rule": rule.source, "why": why} for rule, why in explanation.misses]
        sys.stdout.buffer.write(to_json(fields) + b"\n")
        return 0
    for label, value in _lines(request, verdict, where, explanation):
        if value:
            line = f"{label:9}{printable(value)}\n"
            # A reason may hold characters that the locale lacks.
            sys.stdout.buffer.write(line.encode(sys.stdout.encoding, "backslashreplace"))
    return 0


def _asks(verdict: Verdict) -> bool:
    return verdict.ask and verdict.action != "deny"


def _lines(
    request: ExecRequest, verdict: Verdict, where: Where | None, explanation: Explanation
) -> Iterator[tuple[str, str]]:
    escalates = verdict.action == "escalate"
    yield "verdict", verdict.action
    if _asks(verdict):
        once = escalates and not verdict.writable and request.writable
        each = " each run, since the sandbox can write the program" if once else " first"
        yield "ask", f"a person must approve{each}"
    yield "where", where or "nowhere"
    if escalates and verdict.grant is not None:
        for part in list(_granted(verdict.grant)) or ["nothing more than the sandbox has"]:
            yield "grant", part
    if escalates and verdict.children is not None:
        yield "children", " ".join(verdict.children) or "none stay with it"
    yield "watch", "" if verdict.watch else "no: what it starts is neither judged nor logged"
    yield "program", request.program
    yield "rule", _decider(verdict)
    yield "reason", verdict.reason
    yield "env", " ".join(verdict.env)
    for rule in explanation.matches:
        if rule.source != verdict.rule:
            yield "also", f"{_label(rule)} matches"
    matched = set(map(id, explanation.matches))
    for rule, why in explanation.misses[:_MAX_MISSES]:
        outcome = "only asks" if id(rule) in matched else "does not match"
        yield "miss", f"{_label(rule)} {outcome}: {why}"
    if (more := len(explanation.misses) - _MAX_MISSES) > 0:
        yield "miss", f"and {more} more, which --json lists"


def _decider(verdict: Verdict) -> str:
    if verdict.decided_by == "floor":
        return "the built-in floor, which no rule lifts"
    if verdict.decided_by == "default" and verdict.rule:
        return f"none matches; the default is at {verdict.rule}"
    return verdict.rule or "none matches"


def _label(rule: Rule) -> str:
    does = "ask" if rule.ask and rule.action == "run" else rule.action + ", ask" * rule.ask
    return f"{rule.source} ({does})"


def _granted(grant: Grant) -> Iterator[str]:
    for name in ("write", "read", "sockets", "secrets"):
        if items := getattr(grant, name):
            yield f"{name} {' '.join(items)}"
    if grant.network:
        yield "network: the host's, local services included"
