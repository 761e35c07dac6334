"""The builtins of Codex's `.rules` files. They accept and refuse what Codex does."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ...base.hostnames import host_and_port
from ...base.text import command_line
from ..called_as import basename
from ..execs.codex_matching import PrefixRule
from ..execs.rules import Draft, Rule
from ..hosts.rules import HostAction, HostRule, is_loopback
from .builtins import Call, Mistake, as_boolean, as_list, as_prefix, as_string, examples, one_of

_PREFIX_RULE = ("pattern", "decision", "match", "not_match", "justification", "canonical_matching")
_NETWORK_RULE = ("host", "protocol", "decision", "justification")
_DECISIONS = ("allow", "prompt", "forbidden")
_HOST_ACTIONS: dict[str, HostAction] = {
    "allow": "allow",
    "prompt": "ask",
    "forbidden": "deny",
    "deny": "deny",
}
_PROTOCOLS = ("http", "https", "https_connect", "http-connect", "socks5_tcp", "socks5_udp")

NEEDS_SETTING = "has no effect without codex_rules = true under [network] in the settings"


def prefix_rule(draft: Draft, call: Call) -> None:
    given = call.bind(_PREFIX_RULE, required=1)
    pattern = as_prefix(given["pattern"], "pattern")
    if not pattern:
        raise Mistake('pattern is empty; start it with a program, as in ["git", "push"]')
    decision = one_of(given.get("decision", "allow"), "decision", _DECISIONS)
    heads = tuple(sorted(pattern[0]))
    call.rule = PrefixRule(
        heads=heads,
        programs=tuple(
            os.path.normpath(head) if head.startswith("/") else basename(head) for head in heads
        ),
        args=pattern[1:],
        action="deny" if decision == "forbidden" else "escalate",
        ask=decision == "prompt",
        children=None if decision == "forbidden" else ("*",),
        reason=_justification(given),
        canonical=as_boolean(given.get("canonical_matching", False), "canonical_matching"),
        match=_examples(given.get("match", []), "match"),
        not_match=_examples(given.get("not_match", []), "not_match"),
        host_executables=draft.host_executables,
        source=call.source,
    )
    draft.rules.append(call.rule)


def host_executable(draft: Draft, call: Call) -> None:
    given = call.bind(("name", "paths"), required=2)
    name = as_string(given["name"], "name")
    if name in ("", ".", "..") or "/" in name:
        raise Mistake(f'name must be a bare name such as "git", not {name!r}')
    paths = [as_string(item, "each item of paths") for item in as_list(given["paths"], "paths")]
    for path in paths:
        if not path.startswith("/") or basename(os.path.normpath(path)) != name:
            raise Mistake(f"each of paths must be absolute and end in /{name}, unlike {path!r}")
    draft.host_executables[name] = tuple(map(os.path.normpath, paths))


def network_rule(draft: Draft, call: Call) -> None:
    given = call.bind(_NETWORK_RULE, required=3)
    host = as_string(given["host"], "host").strip()
    if not host or re.search(r"[\s*/?#]", host):
        raise Mistake(f"host must be one name or address, with no scheme or wildcard, not {host!r}")
    one_of(given["protocol"], "protocol", _PROTOCOLS)
    action = _HOST_ACTIONS[one_of(given["decision"], "decision", tuple(_HOST_ACTIONS))]
    reason = _justification(given)
    try:
        name, port = host_and_port(host)
        ports = None  # Codex ignores the port, but that would open all of this machine's services.
        if action != "deny" and is_loopback(name):
            if port is None:
                raise ValueError("it is this machine, so it needs a port")
            ports = frozenset({port})
    except ValueError as error:  # Codex loads such a rule, so it must not fail the file.
        draft.warnings.append(f"{call.source}: network_rule for {host!r} has no effect: {error}")
        return
    draft.hosts.append(
        HostRule(
            patterns=(name,),
            ports=ports,
            action=action,
            reason=reason,
            source=call.source,
            codex=True,
        )
    )
    if action != "deny":
        draft.warnings.append(f"{call.source}: network_rule for {host!r} {NEEDS_SETTING}")


def failed_examples(rules: Iterable[Rule]) -> Iterator[tuple[Rule, str]]:
    """For the end of a file, since a `host_executable` below a rule bears on its examples."""
    for rule in rules:
        if isinstance(rule, PrefixRule):
            for example in rule.match:
                if not rule.matches_example(example):
                    yield rule, f"the rule does not match its example {command_line(example)}"
            for example in filter(rule.matches_example, rule.not_match):
                yield rule, f"the rule matches {command_line(example)}, which is in not_match"


def _justification(given: dict[str, object]) -> str:
    text = as_string(given.get("justification", ""), "justification")
    if "justification" in given and not text.strip():
        raise Mistake("justification is empty; give one or leave it out")
    return text


def _examples(value: object, what: str) -> tuple[tuple[str, ...], ...]:
    items = [_uncommented(item) if isinstance(item, str) else item for item in as_list(value, what)]
    return examples(items, what)


def _uncommented(line: str) -> str:
    # Not shlex's own comments, which also start in the middle of a word.
    for mark in re.finditer(r"(?:^|\s)#", line):
        with suppress(ValueError):  # the mark is quoted
            shlex.split(line[: mark.start()])
            return line[: mark.start()]
    return line


BUILTINS = {each.__name__: each for each in (prefix_rule, host_executable, network_rule)}
