"""One verdict on a request or a push, from the rules of every layer. No I/O.

The layers judge a request as they judge a connection, each by those of its rules that match it.
What they allow may still ask: a push whose refs no rule covers, and the use of a login.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ...model import Grant
from ...traffic import Credential, ForgeLogin, HostRequest, RefUpdate
from ..hosts.git_steps import hides_refs
from ..hosts.judge import HostVerdict
from ..hosts.opened import Opened
from ..hosts.reading import BRANCHES, Reading, can_be_covered, readings_of
from ..hosts.remedies import remedy
from ..hosts.rules import HostRule, PushRule, RegistryRule
from .administrator import TIGHTEN
from .hosts import HostLayer, LayeredHosts
from .project import UNTRUSTED

_Found = list[tuple[HostLayer, HostRule]]


class RequestJudge:
    """`layers` has the highest first. Only a rule of the administrator's spares a question about
    one of `administrators`, which are the credentials that his rules declare."""

    def __init__(
        self, layers: Sequence[HostLayer], opened: Opened, administrators: Sequence[Credential]
    ) -> None:
        self._layers, self._hosts = layers, LayeredHosts(layers)
        self._opened, self._administrators = opened, administrators
        self._user_gives = any(layer.gives for layer in layers if layer.name == "user")

    def judge(
        self, request: HostRequest, grant: Grant | None, function: HostVerdict | None = None
    ) -> HostVerdict | None:
        """None if the application's function must speak. Then call again with what it said."""
        try:
            found = readings_of(request)
        except ValueError as error:
            return _refusal(str(error))
        if any(hides_refs(request, each.path) for each in found):
            return _refusal("it could be a push, and its refs were not read")
        said = [self._judge(each, grant, function) for each in found]
        verdicts = [verdict for verdict in said if verdict]
        if len(verdicts) < len(said):
            return None
        verdict = verdicts[0]
        if any(each.action != verdict.action for each in verdicts):
            other = next(n for n, each in enumerate(verdicts) if each.action != verdict.action)
            rules = (each.rule for each in verdicts if each.action != "allow")
            reason = (
                f"a server could read its path as {found[other].path[:200]}, "
                "which the rules judge differently"
            )
            return replace(_refusal(reason), rule=next(rules))
        return verdict if len(self._layers) > 1 else replace(verdict, layer=None)

    def _judge(
        self, reading: Reading, grant: Grant | None, function: HostVerdict | None
    ) -> HostVerdict | None:
        rules = self._rules_about(reading)
        if reading.over_ssh:
            verdict = self._over_ssh(reading, rules)
        elif said := self._hosts.judge(reading.connection, grant, function, reading):
            verdict = said
        else:
            return None
        if verdict.action != "deny":
            exact = verdict.exact or self._is_named_in_full(reading)
            verdict = replace(self._narrowed(reading, rules, verdict), exact=exact)
        if verdict.action == "deny" and reading.refs:
            verdict = _about_refs(reading, rules, verdict)
        if verdict.action == "allow" or not (verdict.decided_by == "default" or verdict.remedy):
            return verdict
        helps = self._user_gives and verdict.layer in (None, "user")
        return replace(verdict, remedy=remedy(reading) if helps else None)

    def _rules_about(self, reading: Reading) -> _Found:
        """Every layer's rules about the request's host."""
        host = reading.connection.host
        return [(layer, rule) for layer in self._layers for rule in layer.hosts.about(host)]

    def _narrowed(self, reading: Reading, rules: _Found, verdict: HostVerdict) -> HostVerdict:
        """What becomes of a request that the rules about hosts allow or ask about."""
        if reading.refs or reading.over_ssh:
            for default in self._binding_defaults(reading, rules):
                if default.action == "deny" or verdict.action == "allow":
                    verdict = default
        if reading.refs:
            is_open = verdict.action == "allow" or (
                verdict.action == "ask" and _is_users_default(verdict)
            )
            return _by_refs(reading, rules, verdict, self._user_gives) if is_open else verdict
        if verdict.action == "allow":
            verdict = self._by_credentials(reading, rules) or verdict
        if verdict.action == "ask" and reading.step and reading.step.kind == "before push":
            # Nobody should be asked about the start of a push that is sure to be denied.
            for layer, rule in rules:
                if isinstance(rule, PushRule) and rule.action == "deny" and reading.shuts(rule):
                    return _by_rule(layer, rule)
        return verdict

    def _over_ssh(self, reading: Reading, rules: _Found) -> HostVerdict:
        restricting = [each for each in rules if reading.is_restricted_by(each[1])]
        for layer, rule in sorted(restricting, key=lambda each: each[1].action != "deny"):
            return _by_rule(layer, rule)
        for layer, rule in rules:
            if layer.gives and reading.vouches(rule):
                return HostVerdict(action="allow", rule=rule.source, layer=layer.name)
        return HostVerdict(action="ask", reason="it uses your SSH key", decided_by="default")

    def _binding_defaults(self, reading: Reading, rules: _Found) -> Iterator[HostVerdict]:
        """The `default_host()` of each layer that the user's rules and answers cannot overrule.

        To name a repository is not to allow every push to it, so such a layer's default is the
        verdict on the refs that its own rules leave out.
        """
        for layer in self._layers:
            default = layer.hosts.default
            yields = reading.over_ssh or (layer.gives and default.action == "ask")
            if not default.rule or layer.name == "user" or (layer.name == "project" and yields):
                continue
            own = [rule for each, rule in rules if each is layer]
            permitting = [rule for rule in own if reading.is_permitted_by(rule)]
            if reading.refs and all(rule.is_about_git for rule in permitting):
                speaks = all(_speaks_of(reading, own, ref) for ref in reading.refs)
            else:
                speaks = bool(permitting)
            if not speaks:
                reason = default.reason or _why_not_covered(reading, own)
                yield replace(default, reason=reason, layer=layer.name)

    def _asking_credentials(self, request: HostRequest) -> list[Credential]:
        """Those that it spends and that ask. So does one that the rules were never told of."""
        known = self._opened.credentials(request.connection.host, request.connection.port)
        return [
            credential
            for name in request.credentials
            for credential in [each for each in known if each.name == name]
            or [ForgeLogin(name, (), ask=True)]
            if credential.ask
        ]

    def _by_credentials(self, reading: Reading, rules: _Found) -> HostVerdict | None:
        if reading.over_ssh or not (asking := self._asking_credentials(reading.request)):
            return None
        allowing = [
            (layer, rule)
            for layer, rule in rules
            if layer.gives and reading.vouches(rule) and reading.is_by_program_of(rule)
        ]
        for credential in asking:
            vouching = {
                layer.name
                for layer, rule in allowing
                if not (isinstance(rule, RegistryRule) and isinstance(credential, ForgeLogin))
            }
            is_his = credential in self._administrators
            if not ("administrator" in vouching if is_his else vouching):
                return HostVerdict(
                    action="ask",
                    rule=credential.source,
                    reason=f"it uses the credential {credential.name}",
                    remedy=remedy(reading),
                    layer="administrator" if is_his else None,
                )
        return None

    def _is_named_in_full(self, reading: Reading) -> bool:
        host, port = reading.connection.host, reading.connection.port
        return self._opened.credential_names_in_full(host, port) or any(
            layer.gives and layer.hosts.limits_in_full(reading.connection) for layer in self._layers
        )

    def askers(
        self, request: HostRequest, credentials: Sequence[str]
    ) -> tuple[list[HostRule], list[str]]:
        """The rules that ask about it, and the layers besides the user's that would."""
        rules: list[HostRule] = []
        others: set[str] = set()
        for reading in readings_of(request):
            found = self._rules_about(reading)
            for layer, rule in found:
                if rule.action == "ask" and reading.is_restricted_by(rule):
                    rules.append(rule)
                    others.add(layer.name)
            if reading.refs or reading.over_ssh:
                others.update(str(each.layer) for each in self._binding_defaults(reading, found))
            if not reading.over_ssh:
                others.update(self._hosts.others_asking(reading.connection, reading))
        if any(each.ask and each.name in credentials for each in self._administrators):
            others.add("administrator")
        return rules, sorted(others - {"user"})


