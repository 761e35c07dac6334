"""`execbroker allow`: open a folder, a host or a port in a session that is running."""

from __future__ import annotations

import argparse
import os
import re
from urllib.parse import urlsplit

from ..base.hostnames import join_port
from ..base.paths import within
from ..base.text import printable, quote
from ..errors import BrokerError
from ..live import sessions
from ..policy.hosts.rules import is_loopback
from . import options

_RANGE = r"(?:[\d.]+|\[?[\da-fA-F]*:[\da-fA-F:]*:[\da-fA-F]*)/\d+\]?(?::\d+)?"
_SCHEME_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--session", metavar="ID", help="or a prefix (default: this workspace's only live one)"
    )
    for flag, metavar, parse, summary in (
        ("read", "DIR", _path, "let commands read this"),
        ("write", "DIR", _path, "let commands read and write this"),
        ("host", "HOST[:PORT]", _host, "let commands reach this"),
        ("expose", "PORT", _ports, "open this port, or range, of the sandbox at localhost"),
    ):
        parser.add_argument(
            f"--{flag}", action=_Wanted, dest="wanted", type=parse, metavar=metavar, help=summary
        )


class _Wanted(argparse.Action):
    """Keeps every flag with its value, in the order given."""

    def __call__(self, _: object, args: argparse.Namespace, value: object, *__: object) -> None:
        args.wanted = [*(args.wanted or ()), (self.option_strings[0].lstrip("-"), value)]


def _path(text: str) -> str:
    """The session judges the links on the way, so only those before a `..` are resolved."""
    path = os.path.expanduser(options.path(text))
    path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    before, up, after = f"{path}/".rpartition("/../")
    path = os.path.join(os.path.realpath(before + up) if up else "", after)
    return os.path.normpath(f"/{path.lstrip('/')}")  # `normpath` keeps two leading slashes.


def _host(text: str) -> str:
    """A URL stands for its host and port. Its login, path and query go no further."""
    if "/" not in text or re.fullmatch(_RANGE, text):
        return options.allowed_host(text)
    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
        host, port = url.hostname or "", url.port
        if port is None and url.scheme not in _SCHEME_PORTS:
            raise ValueError("this URL names no port")
        if port is None and is_loopback(host):
            port = _SCHEME_PORTS[url.scheme]
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}: give HOST:PORT") from None
    return options.allowed_host(join_port(host, port))


def _ports(text: str) -> str:
    first, *rest = options.ports(text)
    return f"{first}-{rest[-1]}" if rest else str(first)


def _only_session_here() -> sessions.Live:
    live, here = sessions.live(), os.path.realpath(os.getcwd())
    around = [each for each in live if within(here, each.workspace)]
    # A worktree may lie inside another workspace, whose session is then not the one that is meant.
    nearest = max((each.workspace for each in around), key=len, default=None)
    if nearest is not None and _has_own_repository(here, nearest):
        nearest = None
    found = [each for each in around if each.workspace == nearest]
    if len(found) == 1:
        return found[0]
    if not live:
        raise BrokerError("no session is live: give the next one this as a flag, or a setting")
    problem = "several sessions are" if found else "no session is"
    where = quote(nearest or here)
    raise BrokerError(
        f"{problem} live in {where}, so choose one with --session:{sessions.listed(found or live)}"
    )


def _has_own_repository(folder: str, workspace: str) -> bool:
    """Whether a session that began in `folder` would have a workspace below this one."""
    while folder != workspace:
        if os.path.lexists(f"{folder}/.git"):
            return True
        folder = os.path.dirname(folder)
    return False


def main(args: argparse.Namespace) -> int:
    if not args.wanted:
        raise BrokerError(
            "allow takes --read DIR, --write DIR, --host HOST[:PORT] or --expose PORT"
        )
    session = _only_session_here() if args.session is None else sessions.find(args.session)
    heading = [f"Session {session.session} in {quote(session.workspace)}:"]
    for what, target in args.wanted:
        lines = session.ask("allow", what=what, target=target)
        print(*heading, *(f"  {printable(line)}" for line in lines), sep="\n", flush=True)
        heading = []
    return 0
