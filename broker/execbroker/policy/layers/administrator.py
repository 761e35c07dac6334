"""The administrator's layer: the rules and settings in /etc/execbroker."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ...base import locations
from ...errors import BrokerError
from ...model import Connection, ExecRequest, Grant, LayerName, Verdict
from ...settings import given_keys
from ..hosts.judge import AnyRequest, Hosts
from ..hosts.rules import WEB_PORTS, allowing
from ..loading import files
from ..policy import Policy, draft_of, evaluated, host_rules
from .layer import Layer

TIGHTEN = 'the administrator has set user_rules = "tighten"'

_ANY_PROGRAM = ExecRequest(program="", argv=("",), cwd="")
_issued: dict[Grant, Grant] = {}


class Administrator(Layer):
    """`settings` has only the keys that the file gives, each by its dotted name."""

    name: LayerName = "administrator"

    def __init__(self, policy: Policy, settings: Mapping[str, Any]) -> None:
        super().__init__(policy)
        self.settings = settings
        self.tightens = settings.get("user_rules") == "tighten"
        draft = draft_of(policy)
        default, hosts = draft.default, draft.hosts
        by_default = default is not None and (default.action == "deny" or default.ask)
        self.restricts_execs = by_default or any(rule.restricts for rule in draft.rules)
        self.decides_every_host = draft.default_host is not None
        self.restricts_hosts = self.decides_every_host or any(r.action != "allow" for r in hosts)
        self.restricts_paths = bool(settings.get("paths.protect") or settings.get("paths.hide"))
        self.limits = bool(settings.get("limits.memory") or settings.get("limits.processes"))
        self.asks = policy.asks or any(rule.action == "ask" for rule in hosts)

    @classmethod
    def load(cls, surface: str) -> Administrator:
        """A file that cannot be read is an error. It must not pass for a machine with no policy."""
        rules = _evaluated(files.read_folder(f"{locations.ADMINISTRATOR}/rules"))
        return cls(rules, settings_for(surface))

    def again(self) -> Administrator:
        return Administrator(_evaluated(self.origin.again()), self.settings)

    @property
    def is_empty(self) -> bool:
        return not self.origin.files and not self.settings

    @property
    def binds(self) -> bool:
        """Whether there is anything to get round."""
        return self.restricts_execs or self.restricts_hosts or self.restricts_paths or self.tightens

    @property
    def protected(self) -> tuple[str, ...]:
        return () if self.is_empty else (str(locations.ADMINISTRATOR), *self.policy.files)

    def objection(self, verdict: Verdict) -> str | None:
        """Why a lower layer may not run a command in the way that this verdict says."""
        if not verdict.watch and self.restricts_execs:
            return "watch=False would hide what it starts from the administrator's rules"
        if verdict.action != "escalate":
            return None
        if verdict.grant is not None:
            return self._grant_objection(verdict.grant)
        if self.restricts_hosts or self.restricts_paths:
            what = "rules about hosts" if self.restricts_hosts else "[paths]"
            return f"running it with no sandbox would get round the administrator's {what}"
        return None

    def restricts(self, request: ExecRequest) -> bool:
        """Whether one of its rules denies this exec or asks about it."""
        verdict = self.policy(request)
        return verdict.decided_by == "rule" and (verdict.action == "deny" or verdict.ask)

    def denial_of(self, entry: str) -> str | None:
        """The rule that denies all of this HOST[:PORT], if there is one."""
        rule = allowing(entry, None)
        if "*" in (host := rule.patterns[0]) or "/" in host:
            return None  # Each connection is judged when it is made.
        hosts = Hosts(*host_rules(self.policy, codex_rules=True), has_function=False)
        connections = [Connection(host, port, _ANY_PROGRAM) for port in rule.ports or WEB_PORTS]
        verdicts = [hosts.judge(each, None, scope=AnyRequest(each)) for each in connections]
        rules = [
            verdict.rule if verdict and verdict.action == "deny" else None for verdict in verdicts
        ]
        return rules[0] if all(rules) else None

    def require_grantable(self, grant: Grant, what: str) -> None:
        """Raise `BrokerError` unless something below the administrator may give this grant.

        It is for a grant that no verdict carries, such as an agent profile's. `what` names that.
        The grant's connections are still judged, so the administrator's questions are asked.
        """
        refused = f"{what} is refused, since"
        for entry in grant.hosts:
            if rule := self.denial_of(entry):
                raise BrokerError(f"{refused} the administrator denies {entry} at {rule}")
        if objection := self._grant_objection(grant):
            raise BrokerError(f"{refused} {objection}")

    def _grant_objection(self, grant: Grant) -> str | None:
        if self.tightens and grant != Grant():
            return TIGHTEN
        if grant.network and self.restricts_hosts:
            return "network=True would get round the administrator's rules about hosts"
        return None


def as_administrators(grant: Grant) -> Grant:
    """An equal grant, of which `is_administrators` is true."""
    return _issued.setdefault(grant, dataclasses.replace(grant))


def is_administrators(grant: Grant | None) -> bool:
    """This goes by identity, since a user's rule can give an equal grant to another program."""
    return grant is not None and _issued.get(grant) is grant


def settings_for(surface: str) -> dict[str, Any]:
    return given_keys(path, surface) if (path := config_file()) else {}


def config_file() -> str | None:
    path = f"{locations.ADMINISTRATOR}/config.toml"
    try:
        os.lstat(path)
    except FileNotFoundError:
        # A link to a share that is not mounted is a policy that cannot be read.
        folder = locations.ADMINISTRATOR
        return path if os.path.islink(folder) and not os.path.exists(folder) else None
    except OSError:
        pass  # Reading it names the cause.
    return path


def _evaluated(origin: files.Origin) -> Policy:
    """Its rules are cited by their whole paths, which tells them from a user's of the same name."""
    labelled = tuple(replace(file, label=file.path) for file in origin.files)
    return evaluated(replace(origin, files=labelled))
