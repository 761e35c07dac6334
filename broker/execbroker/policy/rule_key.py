"""The key that ties a remembered approval to the rules that asked for it.

Keys are stored in users' approvals files, so the text that is hashed here is a file format. If it
changes for a rule that has not changed, every approval under that rule is lost.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from typing import TYPE_CHECKING

import msgspec

from .. import starter
from ..model import Grant
from .execs.rules import Rule
from .hosts.rules import HostRule, PushRule
from .policy import Policy

if TYPE_CHECKING:
    from ..question import Question

# These are hashed in this order, even at their defaults. Do not add to the list: any other field
# is hashed when it differs from its default.
_ALWAYS_HASHED = (
    "programs",
    "args",
    "action",
    "env",
    "watch",
    "ask",
    "unless",
    "exact",
    "has",
    "cwd",
    "parent",
    "writable",
    "children",
    "grant",
    # Only a Codex prefix rule has these two.
    "heads",
    "canonical",
)
# A rule can be moved or reworded without losing its approvals.
# `ssh_use` and `skip_stubs` only narrow what a yes gives.
_NEVER_HASHED = frozenset(
    {"source", "reason", "match", "not_match", "host_executables", "ssh_use", "skip_stubs"}
)


def rule_key(policy: object, question: Question) -> str:
    """`FILE#HASH`: the name of the rules file, and a hash of what the rules that ask say.

    A callable policy has no rules to read, so its verdict's `rule`, or else its reason, is hashed.
    The hash also covers the names by which the program was called and a script's interpreter,
    because one file can behave differently under each.
    """
    request = question.request
    asking: list[object] = [question.rule or question.reason]
    if isinstance(policy, Policy):
        asking = [_terms(rule) for rule in policy.explain(request).matches if rule.ask]
    rules = sorted(json.dumps(each, default=_encode) for each in asking)
    names = [os.path.basename(name) for name in (request.path, *request.argv[:1])]
    return _key(question, json.dumps([rules, names, request.interpreter, request.shebang]))


def host_key(asking: list[HostRule], question: Question, *, by_function: bool) -> str:
    """The key for a connection. The approval names the host and port, so patterns are not hashed.

    Another host can therefore join a rule's list, and the approvals under that rule remain.
    """
    terms = sorted({json.dumps(sorted(rule.programs)) for rule in asking})
    if not asking:
        terms = ["function", question.rule or question.reason] if by_function else ["default"]
    return _key(question, json.dumps(["connect", terms]))


def request_key(asking: list[HostRule], question: Question, *, by_function: bool) -> str:
    """The key for a request or a push. As for a connection, hosts and ports are not hashed."""
    terms = sorted({json.dumps(_limits(rule), default=_encode) for rule in asking})
    if not asking:
        terms = ["function", question.rule or question.reason] if by_function else ["default"]
    return _key(question, json.dumps(["request", terms]))


def _limits(rule: HostRule) -> list[object]:
    if isinstance(rule, PushRule):
        return ["git_push", rule.repository, rule.branches and sorted(rule.branches)]
    return ["host", rule.programs, rule.methods, rule.paths and sorted(rule.paths)]


def _key(question: Question, text: str) -> str:
    file = re.sub(r":\d+$", "", str(question.rule or ""))
    if file == starter.LABEL:
        file = starter.RULES  # The approvals given under a copy of the starter have this name.
    return f"{os.path.basename(file)}#{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _terms(rule: Rule) -> dict[str, object]:
    """The fields of a rule that are hashed, in the order in which they are hashed."""
    terms = {name: getattr(rule, name) for name in _ALWAYS_HASHED if hasattr(rule, name)}
    for name in sorted(set(rule.__struct_fields__) - terms.keys() - _NEVER_HASHED):
        if (value := getattr(rule, name)) != _default(rule, name):
            terms[name] = value
    return terms


def _default(rule: Rule, name: str) -> object:
    field = next(field for field in msgspec.structs.fields(rule) if field.name == name)
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def _encode(value: object) -> object:
    """What JSON has no form for, in a form that is the same in every process."""
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, Grant):
        parts = (
            f"{name}={tuple(each) if isinstance(each, list) else each!r}"
            for name, each in value.to_json().items()
        )
        return f"Grant({', '.join(parts)})"
    return str(value)
