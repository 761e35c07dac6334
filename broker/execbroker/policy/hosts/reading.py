"""Which rules match a request, under one reading of its path. No I/O."""

from __future__ import annotations

from ...base.urlpaths import readings
from ...traffic import HostRequest, RefUpdate
from . import globs
from .git_steps import step_of
from .judge import Scope
from .rules import HostRule, PushRule, RemoteRule, SessionRule, is_loopback

BRANCHES = "refs/heads/"


class Reading(Scope):
    def __init__(self, request: HostRequest, path: str) -> None:
        super().__init__(request.connection)
        self.request, self.path = request, path
        self.step = step_of(request, path)
        self.refs = request.push.refs if request.push else ()
        self.options = request.push.options if request.push else ()
        """No rule covers a push that has any, since a forge may move other refs for them."""
        self.over_ssh = request.scheme == "ssh"
        sent = request.method
        posts_to_read = sent == "POST" and request.reads
        gets_to_write = sent == "GET" and not request.reads
        self._may_be = {"GET", "POST"} if posts_to_read or gets_to_write else {sent}
        self._is = {"POST"} if gets_to_write else self._may_be

    def restricts(self, rule: HostRule) -> bool:
        if isinstance(rule, PushRule):
            if self.refs:
                return self.may_name(rule) and any(_has_ref(rule, ref) for ref in self.refs)
            return self.step is not None and self.step.kind == "upload" and self.shuts(rule)
        if self.over_ssh:
            return rule.action == "deny" and super().restricts(rule)
        return self._matches(rule)

    def permits(self, rule: HostRule) -> bool:
        """For a push, it is enough that a rule names the repository. `covers` judges the refs."""
        if isinstance(rule, PushRule | RemoteRule):
            return self.names(rule) and (self.over_ssh or rule.reaches(self.connection.host))
        if isinstance(rule, SessionRule) and (self.request.credentials or not self.request.reads):
            return False
        return super().permits(rule) if self.over_ssh else self._matches(rule)

    def vouches(self, rule: HostRule) -> bool:
        """Whether the rule allows just such a request, so that a login needs no question."""
        if isinstance(rule, PushRule | RemoteRule):
            return self.names(rule)
        limited = rule.action == "allow" and rule.methods is not None
        written = not isinstance(rule, SessionRule)
        return limited and written and not self.over_ssh and self._matches(rule)

    def has_method(self, rule: HostRule) -> bool:
        methods = self._is if rule.action == "allow" else self._may_be
        return rule.methods is None or not rule.methods.isdisjoint(methods)

    def _matches(self, rule: HostRule) -> bool:
        fits = globs.path_is if rule.action == "allow" else globs.path_may_be
        return (
            rule.has_port(self.connection.port)
            and self.has_method(rule)
            and (rule.paths is None or any(fits(each, self.path) for each in rule.paths))
        )

    def names(self, rule: PushRule | RemoteRule) -> bool:
        """Whether the rule lets git take this step in this repository."""
        if self.step is None or rule.action == "deny":
            return False
        kind, repository = self.step
        port = self.connection.port
        if isinstance(rule, RemoteRule):
            if self.over_ssh and (kind == "fetch" or is_loopback(self.connection.host)):
                return False
            return (
                kind != "upload"
                and (rule.scheme, rule.ports) == (self.request.scheme, frozenset({port}))
                and globs.bare_repository(repository)
                in map(globs.bare_repository, readings(rule.path))
            )
        return (
            (rule.action == "allow" or kind in ("before push", "push"))
            and (rule.has_port(port) or (self.over_ssh and rule.ports is None))
            and globs.repository_is(rule.repository, repository)
        )

    def may_name(self, rule: PushRule) -> bool:
        # A repository has one name over HTTPS and SSH, so a rule's port does not exempt SSH.
        return (
            self.step is not None
            and (self.over_ssh or rule.has_port(self.connection.port))
            and globs.repository_may_be(rule.repository, self.step.repository)
        )

    def shuts(self, rule: PushRule) -> bool:
        """Whether this restricting rule is about every push to the repository."""
        return rule.branches is None and self.may_name(rule)

    def restricts_ref(self, rule: PushRule, ref: RefUpdate) -> bool:
        return _has_ref(rule, ref) and self.may_name(rule)

    def covers(self, rule: HostRule, ref: RefUpdate) -> bool:
        return (
            isinstance(rule, PushRule)
            and rule.action == "allow"
            and can_be_covered(ref)
            and not self.options
            and self.names(rule)
            and any(globs.matches(BRANCHES + each, ref.name) for each in rule.branches or "*")
        )


def readings_of(request: HostRequest) -> list[Reading]:
    """The path as it was sent comes first. Raises `ValueError` if there are too many."""
    path = request.path
    if request.scheme == "ssh" and not path.startswith("/"):
        path = f"/{path}"
    return [Reading(request, each) for each in readings(path)]


def can_be_covered(ref: RefUpdate) -> bool:
    """Whether it creates or moves a branch, which is all that a rule can allow."""
    return ref.change != "delete" and ref.name.startswith(BRANCHES) and ".." not in ref.name


def _has_ref(rule: PushRule, ref: RefUpdate) -> bool:
    # A server may keep its refs on a file system that ignores letter case.
    return rule.branches is None or any(
        globs.matches(f"{BRANCHES}{each}".casefold(), ref.name.casefold()) for each in rule.branches
    )
