"""`execbroker check`: the verdict that a command, a connection or a request would get, and why."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from msgspec.structs import replace

from .. import starter
from ..audit import exec_fields, to_json
from ..audit.fields import connection_fields
from ..base.hostnames import host_and_port, join_port
from ..base.text import printable, say
from ..credentials.keyring import Keyring
from ..decision.preview import preview
from ..decision.routing import Route
from ..errors import BrokerError
from ..model import Connection, ExecRequest, Grant, LayerName, Verdict, Where
from ..policy.execs.explanation import Explanation
from ..policy.execs.rules import Rule
from ..policy.hosts.explanation import summary, why_not
from ..policy.hosts.judge import HostVerdict
from ..policy.hosts.rules import HostAction, HostRule
from ..policy.policy import warnings_under
from ..secrets.masking import mask_text
from ..setup import Setup
from ..traffic import HostRequest
from .check_requests import push_from, request_from
from .options import add_rule_options, load_setup

_MAX_MISSES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rule_options(parser)
    parser.add_argument("--json", action="store_true", help="print the audit record's fields")
    about = "judge a connection, by PROGRAM if one is given (default port: 443)"
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--host", metavar="HOST[:PORT]", help=about)
    what.add_argument("--request", metavar="'METHOD URL'", help="judge an HTTP request")
    what.add_argument("--push", metavar="'REPOSITORY REF…'", help="judge a git push")
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="-- PROGRAM [ARG…]")


def main(args: argparse.Namespace) -> int:
    # Only the first "--" is ours: a later one is the program's, as in `git checkout -- file`.
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    about_network = any(each is not None for each in (args.host, args.request, args.push))
    if not (argv or about_network) or argv[:1] == [""]:
        raise BrokerError("check needs a program, as in: execbroker check -- git push")
    setup = load_setup(args)
    layers = [setup.policy.layers[name].policy for name in get_args(LayerName)]
    for each in layers:
        for warning in warnings_under(each, codex_rules=setup.settings.network.codex_rules):
            say(printable(warning))
    if about_network:
        _check_network(setup, args, argv)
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
        _print_json(fields)
        return 0
    _print(_lines(request, verdict, where, explanation))
    return 0


class _Sender(NamedTuple):
    """The program that connects, and the grant that the rules would give it."""

    program: ExecRequest | None = None
    grant: Grant | None = None
    unjudged: HostVerdict | None = None


def _check_network(setup: Setup, args: argparse.Namespace, argv: list[str]) -> None:
    sender = _Sender()
    if argv:
        program, planned = preview(setup, argv, os.getcwd())
        known = program if setup.gate == "trace" else None
        sender = _Sender(known, planned.route.verdict.grant, _unjudged(planned.route))
    keyring = Keyring(setup, setup.session_writable())
    keyring.discover()  # The user's logins and the workspace's remotes open hosts too.
    if args.host is not None:
        _check_host(setup, args.host, sender, as_json=args.json)
        return
    if args.push is None:
        request = request_from(args.request, sender.program)
    else:
        request = push_from(args.push, sender.program)
    if request.scheme != "ssh":
        request = replace(request, credentials=keyring.could_spend(request, sender.grant))
    _check_request(setup, request, sender, as_json=args.json)


def _check_host(setup: Setup, text: str, sender: _Sender, *, as_json: bool) -> None:
    try:
        host, port = host_and_port(text)
    except ValueError as error:
        raise BrokerError(str(error)) from None
    connection = Connection(host, port or 443, sender.program)
    verdict = sender.unjudged or setup.policy.judge_host(connection, sender.grant)
    assert verdict is not None  # The command line has no function to ask.
    if as_json:
        _print_json(_host_fields(connection, verdict))
        return
    _print(_host_lines(connection, verdict, ("host", join_port(host, connection.port))))
    if verdict.opened:
        _print([("opened", "each request is judged: see --request and --push")])
        rules = [r for r in setup.policy.rules_about(host) if r.has_port(connection.port)]
        _print(("requests", f"{rule.source} ({summary(rule)})") for rule in rules)


def _check_request(setup: Setup, request: HostRequest, sender: _Sender, *, as_json: bool) -> None:
    policy, connection = setup.policy, request.connection
    is_read = request.scheme == "ssh" or bool(policy.opens(connection.host, connection.port))

    def judged(request: HostRequest) -> HostVerdict:
        verdict = sender.unjudged
        if verdict is None and request.scheme != "ssh":
            verdict = policy.judge_host(connection, sender.grant)
        if verdict is None or verdict.opened:
            verdict = policy.judge_request(request, sender.grant)
        assert verdict is not None  # The command line has no function to ask.
        return verdict

    verdict, bare = judged(request), judged(replace(request, credentials=()))
    explains = is_read and not sender.unjudged and verdict.decided_by != "broker"
    rules = policy.rules_about(connection.host) if explains else []
    explained = [(rule, why_not(rule, request)) for rule in rules]
    refs = request.push.refs if request.push else ()
    if as_json:
        fields = _host_fields(connection, verdict) | {"opened": is_read}
        fields |= {"method": request.method, "path": mask_text(request.path)}
        fields |= {"credentials": list(request.credentials)}
        fields |= {"refs": [{"name": r.name, "change": r.change} for r in refs]} if refs else {}
        fields["matches"] = [rule.source for rule, why in explained if not why]
        fields["misses"] = [{"rule": rule.source, "why": why} for rule, why in explained if why]
        _print_json(fields)
        return
    subject = "request", f"{request.method} {mask_text(replace(request, query='').url)}"
    if request.push:
        changes = ", ".join(f"{ref.change} {ref.name}" for ref in refs)
        subject = "push", f"{request.push.repository} over {request.scheme.upper()}: {changes}"
    _print(_host_lines(connection, verdict, subject))
    if not is_read and not sender.unjudged:
        _print([("opened", "no: only the connection is judged, and its requests are not read")])
    if request.credentials:
        without = f"; without it, the verdict is {bare.action}" * (bare.action != verdict.action)
        _print([("spends", f"{' or '.join(request.credentials)}, if the client sends it{without}")])
    _print(_other_rules(explained, verdict))


def _other_rules(
    explained: list[tuple[HostRule, str | None]], verdict: HostVerdict
) -> Iterator[tuple[str, str]]:
    """One line for each call, though a call such as registry() makes several rules."""
    shown = {rule.source for rule, why in explained if not why and rule.source == verdict.rule}
    for rule, why in sorted(explained, key=lambda each: each[1] is not None):
        if rule.source not in shown:
            shown.add(rule.source)
            label = f"{rule.source} ({summary(rule)})"
            yield (
                ("miss", f"{label} does not match: {why}") if why else ("also", f"{label} matches")
            )


def _host_fields(connection: Connection, verdict: HostVerdict) -> dict[str, object]:
    fields = connection_fields(connection, verdict.reason)
    fields |= {"action": "deny" if verdict.action == "deny" else "allow"}
    fields |= {"ask": verdict.action == "ask", "rule": verdict.rule}
    fields |= {"decided_by": verdict.decided_by, "remedy": verdict.remedy}
    fields |= {"layer": verdict.layer} if verdict.layer else {}
    return fields | ({"opened": True} if verdict.opened else {})


def _host_lines(
    connection: Connection, verdict: HostVerdict, subject: tuple[str, str]
) -> Iterator[tuple[str, str]]:
    asks = verdict.action == "ask"
    yield "verdict", "deny" if verdict.action == "deny" else "allow"
    yield "ask", "a person must approve first" * asks
    yield subject
    yield "program", connection.request.program if connection.request else ""
    yield "rule", "the command's grant" if verdict.granted and not asks else _decider(verdict)
    yield "layer", verdict.layer or ""
    yield "reason", verdict.reason
    yield "to allow", verdict.remedy or ""


def _print_json(fields: dict[str, object]) -> None:
    sys.stdout.buffer.write(to_json(fields) + b"\n")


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
