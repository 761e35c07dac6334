"""The options that several commands share."""

from __future__ import annotations

import argparse
import math

from ..policy import Policy
from ..server import EscalateServer
from ..settings import GATES, SANDBOXES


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
    add = parser.add_argument
    add("--rules", action="append", type=path, metavar="FILE", help="replaces yours; repeatable")
    add("--workspace", type=path, metavar="DIR", help="the writable folder (default: this repo)")


def add_server_options(parser: argparse.ArgumentParser, *, audit: bool = True) -> None:
    add_rule_options(parser)
    add = parser.add_argument
    parser.set_defaults(audit=None)
    if audit:
        add("--audit", type=path, metavar="FILE", help="the log (default: in your state folder)")
    add("--gate", choices=GATES, default="auto", help="how execs are caught")
    add("--sandbox", choices=SANDBOXES, default="auto", help="how commands are isolated")


def load_policy(args: argparse.Namespace) -> Policy:
    return Policy.load(*args.rules) if args.rules else Policy.load_user()


def make_server(args: argparse.Namespace) -> EscalateServer:
    return EscalateServer(
        load_policy(args),
        workspace=args.workspace,
        audit=args.audit,
        gate=args.gate,
        sandbox=args.sandbox,
    )
