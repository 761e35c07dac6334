"""The options that several commands share."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any

from ..base.hostnames import port_list
from ..base.text import say_without_waiting
from ..policy import Policy
from ..policy.hosts.rules import canonical_entry
from ..policy.source import PolicySource
from ..sandbox import find_workspace
from ..sandbox.patterns import with_writable
from ..settings import GATES, SANDBOXES, SURFACES, Settings
from ..setup import Setup, make_setup, program_approver, settings_in_force
from .person import Person, announcing_inbox

if TYPE_CHECKING:
    from ..question import Approver
    from .stdio.streams import Streams


def seconds(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def path(text: str) -> str:
    """An empty one is mostly an unset variable, and must not pass for the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def allowed_host(text: str) -> str:
    try:
        return canonical_entry(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def ports(text: str) -> tuple[int, ...]:
    try:
        return port_list([text])
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_rule_options(parser: argparse.ArgumentParser) -> None:
    """All that bears on a verdict, and enough for `load_setup`."""
    add = parser.add_argument
    add("--rules", action="append", type=path, metavar="FILE", help="replaces yours; repeatable")
    add("--config", type=path, metavar="FILE", help="a settings file; replaces yours")
    add("--workspace", type=path, metavar="DIR", help="the writable folder (default: this repo)")
    add("--read", action="append", type=path, metavar="DIR", help="also readable; repeatable")
    add("--write", action="append", type=path, metavar="DIR", help="also writable; repeatable")
    add("--surface", choices=SURFACES, default="cli", help="whose settings apply (default: cli)")
    add("--gate", choices=GATES, help="how execs are caught")
    hosts = "a host that commands may reach; repeatable"
    add("--allow-host", action="append", type=allowed_host, metavar="HOST[:PORT]", help=hosts)
    parser.set_defaults(
        expose=None, audit=None, sandbox=None, approve_with=None, approval_timeout=None
    )


def add_server_options(parser: argparse.ArgumentParser, *, audit: bool = True) -> None:
    add_rule_options(parser)
    add = parser.add_argument
    add("--sandbox", choices=SANDBOXES, help="how commands are isolated")
    exposed = "open this port of the sandbox, or a range such as 3000-3010; repeatable"
    add("--expose", action="extend", type=ports, metavar="PORT", help=exposed)
    if audit:
        add("--audit", type=path, metavar="FILE", help="the log (default: in your state folder)")


def add_approval_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--approve-with", type=path, metavar="PROGRAM", help="it answers questions, not you")
    add("--approval-timeout", type=seconds, metavar="SECONDS", help="then a question is denied")


def load_policy(args: argparse.Namespace) -> Policy:
    return Policy.load(*args.rules) if args.rules else Policy.load_user()


def load_settings(args: argparse.Namespace) -> Settings:
    return Settings.load(args.config) if args.config else Settings.load_user()


def choose_approver(
    args: argparse.Namespace, policy: Policy, settings: Settings, streams: Streams | None = None
) -> Approver | None:
    """The program that is named, else the terminal, else the inbox.

    The terminal needs `streams`, with which the command is kept off it during a question.
    """
    settings = settings_in_force(settings, args.surface)
    if settings.approvals.approve_with and args.approve_with in (
        None,
        settings.approvals.approve_with,
    ):
        return None  # `make_setup` starts from the settings.
    if named := args.approve_with:
        found = find_workspace(args.workspace)
        # `make_setup` gives the notices.
        found = with_writable(found, settings.paths.write, args.write or (), lambda _: None)
        return program_approver(named, PolicySource(policy), found)
    if args.surface == "cron":
        return None
    timeout = args.approval_timeout or settings.approvals.timeout
    return announcing_inbox(timeout) if streams is None else Person(streams, timeout)


def load_setup(args: argparse.Namespace, streams: Streams | None = None) -> Setup:
    policy, settings = load_policy(args), load_settings(args)
    approver = choose_approver(args, policy, settings, streams)
    setup = make_setup(policy, **server_options(args, settings, approver))
    if streams and isinstance(approver, Person) and approver.on_terminal and setup.policy.asks:
        streams.prepare_to_hold()
    return setup


def server_options(
    args: argparse.Namespace, settings: Settings, approver: Approver | None
) -> dict[str, Any]:
    """The keyword arguments of `make_setup` and `EscalateServer`, as the flags give them."""
    return {
        "approver": approver,
        "approval_timeout": args.approval_timeout,
        "workspace": args.workspace,
        "read": args.read or (),
        "write": args.write or (),
        "audit": args.audit,
        "allow_hosts": args.allow_host or (),
        "expose": args.expose or (),
        "settings": settings,
        "surface": args.surface,
        "gate": args.gate,
        "sandbox": args.sandbox,
        "watch_rules": True,
        "on_notice": say_without_waiting,
    }
