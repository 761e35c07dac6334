"""From a connection to a verdict, by the rules about hosts. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from ...base.hostnames import as_address, canonical, port_number
from ...model import Connection, DecidedBy, ExecRequest, Grant, LayerName
from ..called_as import basename, is_own_interpreter, views
from .rules import (
    LOCALHOST,
    WEB_PORTS,
    HostAction,
    HostRule,
    PushRule,
    Range,
    SessionRule,
    allowing,
    as_range,
    is_loopback,
    rule_text,
)


class HostVerdict(Struct, frozen=True, kw_only=True):
    action: HostAction
    rule: str | None = None
    reason: str = ""
    decided_by: DecidedBy = "rule"
    exact: bool = False
    """Whether the host is an address, or a rule names it in full. Only then may it be private."""
    remedy: str | None = None
    """If it is denied for want of a rule, the rule that would allow it."""
    granted: bool = False
    """Whether the hosts of the command's grant are what permits it."""
    layer: LayerName | None = None
    opened: bool = False
    """Whether the connection ends at the broker, which then judges each request on it."""


class _Match(NamedTuple):
    place: int
    rule: HostRule
    exact: bool


class HostIndex:
    """Rules by pattern, so that a connection pays only for those about its host."""

    def __init__(self, rules: Iterable[HostRule]) -> None:
        self._names: dict[str, list[_Match]] = {}
        self._ranges: list[tuple[Range, _Match]] = []
        self.find = lru_cache(maxsize=256)(self._search)
        """The matches for a host, in the order of loading. The caller must not change the list."""
        for place, rule in enumerate(rules):
            for pattern in rule.patterns:
                match = _Match(place, rule, exact=not pattern.startswith("*"))
                if "/" in pattern and (addresses := as_range(pattern)):
                    self._ranges.append((addresses, match))
                else:
                    self._names.setdefault(pattern, []).append(match)

    def _search(self, host: str) -> list[_Match]:
        found: list[_Match] = []
        for each in LOCALHOST if host in LOCALHOST else (host,):
            found += self._names.get(each, ())
            if address := as_address(each):
                found += [match for addresses, match in self._ranges if address in addresses]
            else:
                while each := each.partition(".")[2]:
                    found += self._names.get(f"*.{each}", ())
        return sorted(found, key=lambda match: match.place)


@lru_cache(maxsize=256)
def _granted(hosts: tuple[str, ...]) -> HostIndex:
    return HostIndex(allowing(each, None) for each in hosts)


