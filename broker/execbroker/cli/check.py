"""`execbroker check`: the verdict that a command or a connection would get, and why."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from typing import get_args

from .. import starter
from ..audit import exec_fields, to_json
from ..audit.fields import connection_fields
from ..base.hostnames import host_and_port, join_port
from ..base.text import printable, say
from ..decision.preview import preview
from ..decision.routing import Route
from ..errors import BrokerError
from ..model import Connection, ExecRequest, Grant, LayerName, Verdict, Where
from ..policy.execs.explanation import Explanation
from ..policy.execs.rules import Rule
from ..policy.hosts.judge import HostVerdict
from ..policy.hosts.rules import HostAction
from ..policy.policy import warnings_under
from ..setup import Setup
from .options import add_rule_options, load_setup

_MAX_MISSES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rule_options(parser)
    parser.add_argument("--json", action="store_true", help="print the audit record's fields")
    about = "judge a connection, by PROGRAM if one is given (default port: 443)"
    parser.add_argument("--host", metavar="HOST[:PORT]", help=about)
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="-- PROGRAM [ARG…]")


def main(args: argparse.Namespace) -> int:
    # Only the first "--" is ours: a later one is the program's, as in `git checkout -- file`.
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if (not argv and args.host is None) or argv[:1] == [""]:
        raise BrokerError("check needs a program, as in: execbroker check -- git push")
    setup = load_setup(args)
    layers = [setup.policy.layers[name].policy for name in get_args(LayerName)]
    for each in layers:
        for warning in warnings_under(each, codex_rules=setup.settings.network.codex_rules):
            say(printable(warning))
    if args.host is not None:
        _check_host(setup, args.host, argv, as_json=args.json)
        return 0
    request, planned = preview(setup, argv, os.getcwd())
    verdict, where = planned.route.verdict, planned.route.where
    if where and not setup.confines:
        where = "host"
    explained = [each.explain(request) for each in layers]
    explanation = Explanation(
        matches=[rule for each in explained for rule in each.matches],
        misses=[miss for each in explained for miss in each.misses],
    )
    if args.json:
        fields = exec_fields(request, verdict, parent=None, where=where)
        fields["ask"] = _asks(verdict)
        fields["matches"] = [rule.source for rule in explanation.matches]
        fields["misses"] = [{"rule": rule.source, "why": why} for rule, why in explanation.misses]
        sys.stdout.buffer.write(to_json(fields) + b"\n")
        return 0
    _print(_lines(request, verdict, where, explanation))
    return 0


def _check_host(setup: Setup, text: str, argv: list[str], *, as_json: bool) -> None:
    """With `argv`, that program connects, and has the grant that the rules would give it."""
    try:
        host, port = host_and_port(text)
    except ValueError as error:
        raise BrokerError(str(error)) from None
    request, grant, unjudged = None, None, None
    if argv:
        request, planned = preview(setup, argv, os.getcwd())
        grant = planned.route.verdict.grant
        unjudged = _unjudged(planned.route)
    connection = Connection(host, port or 443, request if setup.gate == "trace" else None)
    verdict = unjudged or setup.policy.judge_host(connection, grant)
    assert verdict is not None  # The command line has no function to ask.
    action, asks = "deny" if verdict.action == "deny" else "allow", verdict.action == "ask"
    if as_json:
        fields = connection_fields(connection, verdict.reason)
        fields |= {"action": action, "ask": asks, "rule": verdict.rule}
        fields |= {"decided_by": verdict.decided_by, "remedy": verdict.remedy}
        fields |= {"layer": verdict.layer} if verdict.layer else {}
        sys.stdout.buffer.write(to_json(fields) + b"\n")
        return
    lines = {
        "verdict": action,
        "ask": "a person must approve first" * asks,
        "host": join_port(connection.host, connection.port),
        "program": connection.request.program if connection.request else "",
        "rule": "the command's grant" if verdict.granted and not asks else _decider(verdict),
        "layer": verdict.layer or "",
        "reason": verdict.reason,
        "to allow": verdict.remedy or "",
    }
    _print(lines.items())


def _unjudged(route: Route) -> HostVerdict | None:
    """What becomes of a command's connections, if the rules about hosts have no say in it."""
    verdict = route.verdict
    if route.where is None:
        action: HostAction = "deny"
        reason = "the command itself is denied"
    elif route.where == "host" or (verdict.grant and verdict.grant.network):
        action = "ask" if verdict.ask else "allow"
        reason = "the command has the whole network, so its connections are not judged"
    else:
        return None
    return HostVerdict(
        action=action,
        rule=verdict.rule,
        reason=reason,
        decided_by=verdict.decided_by,
        layer=verdict.layer,
    )


def _print(lines: Iterable[tuple[str, str]]) -> None:
    for label, value in lines:
        if value:
            line = f"{label:9}{printable(value)}\n"
            # A reason may hold characters that the locale lacks.
            sys.stdout.buffer.write(line.encode(sys.stdout.encoding, "backslashreplace"))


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
    yield "layer", verdict.layer or ""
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


def _decider(verdict: Verdict | HostVerdict) -> str:
    if verdict.decided_by == "floor":
        return "the built-in floor, which no rule lifts"
    rule = verdict.rule or ""
    if rule.startswith(f"{starter.LABEL}:"):
        rule += " (`execbroker init --show` prints it)"
    if verdict.decided_by == "default" and rule:
        return f"none matches; the default is at {rule}"
    if verdict.decided_by == "broker" and verdict.layer:
        return "refused, since it would get round the administrator"
    return rule or "none matches"


def _label(rule: Rule) -> str:
    does = "ask" if rule.ask and rule.action == "run" else rule.action + ", ask" * rule.ask
    return f"{rule.source} ({does})"


def _granted(grant: Grant) -> Iterator[str]:
    for name in ("write", "read", "sockets", "secrets", "hosts"):
        if items := getattr(grant, name):
            yield f"{name} {' '.join(items)}"
    if grant.network:
        yield "network: the machine's, local services included"
