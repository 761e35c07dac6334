"""Checking the arguments of builtins. A rule that could never match is a mistake, not a no-op."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import TypeVar, get_args

from msgspec import Struct

from ...model import Action, Grant, Verdict
from ..execs.rules import Draft, Prefix, Rule, SshUse
from ..hosts.rules import canonical_entry

_POSITIONAL = ("program", "args", "action", "reason", "env", "watch")
_PARAMETERS = (
    *_POSITIONAL,
    *("ask", "unless", "exact", "has", "cwd", "parent", "writable", "children", "grant"),
    *("match", "not_match", "sandboxed", "ssh_use", "skip_stubs"),
)
_GRANT = ("write", "read", "network", "sockets", "secrets", "hosts")
_GRANT_KEY = "<grant>"
_Word = TypeVar("_Word", bound=str)
_ACTIONS: tuple[Action, ...] = get_args(Action)
_SSH_USES: tuple[SshUse, ...] = get_args(SshUse)
_SYNONYMS = {"allow": "run", "run": "allow", "block": "deny", "forbid": "deny", "forbidden": "deny"}
_TYPES = {str: "a string", list: "a list", dict: "a dict", int: "a number", float: "a number"}


class Mistake(Exception):
    """What is wrong with a call. The caller adds the file and line."""


class Call(Struct, eq=False):
    """One call of a builtin."""

    name: str
    positional: list[object]
    named: dict[str, object]
    source: str = ""
    """`file:line`."""
    rule: Rule | None = None
    """The rule about execs that it made."""

    def bind(self, parameters: Sequence[str], required: int = 0) -> dict[str, object]:
        """The arguments by name. The first `required` parameters must be given."""
        function = f"{self.name}()"
        if len(self.positional) > len(parameters):
            raise Mistake(f"too many arguments; {function} takes {', '.join(parameters)}")
        given = dict(zip(parameters, self.positional, strict=False))
        for name, value in self.named.items():
            if name not in parameters:
                raise Mistake(f"{function} has no argument {name!r}; {_suggest(name, parameters)}")
            if name in given:
                raise Mistake(f"{function} got {name!r} twice, by position and by name")
            given[name] = value
        if missing := [name for name in parameters[:required] if name not in given]:
            raise Mistake(f"{function} needs {' and '.join(missing)}")
        return given


def make_rule(call: Call) -> Rule:
    if len(call.positional) > len(_POSITIONAL):
        raise Mistake('too many arguments; a command\'s go in one list: rule("git", ["push"])')
    given = call.bind(_PARAMETERS)
    if "program" not in given:
        raise Mistake('rule() needs a program, as in rule("curl", action="deny")')

    def any_of(name: str) -> list[str]:
        return as_choices(given[name], name) if name in given else []

    rule = Rule(
        programs=tuple(map(as_program, any_of("program"))),
        args=as_prefix(given.get("args", []), "args"),
        action=one_of(given.get("action", "run"), "action", _ACTIONS),
        reason=as_string(given.get("reason", ""), "reason"),
        env=_variables(given.get("env", []), "env"),
        watch=as_boolean(given.get("watch", True), "watch"),
        ask=as_boolean(given.get("ask", False), "ask"),
        unless=_unless(given.get("unless", [])),
        exact=as_boolean(given.get("exact", False), "exact"),
        has=frozenset(any_of("has")),
        cwd=tuple(map(_folder, any_of("cwd"))),
        parent=frozenset(map(as_program, any_of("parent"))),
        sandboxed=as_boolean(given.get("sandboxed", False), "sandboxed"),
        skip_stubs=as_boolean(given.get("skip_stubs", False), "skip_stubs"),
        writable=as_boolean(given.get("writable", False), "writable"),
        children=_children(given.get("children")),
        grant=_given_grant(given.get("grant")),
        ssh_use=one_of(given["ssh_use"], "ssh_use", _SSH_USES) if "ssh_use" in given else None,
        match=examples(given.get("match", []), "match"),
        not_match=examples(given.get("not_match", []), "not_match"),
        source=call.source,
    )
    _check_combination(rule)
    return rule


def _check_combination(rule: Rule) -> None:
    if rule.action != "escalate":
        if rule.env:
            raise Mistake('env applies only with action="escalate"; others keep all variables')
        for name in ("grant", "children", "writable", "ssh_use"):
            if getattr(rule, name) not in (None, False):
                raise Mistake(f'{name} applies only with action="escalate"')
    if rule.action == "deny" and (rule.ask or not rule.watch):
        setting = "ask=True" if rule.ask else "watch=False"
        raise Mistake(f'{setting} does not apply with action="deny", since nothing runs')
    if rule.ssh_use and {os.path.basename(program) for program in rule.programs} != {"ssh"}:
        raise Mistake("ssh_use applies only to a rule for ssh")
    if rule.writable and rule.grant is None:
        raise Mistake("writable=True needs a grant: the sandbox's own code never gets the host")
    if not rule.watch and rule.children is not None and "*" not in rule.children:
        raise Mistake("children cannot be limited with watch=False, since they are not seen")
    for prefix in rule.unless:
        if any(map(frozenset.isdisjoint, prefix, rule.args)):
            raise Mistake("each prefix in unless counts from the first argument, so repeat args")
        if len(prefix) <= len(rule.args) and all(map(frozenset.issuperset, prefix, rule.args)):
            raise Mistake("unless exempts all that the rule matches")


def default(draft: Draft, call: Call) -> None:
    if draft.default is not None:
        raise Mistake(f"there can be one default(), and {draft.default.rule} has it")
    given = call.bind(("action", "ask", "reason"))
    action = one_of(given.get("action", "run"), "action", _ACTIONS)
    ask = as_boolean(given.get("ask", False), "ask")
    if action == "escalate":
        raise Mistake("the default cannot escalate; name each program in a rule")
    if action == "deny" and ask:
        raise Mistake('ask=True does not apply with action="deny", since nothing runs')
    reason = as_string(given.get("reason", ""), "reason")
    draft.default = Verdict(
        action=action, ask=ask, reason=reason, rule=call.source, decided_by="default"
    )


def grant(_: Draft, call: Call) -> object:
    """A grant as Starlark holds it. Checked here too, so that a mistake has the line of grant()."""
    if call.positional:
        raise Mistake('grant() takes arguments by name, as in grant(write=["~/.npm"])')
    _grant(call.named)
    return {_GRANT_KEY: call.named}


def _given_grant(value: object) -> Grant | None:
    if value is None:
        return None
    if not isinstance(value, dict) or not isinstance(named := value.get(_GRANT_KEY), dict):
        raise Mistake(f"grant must be made by grant(...), not {_describe(value)}")
    return _grant(named)


def _grant(named: dict[str, object]) -> Grant:
    given = Call("grant", [], named).bind(_GRANT)
    return Grant(
        write=_paths(given.get("write", []), "write"),
        read=_paths(given.get("read", []), "read"),
        network=as_boolean(given.get("network", False), "network"),
        sockets=_paths(given.get("sockets", []), "sockets"),
        secrets=_variables(given.get("secrets", []), "secrets"),
        hosts=_hosts(given.get("hosts", [])),
    )


def _hosts(value: object) -> list[str]:
    try:
        return [canonical_entry(host) for host in as_strings(value, "hosts")]
    except ValueError as error:
        raise Mistake(str(error)) from None


def _paths(value: object, what: str) -> list[str]:
    paths = as_strings(value, what)
    for path in paths:
        if not path.strip():
            raise Mistake(f"{what} holds an empty path")
        if "*" in path:
            raise Mistake(f"{path!r} is not matched as a pattern; name the folder")
        if re.match(r"~[^/]|\$(?![A-Za-z_]\w*(/|$))", path):
            raise Mistake(f"{path!r} is not expanded; a path may start with ~/ or $NAME/")
    return paths


def _folder(path: str) -> str:
    if path == "~" or path.startswith("~/"):
        path = os.path.realpath(os.path.expanduser("~")) + path[1:]
    if not path.startswith("/") or "*" in path:
        raise Mistake(f"cwd takes a folder that starts with / or ~/, and no pattern, not {path!r}")
    return "/" + os.path.normpath(path).lstrip("/")


def _children(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    patterns = tuple(as_strings(value, "children"))
    for pattern in patterns:
        if not pattern or ("/" in pattern and pattern[0] not in "/*"):
            raise Mistake(f"children takes names, absolute paths or patterns, not {pattern!r}")
    return patterns


def _unless(value: object) -> tuple[Prefix, ...]:
    prefixes = as_list(value, "unless")
    if not all(isinstance(prefix, list) for prefix in prefixes):
        raise Mistake('unless is a list of prefixes, as in unless=[["fmt"], ["state", "list"]]')
    return tuple(as_prefix(prefix, f"unless[{place}]") for place, prefix in enumerate(prefixes))


def examples(value: object, what: str) -> tuple[tuple[str, ...], ...]:
    """Commands, each a list of words or a string that is split as a shell would."""
    found = []
    for item in as_list(value, what):
        try:
            words = shlex.split(item) if isinstance(item, str) else as_list(item, f"each of {what}")
        except ValueError as error:
            raise Mistake(f"{what} example {item!r} cannot be split: {error}") from None
        if not words:
            raise Mistake(f"{what} holds an empty example")
        found.append(tuple(as_string(word, f"each word of {what}") for word in words))
    return tuple(found)


def as_program(program: str) -> str:
    if "*" in program or "?" in program:
        raise Mistake(f"program {program!r} is not matched as a pattern; list each name")
    if program.startswith("/"):
        if program.endswith("/"):
            raise Mistake(f"program {program!r} is a folder; list each program in it")
        return "/" + os.path.normpath(program).lstrip("/")
    if not program.strip():
        raise Mistake("program is empty; give a name or an absolute path")
    name, *rest = program.split()
    if "/" in name:
        raise Mistake(f"program {program!r} is a relative path; give a name or an absolute path")
    if name != program:
        raise Mistake(f"program {program!r} holds a space; did you mean rule({name!r}, {rest})?")
    return program


def as_prefix(value: object, what: str) -> Prefix:
    return tuple(
        frozenset(as_choices(item, f"{what}[{position}]"))
        for position, item in enumerate(as_list(value, what))
    )


def one_of(value: object, what: str, known: Sequence[_Word]) -> _Word:
    word = as_string(value, what)
    if word in known:
        return known[known.index(word)]
    meant = _SYNONYMS.get(word, word)
    raise Mistake(f"unknown {what} {word!r}; {_suggest(meant if meant in known else word, known)}")


def _variables(value: object, what: str) -> tuple[str, ...]:
    names = tuple(as_strings(value, what))
    for name in names:
        if not name or any(char in "=*$" or char.isspace() for char in name):
            raise Mistake(f'{what} takes whole names of variables, such as "CI", not {name!r}')
    return names


def as_choices(value: object, what: str) -> list[str]:
    if isinstance(value, str):
        return [as_string(value, what)]
    if not isinstance(value, list):
        raise Mistake(f"{what} must be a string or a list of strings, not {_describe(value)}")
    if not value:
        raise Mistake(f"{what} is an empty list, which nothing can match")
    return as_strings(value, what)


def as_strings(value: object, what: str) -> list[str]:
    return [as_string(item, f"each item of {what}") for item in as_list(value, what)]


def as_list(value: object, what: str) -> list[object]:
    if not isinstance(value, list):
        hint = f"; did you mean {value.split()}?" if isinstance(value, str) else ""
        raise Mistake(f"{what} must be a list, not {_describe(value)}{hint}")
    return value


def as_string(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise Mistake(f"{what} must be a string, not {_describe(value)}")
    if "\0" in value:
        raise Mistake(f"{what} holds a NUL character")
    return value


def as_boolean(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        kind = _TYPES.get(type(value), repr(value))
        raise Mistake(f"{what} must be True or False, not {kind}")
    return value


def _describe(value: object) -> str:
    kind = _TYPES.get(type(value), repr(value))
    return f"{kind}; put it in quotes" if kind == "a number" else kind


def _suggest(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    if close := get_close_matches(word.lower(), known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"the choices are {', '.join(known)}"
