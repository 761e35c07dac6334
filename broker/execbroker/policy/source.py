"""One face for every kind of policy: loaded rules, and an application's own function."""

from __future__ import annotations

import copy
import os
from collections.abc import Awaitable, Callable, Iterable

from ..errors import BrokerError
from ..model import Connection, ExecRequest, Grant, LayerName, Verdict
from ..question import Question
from .floor import floor
from .host_rules import Range, allowing
from .hosts import Hosts, HostVerdict
from .layer import Layer
from .policy import Policy, escalated_programs, host_rules, loaded_files
from .rule_key import host_key, rule_key

AnyPolicy = Callable[[ExecRequest], Verdict | Awaitable[Verdict]]
ConnectPolicy = Callable[[Connection], Verdict | Awaitable[Verdict]]

ALLOW_HOST = "--allow-host"
"""What a record gives as the rule, for a host that the flag or `allow_hosts` names."""


class PolicySource:
    """What a session needs to know of its policy. A function reveals less than rules do.

    A reload swaps the rules in place. What must see the same rules across a wait takes `pinned`.
    """

    def __init__(
        self,
        policy: AnyPolicy | None,
        *,
        connect: ConnectPolicy | None = None,
        allow_hosts: Iterable[str] = (),
        codex_rules: bool = False,
    ) -> None:
        self.connect = connect
        """The application's function for the connections that no rule is about."""
        self._codex_rules = codex_rules
        try:
            self._allowed = [allowing(host, ALLOW_HOST) for host in allow_hosts]
        except ValueError as error:
            raise BrokerError(f"cannot allow a host: {error}") from None
        self.gained: tuple[str, ...] = ()
        """The real paths of the files that reloads have read."""
        self._server: PolicySource | None = None
        self.call: AnyPolicy = Policy() if policy is None else policy
        self.layers: dict[LayerName, Layer] = {}
        """The layers that can be reloaded. The user's is absent if it is a function."""
        if type(self.call) is Policy:
            self.layers["user"] = Layer(self.call)
        self._assemble()

    def _assemble(self) -> None:
        if user := self.layers.get("user"):
            self.call = user.policy
        self.rules = self.call if isinstance(self.call, Policy) else None
        # A subclass of Policy may block, so it is treated like any other function.
        plain = self.rules if type(self.call) is Policy else None
        self.decide_at_once: Callable[[ExecRequest], Verdict | None] = plain or floor
        """The verdict, if it takes no waiting. Rules and the floor are pure and quick."""
        rules, default = host_rules(self.rules or Policy(), codex_rules=self._codex_rules)
        self._hosts = Hosts(rules + self._allowed, default, has_function=self.connect is not None)

    def pinned(self) -> PolicySource:
        """The rules as they are now, which no later reload changes."""
        return copy.copy(self)

    def for_session(self) -> PolicySource:
        """A session's own source. What it reloads, the server's later sessions start with."""
        own = self.pinned()
        own._server = self  # noqa: SLF001
        return own

    def with_layer(self, layer: Layer) -> PolicySource:
        other = self.pinned()
        other.layers = self.layers | {layer.name: layer}
        other._assemble()  # noqa: SLF001
        return other

    def swap(self, other: PolicySource, gained: Iterable[str]) -> None:
        """Take on the rules that `with_layer` gave."""
        state = vars(other) | {"gained": tuple(dict.fromkeys((*self.gained, *gained)))}
        # One assignment each, so that another thread never copies a mixture of old and new.
        self.__dict__ = state
        if self._server is not None:
            self._server.__dict__ = state | {"gained": (), "_server": None}

    @property
    def loaded(self) -> list[dict[str, object]]:
        """The files in force, as a `policy` record lists them."""
        return [file for layer in self.layers.values() for file in layer.describe()]

    @property
    def files(self) -> tuple[str, ...]:
        """The rules files that the sandbox must not change.

        A function may consult any `Policy`, so for one this is the files of all that are in use.
        Those may belong to other sessions, so a path that no longer leads to a file is left out.
        """
        if self.rules is not None and type(self.rules) is Policy:
            return self.rules.files
        return tuple(filter(os.path.isfile, loaded_files()))

    @property
    def grants(self) -> tuple[Grant, ...]:
        """The grants that are known beforehand. A function reveals its own only by using them."""
        return self.rules.grants if self.rules else ()

    @property
    def asks(self) -> bool:
        """Whether the policy is known to ask a person about anything."""
        return bool(getattr(self.call, "asks", False)) or self._hosts.asks

    @property
    def escalated_names(self) -> tuple[str, ...]:
        """The programs that rules escalate, as names or absolute paths."""
        return escalated_programs(self.rules) if self.rules else ()

    def key(self, question: Question) -> str:
        """What ties a remembered answer to the rules that asked the question."""
        if question.connection is None:
            return rule_key(self.call, question)
        asking = self._hosts.asking(question.connection)
        return host_key(asking, question, by_function=self.connect is not None)

    @property
    def gives_hosts(self) -> bool:
        """Whether any connection could be allowed, by the session's hosts or a known grant's."""
        return self._hosts.gives or any(grant.hosts for grant in self.grants)

    def judge_host(self, connection: Connection, grant: Grant | None) -> HostVerdict | None:
        """The verdict, or None if `connect` must give it. The host must be canonical."""
        return self._hosts.judge(connection, grant)

    def names_address(self, address: str, port: int, grant: Grant | None) -> bool:
        """Whether rules allow this address itself, for every program and with no question."""
        return self._hosts.names_address(address, port, grant)

    def denies_address(self, address: str, port: int) -> str | None:
        """The rule that denies this address to every program, whichever name leads to it."""
        return self._hosts.denies_address(address, port)

    def local_ports(self, grant: Grant | None) -> frozenset[int]:
        """The ports of `localhost` that a rule allows or asks about."""
        return self._hosts.local_ports(grant)

    def addresses(self, grant: Grant | None) -> list[tuple[Range, frozenset[int]]]:
        """The other addresses that rules allow or ask about, widest first, with their ports."""
        return self._hosts.addresses(grant)

    def may_reach(self, host: str, grant: Grant | None) -> bool:
        """Whether some program could be allowed some port of this canonical host."""
        return self._hosts.may_reach(host, grant)

    def ports(self, host: str, grant: Grant | None) -> frozenset[int]:
        """The ports of this host that could be allowed. Where any could, 80 and 443 stand in."""
        return self._hosts.ports(host, grant)
