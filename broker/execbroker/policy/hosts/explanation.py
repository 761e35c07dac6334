"""What each rule about a host says of a request, in words for `execbroker check`. No I/O."""

from __future__ import annotations

from ...traffic import HostRequest
from . import globs
from .reading import Reading, readings_of
from .rules import HostRule, PushRule, RemoteRule


def summary(rule: HostRule) -> str:
    """What the rule does, such as `allow GET, HEAD`."""
    if isinstance(rule, RemoteRule):
        return f"allow git to read the remote {globs.bare_repository(rule.path)}"
    if isinstance(rule, PushRule):
        branches = f"{', '.join(rule.branches)} of " if rule.branches else ""
        return f"{rule.action} a push to {branches}{rule.repository}"
    methods, paths = ", ".join(sorted(rule.methods or ())), ", ".join(rule.paths or ())
    return " ".join(filter(None, (rule.action, methods, paths)))


def why_not(rule: HostRule, request: HostRequest) -> str | None:
    """Why the rule does not match the request as it was sent, or None if it does."""
    reading = readings_of(request)[0]
    if reading.is_restricted_by(rule):
        return None
    if isinstance(rule, PushRule | RemoteRule):
        return _why_not_git(rule, reading)
    if reading.over_ssh:
        return "over SSH, only a host() that denies the whole port counts"
    if reading.is_permitted_by(rule):
        return None
    if not rule.has_port(request.connection.port):
        return "it is for another port"
    if reading.restricts(rule):
        return f"it is only for {', '.join(sorted(rule.programs))}"
    return "it is for another path" if reading.has_method(rule) else "it is for another method"


def _why_not_git(rule: PushRule | RemoteRule, reading: Reading) -> str | None:
    if reading.step is None:
        return "this is no request of git's"
    if not reading.names(rule):
        if not reading.refs:
            return "it is for another repository, port or step of git's"
        if isinstance(rule, PushRule) and rule.action != "allow" and reading.may_name(rule):
            return "it is for other branches"
        return "it is for another repository or port"
    if not reading.over_ssh and not rule.reaches(reading.connection.host):
        return "this machine needs a rule with a port"
    left = [ref for ref in reading.refs if not reading.covers(rule, ref)]
    return f"it does not let a push {left[0].change} {left[0].name}" if left else None
