"""What `execbroker allow` may open in a session. The command and the hints both ask here."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from ..base.hostnames import as_address
from ..base.text import pasteable
from ..decision.connections import ConnectRuling, Offer
from ..decision.judge import judge_host_at_once, judge_request_at_once
from ..decision.requests import RequestRuling
from ..errors import BrokerError
from ..keeper.places import Places
from ..network.addresses import Kind, classify
from ..policy.hosts.rules import is_loopback
from ..policy.layers.allowed_setup import require_flags_allowed
from ..policy.session_hosts import HostOpening, entry_for
from ..setup import Setup

T = TypeVar("T", ConnectRuling, RequestRuling)

_ORDINARY = (Kind.PUBLIC, Kind.PRIVATE)


class Openings:
    """`session` is None if no other process can reach this session."""

    def __init__(self, setup: Setup, places: Places, session: str | None) -> None:
        self._setup, self._places = setup, places
        # The person at an isolated session is a stranger, with no terminal on this machine.
        self._session = None if setup.isolated else session
        self._latest: tuple[object, str, HostOpening] | None = None

    def host(self, entry: str) -> HostOpening:
        """Raises `BrokerError` with the cause if this HOST[:PORT] cannot be opened."""
        self._require_network()
        policy = self._setup.policy
        # A client may try one host a thousand times. Any change gives the policy new `vars`.
        if (latest := self._latest) and latest[0] is vars(policy) and latest[1] == entry:
            return latest[2]
        state, opening = vars(policy), HostOpening(policy, self._setup.administrator, entry)
        # To name an address lifts the guard, and the sandbox chooses the address in a hint.
        is_elsewhere = as_address(opening.host) and not is_loopback(opening.host)
        if is_elsewhere and (kind := classify(opening.host)) not in _ORDINARY:
            raise BrokerError(f"{entry} is {kind.value}, which only a rule can allow")
        self._latest = state, entry, opening
        return opening

    def require_ports(self, ports: Sequence[int]) -> None:
        self._require_network()
        require_flags_allowed(self._setup.administrator, {"network.expose": tuple(ports)})

    def _require_network(self) -> None:
        if (backend := self._places.backend).no_network:
            raise BrokerError(backend.cannot_enforce_hosts())

    def _command(self, kind: str, target: str) -> str:
        if self._session is None:
            return ""
        # A name from the sandbox must not pass for an option.
        value = f"{'=' if target.startswith('-') else ' '}{pasteable(target)}"
        return f"execbroker allow --session {self._session} --{kind}{value}"

    def for_path(self, access: str, path: str) -> str:
        """The command that opens `path` to "read" or to "write", or "" if none would."""
        known = path if os.path.lexists(path) else ""  # The hint has the user make it first.
        if self._session is None or self._places.cannot_open(known, access == "write"):
            return ""
        return self._command(access, path)

    def for_port(self, port: int) -> str:
        with suppress(BrokerError):
            self.require_ports([port])
            return self._command("expose", str(port))
        return ""

    def offering(self, ruling: T, *, lasts: bool) -> T:
        """A refusal, with what would lift it. `lasts` says whether the session outlives it."""
        connection = (ruling.request if isinstance(ruling, RequestRuling) else ruling).connection
        offer = None
        # The broker also refuses what is malformed or over a limit, and that had no question.
        if ruling.verdict.decided_by != "broker" or ruling.approval:
            with suppress(BrokerError):
                opening = self.host(entry := entry_for(connection))
                if isinstance(ruling, RequestRuling):
                    verdict = judge_request_at_once(opening.policy, ruling.request, None)
                else:
                    verdict = judge_host_at_once(opening.policy, connection, None)
                if verdict and verdict.action == "allow":
                    offer = self._for_host(opening, entry, lasts)
        return replace(ruling, offer=offer)

    def _for_host(self, opening: HostOpening, entry: str, lasts: bool) -> Offer | None:
        if lasts:
            return Offer(command=command) if (command := self._command("host", entry)) else None
        # The flag is a plain rule. It would let uploads through, and yields to a rule that asks.
        asked = any(rule.action == "ask" for rule in self._setup.policy.rules_about(opening.host))
        if opening.reads_only or asked or entry.startswith("-"):
            return None
        return Offer(flag=f"--allow-host {pasteable(entry)}")