def _refusal(reason: str) -> HostVerdict:
    return HostVerdict(action="deny", reason=reason, decided_by="broker")


def _by_rule(layer: HostLayer, rule: HostRule) -> HostVerdict:
    reason = rule.reason or (f"it is denied by {rule.source}" if rule.action == "deny" else "")
    return HostVerdict(action=rule.action, rule=rule.source, reason=reason, layer=layer.name)


def _is_users_default(verdict: HostVerdict) -> bool:
    return verdict.decided_by == "default" and verdict.layer in (None, "user")


def _speaks_of(reading: Reading, rules: list[HostRule], ref: RefUpdate) -> bool:
    """Whether one of these rules allows that ref of the push, or asks about it."""
    return any(
        reading.covers(rule, ref)
        or (
            isinstance(rule, PushRule) and rule.action == "ask" and reading.restricts_ref(rule, ref)
        )
        for rule in rules
    )


def _by_refs(
    reading: Reading, rules: _Found, verdict: HostVerdict, user_gives: bool
) -> HostVerdict:
    """A push is allowed only if the rules that may give cover each of its refs."""
    giving = [(layer, rule) for layer, rule in rules if layer.gives and reading.vouches(rule)]
    covering = [
        next((each for each in giving if reading.covers(each[1], ref)), None)
        for ref in reading.refs
    ]
    if verdict.action == "allow" and all(covering) and covering[0]:
        return _by_rule(*covering[0])
    allowing = [rule for _, rule in giving if isinstance(rule, PushRule) and rule.action == "allow"]
    reason = _why_not_covered(reading, allowing)
    for layer, rule in rules:
        if not layer.gives and all(reading.covers(rule, ref) for ref in reading.refs):
            reason = f"{rule.source} does not count, since {UNTRUSTED if user_gives else TIGHTEN}"
    return HostVerdict(
        action="ask",
        rule=allowing[0].source if allowing else verdict.rule if verdict.action == "ask" else None,
        reason=reason,
        decided_by="rule" if allowing else "default",
        remedy=remedy(reading),
    )


