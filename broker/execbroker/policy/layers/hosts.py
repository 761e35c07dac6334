"""One verdict on a connection from those of several layers. No I/O.

A connection needs a layer that gives it, and none that denies it. A layer that only lacks a rule
denies nothing. An `ask` opens a host only in a layer that may give, and restricts in any.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...base.hostnames import canonical
from ...model import Connection, Grant, LayerName
from ..hosts.judge import Hosts, HostVerdict, Scope
from ..hosts.rules import HostRule, Range
from .administrator import TIGHTEN, is_administrators


class HostLayer(NamedTuple):
    name: LayerName
    hosts: Hosts
    gives: bool

    def counted(self, grant: Grant | None) -> Grant | None:
        """The grant, if its hosts count as this layer's own rules."""
        if self.name == "administrator":
            return grant if is_administrators(grant) else None
        return grant if self.gives or self.name == "user" else None

    def restriction(
        self, connection: Connection, own: HostVerdict, scope: Scope | None
    ) -> HostVerdict | None:
        """How the layer restricts the connection, given its own verdict."""
        if own.action != "allow" and (
            own.decided_by != "default" or (own.action == "deny" and own.rule)
        ):
            return own
        # Alone, the layer would not open this host. Its questions hold if another layer does.
        for rule in self.hosts.asking(connection, scope):
            return HostVerdict(action="ask", rule=rule.source, reason=rule.reason)
        default = self.hosts.default
        return default if own.decided_by == "default" and default.action == "ask" else None


class LayeredHosts:
    """It answers as `Hosts` does. `layers` has the highest first."""

    def __init__(self, layers: Sequence[HostLayer]) -> None:
        self.layers = layers
        self._user = next(layer for layer in layers if layer.name == "user")
        self._giving = [layer for layer in layers if layer.gives]
        self.asks = any(layer.hosts.asks for layer in layers)
        self.gives = any(layer.hosts.gives for layer in self._giving)

    def judge(
        self,
        connection: Connection,
        grant: Grant | None,
        function: HostVerdict | None = None,
        scope: Scope | None = None,
    ) -> HostVerdict | None:
        """None if the application's function must speak. Then call again with what it said."""
        said = {
            layer: layer.hosts.judge(connection, layer.counted(grant), scope=scope) or function
            for layer in self.layers
        }
        own = {layer: verdict for layer, verdict in said.items() if verdict}
        limits = {
            layer: replace(limit, layer=layer.name)
            for layer, verdict in own.items()
            if (limit := layer.restriction(connection, verdict, scope))
        }
        for limit in limits.values():
            if limit.action == "deny":
                return limit if limit.layer == "user" else replace(limit, remedy=None)
        if len(own) < len(said):
            return None
        gifts = [
            replace(verdict, layer=layer.name)
            for layer, verdict in own.items()
            if layer.gives and verdict.action != "deny"
        ]
        if not gifts:
            if self._user.gives:
                return own[self._user]
            reason = f"no rule of the administrator allows it, and {TIGHTEN}"
            return HostVerdict(
                action="deny", reason=reason, decided_by="default", layer="administrator"
            )
        exact = any(gift.exact for gift in gifts)
        named = [gift for gift in gifts if gift.decided_by != "default"]
        for layer, limit in limits.items():
            # The user's `default_host(ask=True)` is there for the hosts that no rule allows.
            yields = layer.name == "user" or (layer.name == "project" and layer.gives)
            if not (named and yields and limit.decided_by == "default"):
                return replace(limit, exact=exact, granted=(named or gifts)[0].granted)
        return replace((named or gifts)[0], exact=exact)

    def asking(self, connection: Connection) -> list[HostRule]:
        return [rule for layer in self.layers for rule in layer.hosts.asking(connection)]

    def others_asking(self, connection: Connection, scope: Scope | None = None) -> list[LayerName]:
        """The layers besides the user's that would ask about this connection."""
        return [
            layer.name
            for layer in self.layers
            if layer is not self._user
            and (own := layer.hosts.judge(connection, None, scope=scope))
            and layer.restriction(connection, own, scope)
        ]

    def names_address(self, address: str, port: int, grant: Grant | None) -> bool:
        verdict = self.judge(Connection(canonical(address), port), grant)
        return (verdict is None or verdict.action == "allow") and any(
            layer.hosts.names_address(address, port, layer.counted(grant)) for layer in self._giving
        )

    def denies_address(self, address: str, port: int) -> str | None:
        rules = (layer.hosts.denies_address(address, port) for layer in self.layers)
        return next(filter(None, rules), None)

    def ports(self, host: str, grant: Grant | None) -> frozenset[int]:
        found = (layer.hosts.ports(host, layer.counted(grant)) for layer in self._giving)
        return frozenset[int]().union(*found)

    def local_ports(self, grant: Grant | None) -> frozenset[int]:
        found = (layer.hosts.local_ports(layer.counted(grant)) for layer in self._giving)
        return frozenset[int]().union(*found)

    def addresses(self, grant: Grant | None) -> list[tuple[Range, frozenset[int]]]:
        found = [
            each for layer in self._giving for each in layer.hosts.addresses(layer.counted(grant))
        ]
        return sorted(found, key=lambda each: -each[0].num_addresses)
