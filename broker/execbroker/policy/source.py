"""One face for every kind of policy: loaded rules, and an application's own function."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..base.hostnames import canonical
from ..errors import BrokerError
from ..model import Connection, ExecRequest, Grant, LayerName, Verdict
from ..traffic import Credential, HostRequest, Remote
from .floor import floor
from .hosts.judge import AnyRequest, Hosts, HostVerdict
from .hosts.opened import CredentialRule, Opened, remote_rules
from .hosts.rules import HostRule, Range, RemoteRule, SessionRule, allowing, is_loopback
from .layers.administrator import Administrator
from .layers.layer import Layer
from .layers.project import Project
from .policy import Policy, draft_of, host_rules, loaded_files

if TYPE_CHECKING:
    from ..question import Question
    from .layers.hosts import LayeredHosts
    from .layers.requests import RequestJudge
    from .layers.stack import Stack

AnyPolicy = Callable[[ExecRequest], Verdict | Awaitable[Verdict]]
ConnectPolicy = Callable[[Connection], Verdict | Awaitable[Verdict]]

ALLOW_HOST = "--allow-host"
"""What a record gives as the rule, for a host that the flag or `allow_hosts` names."""

_OFFERING = threading.Lock()  # Blocking sessions reload in threads of their own.
_NOT_LOCAL = HostVerdict(
    action="deny", reason="an isolated session reaches no local service", decided_by="broker"
)
_NOT_ITS_KEY = HostVerdict(
    action="ask", reason="no rule gives your SSH key to an isolated session", decided_by="broker"
)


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
        others: Iterable[Layer] = (),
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
        self.require_allowed: Callable[[Administrator], None] = lambda _: None
        """Raises `BrokerError` if the server was set up in a way that these rules forbid."""
        self._server: PolicySource | None = None
        self.isolated = False
        """Whether the machine's loopback is closed, whatever the rules and grants say."""
        self.call: AnyPolicy = Policy() if policy is None else policy
        self.layers: dict[LayerName, Layer] = {layer.name: layer for layer in others}
        """The layers that can be reloaded. The user's is absent if it is a function."""
        if type(self.call) is Policy:
            self.layers["user"] = Layer(self.call)
        self._found: tuple[tuple[Credential, ...], tuple[Remote, ...]] = ((), ())
        self._assemble()

    def _assemble(self) -> None:
        self._stack_layers()
        drafts = [draft_of(policy) for policy in self._giving]
        declared: dict[str, Credential] = {}
        for each in (credential for draft in drafts for credential in draft.credentials):
            declared.setdefault(each.name, each)
        self.credentials: tuple[Credential, ...] = tuple(declared.values())
        """Those that the layers which may give declare. The highest layer's has a shared name."""
        self.logins: Mapping[str, str] = {
            tool: source for draft in reversed(drafts) for tool, source in draft.logins.items()
        }
        """The tools whose logins those layers let the broker use, each with its rule."""
        layers = self._stack.hosts.layers if self._stack else ()
        self._all_hosts = [each.hosts for each in layers] or [self._own]
        self._giving_hosts = [each.hosts for each in layers if each.gives] or [self._own]
        self._opened = Opened(self._all_hosts, (*self.credentials, *self._found[0]))
        self._request_judge: RequestJudge | None = None

    def _stack_layers(self) -> None:
        if user := self.layers.get("user"):
            self.call = user.policy
        self.rules = self.call if isinstance(self.call, Policy) else None
        # A subclass of Policy may block, so it is treated like any other function.
        plain = self.rules if type(self.call) is Policy else None
        self.decide_at_once: Callable[[ExecRequest], Verdict | None] = plain or floor
        """The verdict, if it takes no waiting. Rules and the floor are pure and quick."""
        rules, default = host_rules(self.rules or Policy(), codex_rules=self._codex_rules)
        administrator, project = self.layers.get("administrator"), self.layers.get("project")
        remotes = self._found[1]
        if self.rules and not (isinstance(administrator, Administrator) and administrator.tightens):
            rules += remote_rules(draft_of(self.rules).logins, remotes)
        own = Hosts(rules + self._allowed, default, has_function=self.connect is not None)
        self._own = own
        self._hosts: Hosts | LayeredHosts = own
        self._giving = [self.rules] if self.rules else []
        self._stack: Stack | None = None
        if not isinstance(administrator, Administrator) or not isinstance(project, Project):
            return
        if not administrator.is_empty or project.origin.files:
            from .layers.stack import Stack  # Most sessions have only the user's layer.

            stack = Stack(administrator, self.rules, own, project, self._codex_rules, remotes)
            self._stack, self._hosts, self._giving = stack, stack.hosts, stack.giving
            if plain:
                self.decide_at_once = lambda request: stack.combine(request, plain(request))

    def with_others(self, request: ExecRequest, verdict: Verdict) -> Verdict:
        """The verdict of all layers, given that of the application's function."""
        if self._stack is None:
            return replace(verdict, layer=None) if verdict.layer else verdict
        return self._stack.combine(request, verdict)

    def host_with_others(
        self, connection: Connection, grant: Grant | None, verdict: HostVerdict
    ) -> HostVerdict:
        """The same for a connection."""
        return (self._stack and self._stack.hosts.judge(connection, grant, verdict)) or verdict

    def request_with_others(
        self, request: HostRequest, grant: Grant | None, verdict: HostVerdict
    ) -> HostVerdict:
        """The same for a request, given what the function said of its connection."""
        return self._requests().judge(request, grant, verdict) or verdict

    @property
    def found(self) -> tuple[tuple[Credential, ...], tuple[Remote, ...]]:
        """What `add_found` was last given. It is the same object until the next call."""
        return self._found

    def add_found(self, credentials: Sequence[Credential], remotes: Sequence[Remote]) -> None:
        """Set what was found for this session, in place of what the last call gave."""
        before, other = vars(self), self.pinned()
        other._found = tuple(credentials), tuple(remotes)  # noqa: SLF001
        try:
            other._assemble()  # noqa: SLF001
        except ValueError as error:
            raise BrokerError(f"a credential has a bad host: {error}") from None
        if vars(self) is before:
            self.__dict__ = vars(other)
        else:  # This runs in a thread, and must not undo a reload that has come meanwhile.
            self.add_found(credentials, remotes)

    def administrator_restricts(self, request: ExecRequest) -> bool:
        """Whether one of the administrator's rules denies this exec or asks about it."""
        return self._stack is not None and self._stack.administrator.restricts(request)

    def pinned(self) -> PolicySource:
        """The rules as they are now, which no later reload changes."""
        return copy.copy(self)

    def for_session(self) -> PolicySource:
        """A session's own source. What it reloads, the server's later sessions start with."""
        own = self.pinned()
        own._server = self  # noqa: SLF001
        return own

    def with_layer(self, layer: Layer) -> PolicySource:
        if isinstance(layer, Administrator):
            self.require_allowed(layer)
        other = self.pinned()
        other.layers = self.layers | {layer.name: layer}
        other._assemble()  # noqa: SLF001
        return other

    def with_host(self, rule: SessionRule) -> PolicySource:
        """These rules, and a host of `execbroker allow`. Reloads keep it."""
        other = self.pinned()
        other._allowed = [*self._allowed, rule]  # noqa: SLF001
        other._assemble()  # noqa: SLF001
        return other

    def add_host(self, rule: SessionRule) -> None:
        self.__dict__ = vars(self.with_host(rule))

    def swap(self, other: PolicySource, changed: Layer) -> None:
        """Take on the rules that `with_layer(changed)` gave."""
        if other._found is not self._found:
            other.add_found(*self._found)  # It was found while the reload waited for an answer.
        read = (os.path.realpath(file.path) for file in changed.origin.files)
        # One assignment, so that another thread never copies a mixture of old and new.
        self.__dict__ = vars(other) | {"gained": tuple(dict.fromkeys((*self.gained, *read)))}
        if self._server is not None:
            self._server._offer(changed)  # noqa: SLF001

    def _offer(self, layer: Layer) -> None:
        """Keep a layer for later sessions. The session's other layers may be older than these."""
        with _OFFERING:
            held = self.layers[layer.name]
            # The rules of one workspace must not reach the sessions of another.
            foreign = getattr(layer, "workspace", None) != getattr(held, "workspace", None)
            if not foreign and layer.number > held.number:
                self.__dict__ = vars(self.with_layer(layer))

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
        own = tuple(path for layer in self.layers.values() for path in layer.protected)
        return own if "user" in self.layers else (*own, *filter(os.path.isfile, loaded_files()))

    @property
    def grants(self) -> tuple[Grant, ...]:
        """The grants that are known beforehand. A function reveals its own only by using them."""
        return tuple(grant for rules in self._giving for grant in rules.grants)

    @property
    def ignored_credentials(self) -> list[str]:
        """A notice for each credential that a layer declares though it may give nothing."""
        return self._stack.ignored_credentials() if self._stack else []

    @property
    def asks(self) -> bool:
        """Whether the policy is known to ask a person about anything."""
        policies = (self.call, *(layer.policy for layer in self.layers.values()))
        by_credential = bool(self.logins) or any(each.ask for each in self._found[0])
        by_rule = any(getattr(each, "asks", False) for each in policies) or self._hosts.asks
        return by_rule or by_credential

    @property
    def escalated_names(self) -> tuple[str, ...]:
        """The programs that rules escalate, as names or absolute paths."""
        rules = (rule for policy in self._giving for rule in draft_of(policy).rules)
        return tuple(name for rule in rules if rule.action == "escalate" for name in rule.programs)

    def key(self, question: Question) -> str:
        """What ties a remembered answer to the rules that asked the question."""
        from .rule_key import host_key, request_key, rule_key

        if (traffic := question.traffic) is not None:
            # An approval names the credentials that it covers, which this request may not yet send.
            rules, layers = self._requests().askers(traffic, question.credentials)
            by_function = self.connect is not None and traffic.push is None
            return "+".join((request_key(rules, question, by_function=by_function), *layers))
        others = self._stack.key(question) if self._stack else ""
        if question.connection is None:
            return rule_key(self.call, question) + others
        asking = self._hosts.asking(question.connection)
        return host_key(asking, question, by_function=self.connect is not None) + others

    @property
    def gives_hosts(self) -> bool:
        """Whether any connection could be allowed, by the session's hosts or a known grant's."""
        by_rules = self._hosts.gives or "git" in self.logins
        return by_rules or any(grant.hosts for grant in self.grants)

    @property
    def opens_hosts(self) -> bool:
        """Whether any host is opened, or could be once the user's logins are found."""
        return self._opened.any or bool(self.logins)

    @property
    def opening_rules(self) -> Sequence[HostRule]:
        """Every rule that opens a host, and one for each host of each credential."""
        return self._opened.all

    def opens(self, host: str, port: int) -> str | None:
        """The rule for whose sake each request to this canonical host and port is judged."""
        return next((rule.source for rule in self._opened.rules(host, port)), None)

    def limits(self, host: str, port: int) -> bool:
        """Whether the verdict there may depend on a request's method, path or refs."""
        if not (rules := self._opened.rules(host, port)):
            return False
        if any(not isinstance(rule, CredentialRule) or rule.credential.ask for rule in rules):
            return True
        # A yes to a read covers further reads, so where a request asks, its method counts too.
        plain = self._hosts.judge(Connection(host, port), None)
        return plain is None or plain.action == "ask"

    def judge_request(self, request: HostRequest, grant: Grant | None) -> HostVerdict | None:
        """The verdict, or None if `connect` must speak about the request's connection."""
        if self.isolated and is_loopback(request.connection.host):
            return _NOT_LOCAL
        verdict = self._requests().judge(request, grant)
        starts_ssh = request.scheme == "ssh" and request.push is None
        if self.isolated and starts_ssh and "ssh" in self.logins:
            return _NOT_ITS_KEY if verdict and verdict.action == "allow" else verdict
        return verdict

    def rules_about(self, host: str) -> list[HostRule]:
        """Every layer's rules about this canonical host, with the highest layer's first."""
        return [rule for hosts in self._all_hosts for rule in hosts.about(host)]

    def credentials_for(self, host: str, port: int) -> list[Credential]:
        """Those that a request there could spend, whether they were declared or found."""
        return self._opened.credentials(host, port)

    def _requests(self) -> RequestJudge:
        if self._request_judge is None:
            from .layers.hosts import HostLayer
            from .layers.requests import RequestJudge  # Many sessions never make a request.

            stack = self._stack
            layers = stack.hosts.layers if stack else [HostLayer("user", self._own, gives=True)]
            his = draft_of(stack.administrator.policy).credentials if stack else []
            self._request_judge = RequestJudge(layers, self._opened, his)
        return self._request_judge

    def judge_host(self, connection: Connection, grant: Grant | None) -> HostVerdict | None:
        """The verdict, or None if `connect` must give it. The host must be canonical."""
        if self.isolated and is_loopback(connection.host):
            return _NOT_LOCAL
        if (opener := self.opens(connection.host, connection.port)) is None:
            return self._hosts.judge(connection, grant)
        verdict = self._hosts.judge(connection, grant, scope=AnyRequest(connection))
        if verdict is not None and verdict.action == "deny":
            return verdict
        return HostVerdict(action="allow", rule=opener, opened=True)

    def names_address(
        self, address: str, port: int, grant: Grant | None, *, host: str | None = None
    ) -> bool:
        """Whether rules allow this address itself, for every program and with no question.

        A limited rule names it only if it is also `host`, the host whose requests were judged. Any
        other name for the address would get round the limit.
        """
        if self.isolated and is_loopback(address):
            return False
        if host == canonical(address) and self.opens(host, port):
            scope = AnyRequest(Connection(host, port))
            rules = (rule for hosts in self._giving_hosts for rule in hosts.about(host))
            written = (rule for rule in rules if not isinstance(rule, RemoteRule))
            if any(rule.action == "allow" and scope.is_permitted_by(rule) for rule in written):
                return True
        return self._hosts.names_address(address, port, grant)

    def denies_address(self, address: str, port: int) -> str | None:
        """The rule that denies this address to every program, whichever name leads to it."""
        return self._hosts.denies_address(address, port)

    def local_ports(self, grant: Grant | None) -> frozenset[int]:
        """The ports of `localhost` that a rule allows or asks about."""
        return frozenset() if self.isolated else self._hosts.local_ports(grant)

    def addresses(self, grant: Grant | None) -> list[tuple[Range, frozenset[int]]]:
        """The other addresses that rules allow or ask about, widest first, with their ports."""
        return self._hosts.addresses(grant)

    def ports(self, host: str, grant: Grant | None) -> frozenset[int]:
        """The ports of this host that could be allowed. Where any could, 80 and 443 stand in."""
        return self._hosts.ports(host, grant)
