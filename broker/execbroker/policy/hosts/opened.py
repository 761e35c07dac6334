"""Which hosts are opened, so that the broker judges each request to them. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from ...base.hostnames import canonical, split_port
from ...base.urlpaths import readings
from ...traffic import Credential, Remote
from .judge import HostIndex, Hosts
from .rules import SSH_PORT, HostRule, RemoteRule, pattern


class CredentialRule(HostRule, frozen=True, kw_only=True, eq=False):
    """One host of a credential. It allows nothing."""

    credential: Credential

    @property
    def limited(self) -> bool:
        return True


def credential_rules(credential: Credential) -> Iterator[CredentialRule]:
    """Raises `ValueError` if one of its hosts is no HOST[:PORT]."""
    for entry in credential.hosts:
        host, port = split_port(entry.removeprefix("http://"))
        yield CredentialRule(
            patterns=(pattern(host),),
            ports=frozenset({port}) if port else None,
            source=credential.source or f"the credential {credential.name}",
            credential=credential,
        )


def remote_rules(logins: Mapping[str, str], remotes: Iterable[Remote]) -> list[HostRule]:
    """What a layer's calls of `login()` say about the workspace's remotes."""
    rules: list[HostRule] = []
    for remote in remotes:
        source = (remote.scheme == "ssh" and logins.get("ssh")) or logins.get("git")
        with suppress(ValueError):  # No request with such a host or path could be allowed.
            readings(remote.path)
            rule = RemoteRule(
                patterns=(canonical(remote.host),),
                ports=frozenset({remote.port}),
                source=source,
                scheme=remote.scheme,
                path=remote.path,
            )
            rules += [rule] if source else []
    return rules


class Opened:
    """`layers` has every layer's rules, and `credentials` only those that count."""

    def __init__(self, layers: Sequence[Hosts], credentials: Sequence[Credential]) -> None:
        rules = [rule for hosts in layers for rule in hosts.rules if _opens(rule)]
        rules += [rule for each in credentials for rule in credential_rules(each)]
        self.all, self.any = rules, bool(rules)
        self._index = HostIndex(rules)

    def rules(self, host: str, port: int) -> list[HostRule]:
        """Those that open this canonical host and port."""
        return [
            rule
            for _, rule, _ in (self._index.find(host) if self.any else ())
            if rule.has_port(port) and not (rule.is_about_git and port == SSH_PORT)
        ]

    def credentials(self, host: str, port: int) -> list[Credential]:
        found = self.rules(host, port)
        return [rule.credential for rule in found if isinstance(rule, CredentialRule)]

    def credential_names_in_full(self, host: str, port: int) -> bool:
        return any(
            exact and isinstance(rule, CredentialRule) and rule.has_port(port)
            for _, rule, exact in self._index.find(host)
        )


def _opens(rule: HostRule) -> bool:
    return rule.reaches(rule.patterns[0]) if isinstance(rule, RemoteRule) else rule.limited
