"""Prints the names, signatures and flags of the installed execbroker, as JSON."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import inspect
import json
import re
import sys
import typing
from unittest import mock

import msgspec

import execbroker

# The release's manual calls these internal, or has their names only in another sense.
INTERNAL = {
    *("Policy.explain", "Policy.grants", "Policy.asks"),
    *("LimitSettings.any", "Inbox.decided_by", "ProgramApprover.decided_by"),
}
NO_CONSTRUCTOR = {
    "EscalationSession",
    "BlockingSession",
    "SandboxProcess",
    "Terminal",
    "DropInShell",
}
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__aenter__", "__aexit__"}
INTEGRATIONS = {
    "execbroker.integrations.openai_agents": ["shell_executor", "shell_function_tool"],
    "execbroker.integrations.hermes": ["register"],
}


def _default(value):
    if isinstance(value, msgspec.Struct):
        return "a table"  # the defaults of its keys are compared with the settings
    return "a function" if callable(value) else repr(value)


def _function(function):
    parameters, position = {}, 0
    for name, parameter in inspect.signature(function).parameters.items():
        if name.startswith("_") or name in ("self", "cls"):
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = {}
            continue
        parameters[name] = facts = {}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts["position"], position = position, position + 1
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            facts["keyword"] = True
        if parameter.default is parameter.empty:
            facts["required"] = True
        else:
            facts["default"] = _default(parameter.default)
    return {"async": inspect.iscoroutinefunction(function), "parameters": parameters}


def _class(name, kind):
    facts = {"members": {}}
    if issubclass(kind, Exception):
        return {"bases": [base.__name__ for base in kind.__mro__[1:]]}
    if name not in NO_CONSTRUCTOR:
        facts |= _function(kind)
    if dataclasses.is_dataclass(kind):
        facts["fields"] = [f.name for f in dataclasses.fields(kind) if not f.name.startswith("_")]
    for member, value in inspect.getmembers(kind):
        if member in facts.get("fields", ()) or f"{name}.{member}" in INTERNAL:
            continue
        if inspect.isfunction(value) or inspect.ismethod(value):
            if member in PROTOCOLS:
                facts["members"][member] = {}
            elif not member.startswith("_"):
                facts["members"][member] = _function(value)
        elif not member.startswith("_"):
            facts["members"][member] = {}
    return facts


def _library():
    found = {}
    for name in execbroker.__all__:
        value = getattr(execbroker, name)
        if typing.is_typeddict(value):  # It has no signature.
            found[name] = {"fields": list(value.__annotations__)}
        elif inspect.isclass(value):
            found[name] = _class(name, value)
        else:
            found[name] = _function(value) if inspect.isfunction(value) else {}
    sys.modules["agents"] = mock.MagicMock()  # only signatures are read, so the SDK is not needed
    for module, names in INTEGRATIONS.items():
        for name in names:
            found[f"{module}.{name}"] = _function(getattr(importlib.import_module(module), name))
    return found


def _parser(*words):
    """The parser that the command line builds for these words."""
    from execbroker.cli.main import main

    class Built(BaseException):
        pass

    def stop(parser, *_):
        raise Built(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            main(words)
        except Built as built:
            return built.args[0]


def _subcommands(parser):
    groups = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    return groups[0].choices if groups else {}


def _flags(parser):
    flags, position = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._HelpAction | argparse._SubParsersAction):
            continue
        facts = {"takes": str(action.nargs), "default": repr(action.default)}
        if isinstance(action, argparse._AppendAction):
            facts["repeatable"] = True
        if action.required and action.nargs != "*":  # Python 3.11 marks that as required.
            facts["required"] = True
        if action.choices:
            facts["choices"] = list(action.choices)
        if not action.option_strings:
            position += 1
        flags |= dict.fromkeys(action.option_strings or [f"operand {position}"], facts)
    commands = {name: _flags(each) for name, each in _subcommands(parser).items()}
    return {"parameters": flags, "commands": commands}


def interface():
    """Call this in a process of its own, since it stands a mock in for a package."""
    command_line = _flags(_parser("--help"))
    for name in command_line["commands"]:
        command_line["commands"][name] = _flags(_subcommands(_parser(name))[name])
    points = importlib.metadata.distribution("execbroker").entry_points
    return {
        "library": _library(),
        "command line": command_line,
        "entry points": {f"{point.group} {point.name}": point.value for point in points},
    }


def breaks(old, new, path=""):
    """Each way in which the interface `new` would break a caller of `old`. Additions are free."""
    if isinstance(old, list):
        yield from (f"{path}: {each} is gone" for each in old if each not in new)
    elif not isinstance(old, dict):
        takes_more = path.endswith("/takes") and old in ("?", "+") and new == "*"
        if old != new and not takes_more:
            yield f"{path}: was {old}, is {new}"
    else:
        for key, value in old.items():
            if key in new:
                yield from breaks(value, new[key], f"{path}/{key}")
            elif key not in ("required", "choices"):  # to lose either accepts more
                yield f"{path}/{key} is gone"
        if "takes" in old and "choices" in new and "choices" not in old:
            yield f"{path} now takes only some values"
        for name, facts in new["parameters"].items() if "parameters" in old.keys() & new else ():
            if facts.get("required") and not old["parameters"].get(name, {}).get("required"):
                yield f"{path}/parameters/{name} is now required"


def documented(checkout):
    """The interface, without the members, parameters and flags that its manual does not name."""
    pages = [checkout / "README.md", *(checkout / "docs").rglob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.parent.name != "internals")
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))
    words = {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code), *PROTOCOLS, "*", "**"}

    def cut(facts):
        if "fields" in facts:
            facts["fields"] = [name for name in facts["fields"] if name in words]
        for group in facts.keys() & {"members", "parameters", "commands"}:
            facts[group] = {
                name: cut(each)
                for name, each in facts[group].items()
                if name in words or name.startswith("operand") or each.get("required")
            }
        return facts

    found = interface()
    for facts in (*found["library"].values(), found["command line"]):
        cut(facts)
    for name in ("name", "decided_by"):  # The manual calls these internal as arguments.
        found["library"]["Verdict"]["parameters"].pop(name, None)
    return found


def layout(value, indent=""):
    """JSON with each short value on one line."""
    if len(line := json.dumps(value)) <= 100 or not isinstance(value, dict):
        return line
    rows = (f"{indent} {json.dumps(k)}: {layout(v, indent + ' ')}" for k, v in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


if __name__ == "__main__":
    print(json.dumps(interface()))
