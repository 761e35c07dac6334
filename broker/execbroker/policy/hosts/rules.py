"""What a rule about hosts is, and how its patterns are written. No I/O."""

from __future__ import annotations

import ipaddress
import re
from typing import Literal

from msgspec import Struct

from ...base.hostnames import as_address, canonical, join_port, split_port

HostAction = Literal["allow", "ask", "deny"]
Range = ipaddress.IPv4Network | ipaddress.IPv6Network

WEB_PORTS = frozenset({80, 443})
SSH_PORT = 22
LOCALHOST = ("localhost", "127.0.0.1", "::1")
"""A rule for one of these is a rule for all three."""

_WIDEST_RANGE = 7  # This admits fc00::/7, the widest private range.
# Anyone can register a name below these. The list is a check for slips, and is not complete.
_PUBLIC_SUFFIX = r"[^.]+|(?:ac|co|com|edu|go|gov|ne|net|or|org)\.[a-z]{2}"


class HostRule(Struct, frozen=True, kw_only=True, eq=False):
    """One call of `host()` or `network_rule()`, or one host of a flag or a grant."""

    patterns: tuple[str, ...]
    """Each is as `pattern` returns it."""
    source: str | None
    ports: frozenset[int] | None = WEB_PORTS
    """None stands for every port. In a limited rule it leaves out SSH's, which has no requests."""
    action: HostAction = "allow"
    programs: frozenset[str] = frozenset()
    reason: str = ""
    codex: bool = False
    """Unless it denies, such a rule counts only if the settings say so."""
    methods: frozenset[str] | None = None
    paths: tuple[str, ...] | None = None
    """For these two, None stands for any."""

    @property
    def limited(self) -> bool:
        """Whether it is about only some requests. A rule that is not is *plain*."""
        return self.methods is not None or self.paths is not None or self.is_about_git

    @property
    def is_about_git(self) -> bool:
        return isinstance(self, PushRule | RemoteRule)

    def has_port(self, port: int) -> bool:
        if self.ports is None:
            return port != SSH_PORT or not self.limited
        return port in self.ports

    def reaches(self, host: str) -> bool:
        """Whether it can let the sandbox connect there. This machine needs a rule with a port."""
        return self.action != "deny" and (self.ports is not None or not is_loopback(host))


class RegistryRule(HostRule, frozen=True, kw_only=True, eq=False):
    """A part of a call of `registry()`."""


class SessionRule(HostRule, frozen=True, kw_only=True, eq=False):
    """A host of `execbroker allow`. Of requests, it permits only reads that spend no login.

    It stands for a person's yes, so the rules of its own layer do not ask about what it permits.
    """


class PushRule(HostRule, frozen=True, kw_only=True, eq=False):
    """One repository of a call of `git_push()`."""

    repository: str
    """A pattern for its path, with no `.git` and no slash at either end."""
    branches: tuple[str, ...] | None = None


class RemoteRule(HostRule, frozen=True, kw_only=True, eq=False):
    """What `login()` says about one remote of the workspace."""

    scheme: str
    path: str

    def reaches(self, host: str) -> bool:
        """The repository's config chose the host, so it must not lead to this machine or link."""
        address = as_address(host)
        local = address and (address.is_link_local or address.is_unspecified)
        return self.scheme != "ssh" and not (local or is_loopback(host))


def pattern(text: str) -> str:
    """The canonical form of a name, of `*.` and a name, of an address, or of a range."""
    if text.startswith(".") and text.strip("."):
        raise ValueError(f"{text!r} starts with a dot; for the names below it, write '*{text}'")
    if "/" in text:
        return _range(text)
    if "*" not in text:
        return canonical(text)
    if not text.startswith("*.") or "*" in text[1:]:
        raise ValueError(f"{text!r} is no pattern: a wildcard is written as in '*.corp.example'")
    suffix = canonical(text[2:])
    if as_address(suffix) or re.fullmatch(_PUBLIC_SUFFIX, suffix):
        raise ValueError(f"{text!r} is too wide: name a domain after it, as in '*.corp.example'")
    return f"*.{suffix}"


def _range(text: str) -> str:
    try:
        found = ipaddress.ip_network(text, strict=False)
    except ValueError:
        problem = "is no range such as '192.0.2.0/24', and a host cannot have a path"
        raise ValueError(f"{text[:100]!r} {problem}") from None
    first = canonical(text.partition("/")[0])
    if (":" in first) != (found.version == 6):
        raise ValueError(f"{text!r} maps IPv4 addresses: write it as an IPv4 range")
    if first != str(found.network_address):
        raise ValueError(f"{text!r} does not start its range; did you mean '{found}'?")
    return first if found.num_addresses == 1 else str(found)


def as_range(pattern: str) -> Range | None:
    """The addresses that a pattern names, or None if it is about names."""
    return ipaddress.ip_network(pattern) if "/" in pattern or as_address(pattern) else None


def is_loopback(pattern: str) -> bool:
    found = as_range(pattern)
    return found.is_loopback if found else pattern == "localhost"


def require_narrow(pattern: str, *, has_port: bool) -> None:
    """Raise `ValueError` if the pattern is too wide for a rule that allows or asks."""
    found = as_range(pattern)
    if found and found.prefixlen < _WIDEST_RANGE:
        raise ValueError(f"{pattern!r} is too wide: name the range that is needed")
    holds_loopback = found and any(ipaddress.ip_address(at) in found for at in ("127.0.0.1", "::1"))
    if not has_port and (holds_loopback or is_loopback(pattern)):
        raise ValueError(f"{pattern!r} is this machine, so it needs a port")


def allowing(text: str, source: str | None) -> HostRule:
    """The rule that HOST[:PORT] stands for in a flag or a grant."""
    host, port = split_port(text)
    require_narrow(found := pattern(host), has_port=port is not None)
    return HostRule(
        patterns=(found,), ports=frozenset({port}) if port else WEB_PORTS, source=source
    )


def session_rule(text: str, *, reads_only: bool) -> SessionRule:
    """The rule that HOST[:PORT] stands for in `execbroker allow`."""
    plain, methods = allowing(text, None), frozenset({"GET", "HEAD"}) if reads_only else None
    return SessionRule(
        patterns=plain.patterns, ports=plain.ports, methods=methods, source="execbroker allow"
    )


def canonical_entry(text: str) -> str:
    """One spelling for a grant's HOST[:PORT]."""
    return join_port(allowing(text, None).patterns[0], split_port(text)[1])


def rule_text(host: str, port: int) -> str:
    """The line of a rules file that allows this canonical host and port."""
    if port in WEB_PORTS and not is_loopback(host):
        return f'host("{host}")'
    return f'host("{host}", port={port})'
