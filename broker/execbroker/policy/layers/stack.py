"""The three layers together, and which of them may give access."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...model import ExecRequest, Grant, Verdict
from ..hosts.judge import Hosts
from ..policy import Policy, host_rules
from ..rule_key import rule_key
from .administrator import Administrator
from .allowed_setup import denial_of
from .execs import Opinion, combine
from .hosts import HostLayer, LayeredHosts
from .layer import Layer
from .project import Project

if TYPE_CHECKING:
    from ...question import Question


class Stack:
    """`user` is None if the user's layer is an application's function."""

    def __init__(
        self,
        administrator: Administrator,
        user: Policy | None,
        user_hosts: Hosts,
        project: Project,
        codex_rules: bool,
    ) -> None:
        self._administrator, self._project = administrator, project
        self._user_gives = not administrator.tightens
        # An application that decides by its own function did not expect a file to give more.
        self._project_gives = self._user_gives and project.is_trusted and type(user) is Policy
        self.giving = [administrator.policy]
        self.giving += [user] if user and self._user_gives else []
        self.giving += [project.policy] if self._project_gives else []

        def hosts(layer: Layer, gives: bool) -> HostLayer:
            rules = host_rules(layer.policy, codex_rules=codex_rules)
            return HostLayer(layer.name, Hosts(*rules, has_function=False), gives)

        own = HostLayer("user", user_hosts, self._user_gives)
        self.hosts = LayeredHosts(
            [hosts(administrator, True), own, hosts(project, self._project_gives)]
        )

    def combine(self, request: ExecRequest, user: Verdict) -> Verdict:
        if user.decided_by == "floor" and user.action == "deny":
            return user
        opinions = [Opinion("user", user, self._user_gives)]
        if self._administrator.origin.files:
            opinions.insert(0, Opinion("administrator", self._administrator.policy(request), True))
        if self._project.origin.files:
            opinions.append(Opinion("project", self._project.policy(request), self._project_gives))
        return combine(request, opinions, self._administrator)

    def administrator_restricts(self, request: ExecRequest) -> bool:
        verdict = self._administrator.policy(request)
        return verdict.decided_by == "rule" and (verdict.action == "deny" or verdict.ask)

    def grant_objection(self, grant: Grant) -> str | None:
        for entry in grant.hosts:
            if rule := denial_of(self._administrator, entry):
                return f"the administrator denies {entry} at {rule}"
        return self._administrator.grant_objection(grant)

    def key(self, question: Question) -> str:
        """What the other layers add to an approval's key. It is empty unless one of them asks.

        So an answer to the user's own rule survives their arrival, and never answers for them.
        """
        if question.connection is not None:
            return "".join(f"+{name}" for name in self.hosts.others_asking(question.connection))
        return "".join(
            f"+{layer.name}:{rule_key(layer.policy, question).rpartition('#')[2]}"
            for layer in (self._administrator, self._project)
            if layer.policy(question.request).ask
        )