def _why_not_covered(reading: Reading, rules: Sequence[HostRule]) -> str:
    """git shows this beside each ref that was refused."""
    if not reading.refs:
        return "no rule allows it"
    naming = [
        r for r in rules if isinstance(r, PushRule) and r.action == "allow" and reading.names(r)
    ]
    if not naming:
        return "no git_push rule allows it"
    branches = dict.fromkeys(each for rule in naming for each in rule.branches or "*")
    only = "branches" if "*" in branches else ", ".join(branches)
    if reading.options:
        return f"push only to {only}, and with no push option"
    if any(ref.change == "delete" for ref in reading.refs):
        return f"push only to {only}, and delete nothing"
    return f"push only to {only}" + ", and no tag or other ref" * (
        not all(map(can_be_covered, reading.refs))
    )


def _about_refs(reading: Reading, rules: _Found, denial: HostVerdict) -> HostVerdict:
    """The denial, with the ref that caused it if its rule gives no reason."""
    for _, rule in rules:
        is_cause = rule.source == denial.rule and rule.action == "deny" and not rule.reason
        if is_cause and isinstance(rule, PushRule) and rule.branches:
            for ref in reading.refs:
                if reading.restricts_ref(rule, ref):
                    branch = ref.name.removeprefix(BRANCHES)
                    return replace(denial, reason=f"a push to {branch} is denied by {rule.source}")
    return denial
