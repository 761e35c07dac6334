"""What logs show of each host: on which ports it was reached, and on what terms."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from .log import Connect


@dataclass(slots=True)
class HostUsage:
    connections: int = 0
    _asks: dict[tuple[str, int], bool] = field(default_factory=dict)
    _left_out: dict[tuple[str, int], str] = field(default_factory=dict)

    def add(self, seen: Connect) -> None:
        self.connections += 1
        key = seen.host, seen.port
        if seen.action == "deny":
            self._left_out[key] = seen.approval or "refused"
        elif seen.failed:
            # The address may have been refused, and an exact name could lift that refusal.
            self._left_out[key] = "never reached"
        elif seen.grant is None:  # A grant's hosts stay with the rule that gives the grant.
            self._asks[key] = self._asks.get(key, False) or seen.approval is not None

    def groups(self) -> list[tuple[list[str], tuple[int, ...], bool]]:
        """Hosts that share their ports and whether they ask, with those two."""
        ports: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for (host, port), ask in sorted(self._asks.items()):
            ports[host, ask].append(port)
        hosts: dict[tuple[bool, tuple[int, ...]], list[str]] = defaultdict(list)
        for (host, ask), numbers in ports.items():
            hosts[ask, tuple(numbers)].append(host)
        return [(names, numbers, ask) for (ask, numbers), names in sorted(hosts.items())]

    def left_out(self) -> list[tuple[str, int, str]]:
        """Each host and port that was tried and gets no rule, with the reason."""
        return [(*key, why) for key, why in sorted(self._left_out.items()) if key not in self._asks]
