"""The three layers together, and one verdict on an exec from theirs. No I/O.

Any layer can deny or ask. Only a layer that may give can move a command or leave it unwatched.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ...base.text import printable
from ...model import ExecRequest, Grant, LayerName, Verdict
from ...traffic import Remote
from ..called_as import is_own_interpreter
from ..hosts.judge import Hosts
from ..hosts.opened import remote_rules
from ..policy import Policy, draft_of, host_rules
from ..rule_key import rule_key
from .administrator import TIGHTEN, Administrator, as_administrators, is_administrators
from .hosts import HostLayer, LayeredHosts
from .layer import Layer
from .project import UNTRUSTED, Project

if TYPE_CHECKING:
    from ...question import Question

# git's ssh has no sandbox as a rule. With this one it still works, and keeps to `[paths]`.
_CONFINED_SSH = Grant(network=True, read=("~/.ssh",), sockets=("$SSH_AUTH_SOCK",))


class Stack:
    """`user` is None if the user's layer is an application's function."""

    def __init__(
        self,
        administrator: Administrator,
        user: Policy | None,
        user_hosts: Hosts,
        project: Project,
        codex_rules: bool,
        remotes: Sequence[Remote],
    ) -> None:
        self.administrator, self._user, self._project = administrator, user, project
        self._user_gives = not administrator.tightens
        # An application that decides by its own function did not expect a file to give more.
        self._project_gives = self._user_gives and project.is_trusted and type(user) is Policy
        self.giving = [administrator.policy]
        self.giving += [user] if user and self._user_gives else []
        self.giving += [project.policy] if self._project_gives else []

        def hosts(layer: Layer, gives: bool) -> HostLayer:
            rules, default = host_rules(layer.policy, codex_rules=codex_rules)
            rules += remote_rules(draft_of(layer.policy).logins, remotes if gives else ())
            return HostLayer(layer.name, Hosts(rules, default, has_function=False), gives)

        own = HostLayer("user", user_hosts, self._user_gives)
        self.hosts = LayeredHosts(
            [hosts(administrator, True), own, hosts(project, self._project_gives)]
        )

    def ignored_credentials(self) -> list[str]:
        why = TIGHTEN if self.administrator.tightens else UNTRUSTED
        return [
            printable(f"the credential {each.name} ({each.source}) is left out, since {why}")
            for policy in (self._user, self._project.policy)
            if policy and policy not in self.giving
            for each in draft_of(policy).credentials
        ]

    def combine(self, request: ExecRequest, user: Verdict) -> Verdict:
        if user.decided_by == "floor" and user.action == "deny":
            return user
        opinions = [_Opinion("user", user, self._user_gives)]
        if self.administrator.origin.files:
            opinions.insert(0, _Opinion("administrator", self.administrator.policy(request), True))
        if self._project.origin.files:
            opinions.append(_Opinion("project", self._project.policy(request), self._project_gives))
        return _combine(request, opinions, self.administrator)

    def key(self, question: Question) -> str:
        """What the other layers add to an approval's key. It is empty unless one of them asks.

        So an answer to the user's own rule survives their arrival, and never answers for them.
        """
        if question.connection is not None:
            return "".join(f"+{name}" for name in self.hosts.others_asking(question.connection))
        return "".join(
            f"+{layer.name}:{rule_key(layer.policy, question).rpartition('#')[2]}"
            for layer in (self.administrator, self._project)
            if layer.policy(question.request).ask
        )


class _Opinion(NamedTuple):
    """What one layer says by itself."""

    layer: LayerName
    verdict: Verdict
    gives: bool


def _combine(
    request: ExecRequest, opinions: Sequence[_Opinion], administrator: Administrator
) -> Verdict:
    """`opinions` has the highest layer first."""
    if is_own_interpreter(request):
        # No default applies to it. One that stayed here could hide another layer's rule.
        opinions = [each for each in opinions if each.verdict.decided_by != "default"] or opinions

    def first(wanted: Callable[[_Opinion], object]) -> Verdict | None:
        found = next(filter(wanted, opinions), None)
        return found and replace(found.verdict, layer=found.layer)

    if denial := first(lambda each: each.verdict.action == "deny"):
        return denial
    if verdict := first(lambda each: each.gives and _gives(each.verdict)):
        if verdict.layer != "administrator":
            if verdict.reads_git and verdict.grant is None and administrator.restricts_paths:
                verdict = replace(verdict, grant=_CONFINED_SSH)
            if objection := administrator.objection(verdict):
                reason = f"{verdict.rule or 'the policy'} is refused, since {objection}"
                return Verdict(
                    action="deny", reason=reason, decided_by="broker", layer="administrator"
                )
            if verdict.grant and is_administrators(verdict.grant):  # A function can hand one on.
                verdict = replace(verdict, grant=replace(verdict.grant))
        elif (grant := verdict.grant) is not None:
            verdict = replace(verdict, grant=as_administrators(grant))
    elif verdict := first(lambda each: _gives(each.verdict)):
        verdict = _kept(verdict, administrator)
    else:
        verdict = first(lambda each: each.verdict.decided_by != "default")
        verdict = verdict or first(lambda each: each.verdict.rule) or opinions[0].verdict
    if not (asking := first(lambda each: each.verdict.ask)):
        return verdict
    return replace(
        verdict,
        ask=True,
        rule=asking.rule,
        reason=asking.reason or verdict.reason,
        layer=asking.layer,
        decided_by=asking.decided_by if verdict.decided_by == "default" else verdict.decided_by,
    )


def _gives(verdict: Verdict) -> bool:
    return verdict.action == "escalate" or not verdict.watch


def _kept(verdict: Verdict, administrator: Administrator) -> Verdict:
    """The verdict of a layer that may give nothing."""
    outcome = "not escalated" if verdict.action == "escalate" else "still watched"
    why = TIGHTEN if administrator.tightens else UNTRUSTED
    return Verdict(
        action="run",
        reason=f"{outcome}, since {why}",
        rule=verdict.rule,
        decided_by=verdict.decided_by,
        layer="administrator" if administrator.tightens else verdict.layer,
    )