class Scope:
    """What is being judged, and so which rules about its host count.

    This one is a connection that is passed through, which only plain rules are about.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def restricts(self, rule: HostRule) -> bool:
        return not rule.limited and rule.has_port(self.connection.port)

    def permits(self, rule: HostRule) -> bool:
        return not rule.limited and rule.has_port(self.connection.port)

    def is_by_program_of(self, rule: HostRule) -> bool:
        return _is(rule, self.connection.request)

    def is_restricted_by(self, rule: HostRule) -> bool:
        request = self.connection.request
        return rule.action != "allow" and self.restricts(rule) and _may_be(rule, request)

    def is_permitted_by(self, rule: HostRule) -> bool:
        """A rule that asks permits narrowly, or a false argv[0] could turn a no into a question."""
        return rule.action != "deny" and self.permits(rule) and self.is_by_program_of(rule)


class AnyRequest(Scope):
    """A connection to an opened host. It is denied only if every request on it would be."""

    def permits(self, rule: HostRule) -> bool:
        return rule.has_port(self.connection.port) and rule.reaches(self.connection.host)


class Hosts:
    """A session's rules about hosts. `default` is the verdict of `default_host()`.

    With `has_function`, the application decides what no rule is about, in place of the default.
    """

    def __init__(
        self, rules: Sequence[HostRule], default: HostVerdict | None, *, has_function: bool
    ) -> None:
        self.rules = rules
        self._index = HostIndex(rules)
        self.default = default or HostVerdict(action="deny", decided_by="default")
        self._has_function = has_function
        self.asks = self.default.action == "ask" or any(rule.action == "ask" for rule in rules)
        self.gives = has_function or self.asks or any(rule.action == "allow" for rule in rules)

    def _find(self, host: str, grant: Grant | None) -> list[_Match]:
        found = self._index.find(host)
        return found + _granted(tuple(grant.hosts)).find(host) if grant and grant.hosts else found

    def about(self, host: str) -> list[HostRule]:
        return [match.rule for match in self._index.find(host)]

    def limits_in_full(self, connection: Connection) -> bool:
        """Whether a rule that lets some requests through spells the host's name in full."""
        scope = AnyRequest(connection)
        return any(
            exact and rule.limited and scope.is_permitted_by(rule)
            for _, rule, exact in self._index.find(connection.host)
        )

    def judge(
        self, connection: Connection, grant: Grant | None, *, scope: Scope | None = None
    ) -> HostVerdict | None:
        """The verdict, or None if it is the function's to give. Deny beats ask, and ask allow."""
        host, port, scope = connection.host, connection.port, scope or Scope(connection)
        if canonical(host) != host or port_number(port) != port:
            raise ValueError(f"{host!r} is not in its canonical form")
        found = self._find(host, grant)
        restricting = [rule for _, rule, _ in found if scope.is_restricted_by(rule)]
        for rule in restricting:
            if rule.action == "deny":
                reason = rule.reason or f"it is denied by {rule.source}"
                return HostVerdict(action="deny", rule=rule.source, reason=reason)
        permitting = [match for match in found if scope.is_permitted_by(match.rule)]
        if not permitting:
            return None if self._has_function else self._unmatched(scope, found)
        if answered := [match for match in permitting if isinstance(match.rule, SessionRule)]:
            restricting, permitting = [], answered + permitting
        rule = restricting[0] if restricting else permitting[0].rule
        # A git_push() that asks does so at the refs, and lets the steps before them through.
        lets_through = isinstance(rule, PushRule) and not restricting
        return HostVerdict(
            action="allow" if lets_through else rule.action,
            rule=rule.source,
            reason="" if lets_through else rule.reason,
            exact=any(match.exact for match in permitting),
            granted=permitting[0].rule.source is None,
        )

    def _unmatched(self, scope: Scope, found: list[_Match]) -> HostVerdict:
        default, host = self.default, scope.connection.host
        # A rule with a port has already opened that service of this machine to some requests.
        is_reached = default.action == "ask" and self.limits_in_full(scope.connection)
        if is_reached or self._asks_by_default(host):
            action: HostAction = "ask"
            reason, remedy = default.reason, None
        else:
            action, remedy = "deny", rule_text(host, scope.connection.port)
            reason = (default.action == "deny" and default.reason) or _why_not(scope, found)
        return HostVerdict(
            action=action,
            rule=default.rule if action == default.action else None,
            reason=reason,
            decided_by="default",
            exact=action == "ask" and as_address(host) is not None,
            remedy=remedy,
        )

    def _asks_by_default(self, host: str) -> bool:
        """Of this machine's loopback addresses, only those of `localhost` are asked about."""
        return self.default.action == "ask" and (host == "localhost" or not is_loopback(host))

    def asking(self, connection: Connection, scope: Scope | None = None) -> list[HostRule]:
        """The rules that ask about this connection."""
        scope, rules = scope or Scope(connection), self.about(connection.host)
        return [rule for rule in rules if rule.action == "ask" and scope.is_restricted_by(rule)]

    def names_address(self, address: str, port: int, grant: Grant | None) -> bool:
        rules = [match.rule for match in self._find(canonical(address), grant)]
        actions = {rule.action for rule in rules if _is_whole(rule) and rule.has_port(port)}
        return actions == {"allow"}

    def denies_address(self, address: str, port: int) -> str | None:
        for _, rule, _ in self._index.find(canonical(address)):
            if rule.action == "deny" and _is_whole(rule) and rule.has_port(port):
                return rule.source
        return None

    def ports(self, host: str, grant: Grant | None) -> frozenset[int]:
        rules = [match.rule for match in self._find(host, grant)]
        ports = set(WEB_PORTS if self._has_function or self._asks_by_default(host) else ())
        for rule in rules:
            if rule.reaches(host):
                ports |= rule.ports or WEB_PORTS
        for rule in rules:
            if rule.action == "deny" and _is_whole(rule):
                ports -= rule.ports or set(ports)
        return frozenset(ports)

    def local_ports(self, grant: Grant | None) -> frozenset[int]:
        rules = [match.rule for match in self._find("localhost", grant)]
        return frozenset(port for r in rules if r.reaches("localhost") for port in r.ports or ())

    def addresses(self, grant: Grant | None) -> list[tuple[Range, frozenset[int]]]:
        rules = [*self.rules, *(allowing(each, None) for each in (grant.hosts if grant else ()))]
        found = [
            (addresses, rule.ports or WEB_PORTS)
            for rule in rules
            for pattern in rule.patterns
            if pattern not in LOCALHOST
            and (addresses := as_range(pattern))
            and rule.reaches(str(addresses.network_address))
        ]
        return sorted(found, key=lambda each: -each[0].num_addresses)


def _is_whole(rule: HostRule) -> bool:
    """Whether it is about all that any program sends."""
    return not rule.programs and not rule.limited


def _with_script(request: ExecRequest) -> Iterator[ExecRequest]:
    """The exec and, if it only interprets a `#!/usr/bin/env` script such as npm, that script."""
    yield request
    if request.parent is not None and is_own_interpreter(request):
        yield request.parent


def _is(rule: HostRule, request: ExecRequest | None) -> bool:
    """Whether the program is known to be one of the rule's, by its file and never by argv[0]."""
    if not rule.programs or request is None:
        return not rule.programs
    paths = [path for each in _with_script(request) for path in (each.path, each.program)]
    return not rule.programs.isdisjoint((*paths, *map(basename, paths)))


def _may_be(rule: HostRule, request: ExecRequest | None) -> bool:
    """Whether the program could be one of the rule's. An unknown program could be any."""
    if not rule.programs or request is None:
        return True
    return any(
        not rule.programs.isdisjoint((path, file, basename(file), *called))
        for each in _with_script(request)
        for path, file, called, _ in views(each)
    )


def _why_not(scope: Scope, found: list[_Match]) -> str:
    for _, rule, _ in found:
        if rule.action != "deny" and scope.permits(rule):
            unknown = "" if scope.connection.request else ", and the program is not known"
            return f"{rule.source} is only for {', '.join(sorted(rule.programs))}{unknown}"
    return "no rule allows it"
