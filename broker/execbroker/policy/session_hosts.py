"""What `execbroker allow --host` would add to a session's rules, and what would follow. No I/O."""

from __future__ import annotations

from ..base.hostnames import join_port
from ..errors import BrokerError
from ..model import Connection, ExecRequest
from .hosts.judge import HostVerdict
from .hosts.rules import WEB_PORTS, HostRule, SessionRule, allowing, is_loopback, session_rule
from .layers.administrator import Administrator
from .layers.allowed_setup import require_flags_allowed
from .source import PolicySource

_ANY_PROGRAM = ExecRequest(program="", argv=("",), cwd="")


class HostOpening:
    """Raises `BrokerError` if the administrator forbids this HOST[:PORT], or a rule denies it."""

    def __init__(self, policy: PolicySource, administrator: Administrator, entry: str) -> None:
        try:
            plain = allowing(entry, None)
        except ValueError as error:
            raise BrokerError(f"cannot allow a host: {error}") from None
        require_flags_allowed(administrator, {}, (entry,))
        self.host = plain.patterns[0].replace("*", "_").partition("/")[0]
        """The host itself, or one that stands for a wildcard's or a range's."""
        self._ports = sorted(plain.ports or WEB_PORTS)
        self.reads_only = any(policy.opens(self.host, port) for port in self._ports)
        """Whether rules or a login limit the requests to it. Then only downloads are added."""
        self.rule = session_rule(entry, reads_only=self.reads_only)
        self.policy = policy.with_host(self.rule)
        verdicts = self._verdicts()
        if all(verdict.action == "deny" for verdict in verdicts):
            reason, rule = verdicts[0].reason, verdicts[0].rule
            cited = f" (rule {rule})" if rule and rule not in reason else ""
            raise BrokerError(f"{entry} stays closed: {reason}{cited}")

    def _verdicts(self) -> list[HostVerdict]:
        connections = (Connection(self.host, port, _ANY_PROGRAM) for port in self._ports)
        return list(filter(None, (self.policy.judge_host(each, None) for each in connections)))

    def covers(self, host: str, port: int) -> bool:
        """Whether it is about this canonical host and port, and leaves no question about them."""
        verdict = self.policy.judge_host(Connection(host, port, _ANY_PROGRAM), None)
        is_named = self.rule.has_port(port) and self.rule in self.policy.rules_about(host)
        return is_named and verdict is not None and verdict.action == "allow"

    def remaining(self) -> list[str]:
        """A sentence for each rule that still denies a part of what was named, or asks about it."""
        denying = [each for each in self.policy.rules_about(self.host) if self._denies(each)]
        found = [f"{rule.source} still denies some of it." for rule in denying]
        found += (f"{v.rule} still asks about it." for v in self._verdicts() if v.action == "ask")
        return list(dict.fromkeys(found))

    def _denies(self, rule: HostRule) -> bool:
        return rule.action == "deny" and any(map(rule.has_port, self._ports))


def entry_for(connection: Connection) -> str:
    """The shortest HOST[:PORT] that covers a connection."""
    host, port = connection.host, connection.port
    return join_port(host, None if port in WEB_PORTS and not is_loopback(host) else port)


def as_written(rule: SessionRule) -> str:
    """The line of a rules file that does the same for every session."""
    ports = rule.ports or WEB_PORTS
    port = "" if ports == WEB_PORTS else f", port={min(ports)}"
    methods = ', methods=["GET", "HEAD"]' if rule.limited else ""
    return f'host("{rule.patterns[0]}"{port}{methods})'
