"""Checking the arguments of `rule()`. A rule that could never match is a mistake, not a no-op."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import get_args

from ..model import Action
from .rules import Rule

_PARAMETERS = ("program", "args", "action", "reason", "env", "watch")
_ACTIONS: tuple[Action, ...] = get_args(Action)
_SYNONYMS = {"allow": "run", "block": "deny", "forbid": "deny", "forbidden": "deny"}
_TYPES = {str: "a string", list: "a list", dict: "a dict", int: "a number", float: "a number"}


class Mistake(Exception):
    """What is wrong with a call. The caller adds the file and line."""


def make_rule(positional: list[object], named: dict[str, object], source: str) -> Rule:
    given = _bind(positional, named)
    action = _action(given.get("action", "run"))
    env = _env(given.get("env", []))
    if env and action != "escalate":
        raise Mistake('env applies only with action="escalate"; other programs keep all variables')
    watch = _boolean(given.get("watch", True), "watch")
    if not watch and action == "deny":
        raise Mistake('watch=False does not apply with action="deny", since nothing runs')
    return Rule(
        programs=tuple(map(_program, _choices(given["program"], "program"))),
        args=_args(given.get("args", [])),
        action=action,
        reason=_string(given.get("reason", ""), "reason"),
        env=env,
        watch=watch,
        source=source,
    )


def _bind(positional: list[object], named: dict[str, object]) -> dict[str, object]:
    if len(positional) > len(_PARAMETERS):
        raise Mistake('too many arguments; a command\'s go in one list: rule("git", ["push"])')
    given = dict(zip(_PARAMETERS, positional, strict=False))
    for name, value in named.items():
        if name not in _PARAMETERS:
            raise Mistake(f"rule() has no argument {name!r}; {_suggest(name, _PARAMETERS)}")
        if name in given:
            raise Mistake(f"rule() got {name!r} twice, by position and by name")
        given[name] = value
    if "program" not in given:
        raise Mistake('rule() needs a program, as in rule("curl", action="deny")')
    return given


def _program(program: str) -> str:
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


def _args(value: object) -> tuple[frozenset[str], ...]:
    return tuple(
        frozenset(_choices(item, f"args[{position}]"))
        for position, item in enumerate(_list(value, "args"))
    )


def _action(value: object) -> Action:
    word = _string(value, "action")
    for action in _ACTIONS:
        if word == action:
            return action
    raise Mistake(f"unknown action {word!r}; {_suggest(_SYNONYMS.get(word, word), _ACTIONS)}")


def _env(value: object) -> tuple[str, ...]:
    names = tuple(_string(item, "each item of env") for item in _list(value, "env"))
    for name in names:
        if not name or any(char in "=*$" or char.isspace() for char in name):
            raise Mistake(f'env takes whole names of variables, such as "GIT_TRACE", not {name!r}')
    return names


def _choices(value: object, what: str) -> list[str]:
    if isinstance(value, str):
        return [_string(value, what)]
    if not isinstance(value, list):
        raise Mistake(f"{what} must be a string or a list of strings, not {_describe(value)}")
    if not value:
        raise Mistake(f"{what} is an empty list, which nothing can match")
    return [_string(item, f"each item of {what}") for item in value]


def _list(value: object, what: str) -> list[object]:
    if not isinstance(value, list):
        hint = f"; did you mean {value.split()}?" if isinstance(value, str) else ""
        raise Mistake(f"{what} must be a list, not {_describe(value)}{hint}")
    return value


def _string(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise Mistake(f"{what} must be a string, not {_describe(value)}")
    if "\0" in value:
        raise Mistake(f"{what} holds a NUL character")
    return value


def _boolean(value: object, what: str) -> bool:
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
