"""Which hosts are opened and why, and which credentials there are. No value is ever shown."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Iterator

from msgspec.structs import replace

from ...base.hostnames import join_port
from ...credentials.certificates import upstream
from ...credentials.keyring import Keyring
from ...policy.hosts.opened import CredentialRule
from ...policy.hosts.rules import WEB_PORTS, HostRule, PushRule, RemoteRule
from ...setup import Setup
from ..options import load_setup


def _as_in_a_session(args: argparse.Namespace) -> tuple[Setup, Keyring]:
    """The setup once the user's logins have been found. Both checks share it."""
    if not hasattr(args, "discovered"):
        setup = replace(load_setup(args), notify=lambda _: None)
        setup = setup.for_session(isolate=setup.isolates())
        keyring = Keyring(setup, setup.session_writable())
        keyring.discover()
        args.discovered = setup, keyring
    found: tuple[Setup, Keyring] = args.discovered
    return found


def _hosts(rule: HostRule) -> list[str]:
    if rule.ports is None or rule.ports <= WEB_PORTS:
        return list(rule.patterns)
    return [join_port(host, port) for host in rule.patterns for port in sorted(rule.ports)]


def _why(rule: HostRule) -> str:
    if isinstance(rule, CredentialRule):
        return f"for the credential {rule.credential.name}"
    if isinstance(rule, RemoteRule):
        return "as a remote of the workspace"
    what = "pushes" if isinstance(rule, PushRule) else "paths" if rule.paths else "methods"
    return f"to judge {what} ({rule.source})"


def _rows(groups: dict[str, list[str]], row: str) -> Iterator[str]:
    for label, hosts in groups.items():
        text = row.format(label=label, hosts=" ".join(dict.fromkeys(hosts)))
        yield from textwrap.wrap(
            text, 80, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )


def check_hosts(args: argparse.Namespace) -> Iterator[str]:
    setup, _ = _as_in_a_session(args)
    if setup.backend.no_network:
        yield "no host: this sandbox's connections do not go through the broker"
        return
    groups: dict[str, list[str]] = {}
    for rule in setup.policy.opening_rules:
        groups.setdefault(_why(rule), []).extend(_hosts(rule))
    if not groups:
        yield "no host: the broker reads no request"
        return
    yield "\n".join(["the broker judges each request to these:", *_rows(groups, "{hosts} {label}")])
    upstream.distrust(setup.session_writable().folders)
    for path in upstream.passed_over():
        yield (
            f"the broker does not check servers by {path}, which a sandbox can write:\n"
            "if an opened host needs that authority, move the file out of the sandbox's reach"
        )


def check_credentials(args: argparse.Namespace) -> Iterator[str]:
    setup, keyring = _as_in_a_session(args)
    groups: dict[str, list[str]] = {}
    for rule in setup.policy.opening_rules:
        if isinstance(rule, CredentialRule):
            groups.setdefault(rule.credential.name, []).extend(_hosts(rule))
    if not groups:
        yield "the broker holds no credential"
    elif cause := setup.backend.no_network:
        yield from ("", f"commands do not get {', '.join(groups)}, since {cause}")
    else:
        yield "\n".join(["these stay in the broker:", *_rows(groups, "{label}, for {hosts}")])
        missing: list[str] = []
        keyring.tell_missing(missing.append)
        yield from missing
