"""The options that several commands share."""

from __future__ import annotations

import argparse
import math

from ..policy import Policy
from ..server import EscalateServer
from ..settings import GATES, SANDBOXES, SURFACES, Settings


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


def add_rule_options(parser: argparse.ArgumentParser) -> None:
    """All that bears on a verdict, and enough for `make_server`."""
    add = parser.add_argument
    add("--rules", action="append", type=path, metavar="FILE", help="replaces yours; repeatable")
    add("--config", type=path, metavar="FILE", help="a settings file; replaces yours")
    add("--workspace", type=path, metavar="DIR", help="the writable folder (default: this repo)")
    add("--surface", choices=SURFACES, default="cli", help="whose settings apply (default: cli)")
    add("--gate", choices=GATES, help="how execs are caught")
    parser.set_defaults(audit=None, sandbox=None)


def add_server_options(parser: argparse.ArgumentParser, *, audit: bool = True) -> None:
    add_rule_options(parser)
    add = parser.add_argument
    add("--sandbox", choices=SANDBOXES, help="how commands are isolated")
    if audit:
        add("--audit", type=path, metavar="FILE", help="the log (default: in your state folder)")


def load_policy(args: argparse.Namespace) -> Policy:
    return Policy.load(*args.rules) if args.rules else Policy.load_user()


def load_settings(args: argparse.Namespace) -> Settings:
    return Settings.load(args.config) if args.config else Settings.load_user()


def make_server(args: argparse.Namespace, policy: Policy | None = None) -> EscalateServer:
    """`policy` is for a caller that has loaded it already."""
    return EscalateServer(
        load_policy(args) if policy is None else policy,
        workspace=args.workspace,
        audit=args.audit,
        settings=load_settings(args),
        surface=args.surface,
        gate=args.gate,
        sandbox=args.sandbox,
    )
