"""Observes the installed execbroker, so that the tests can compare it with the release.

Run by the Python of a built checkout of the release, this writes the JSON files in
tests/fixtures/released/f1210e2. Never write them with newer code: they would then prove nothing.

    RELEASE/.venv/bin/python tests/release/released.py record
"""

import argparse
import dataclasses
import importlib
import importlib.metadata
import inspect
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import msgspec

import execbroker
from execbroker import Answer, EscalateServer, ExecRequest, Grant, Policy, Settings, Verdict

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures/released/f1210e2"


def fixture(name):
    return json.loads((FIXTURES / name).read_text())


def as_json(value):
    return json.loads(json.dumps(value))


# ---- Names, signatures and flags

# The release's manual calls these internal.
INTERNAL = {"Policy.explain", "Policy.grants", "Policy.asks"}
NO_CONSTRUCTOR = {
    "EscalationSession",
    "BlockingSession",
    "SandboxProcess",
    "Terminal",
    "DropInShell",
}
PROTOCOLS = {"__call__", "__or__", "__enter__", "__exit__", "__aenter__", "__aexit__"}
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


# ---- The starter policy and settings

# For the starter's rules that carry no examples of their own.
MORE_EXAMPLES = """git status; git fetch origin; git pull; git clone https://example.com/app.git;
git remote update; git pull --set-upstream origin main; git submodule update --init;
git sparse-checkout set src; git config --global user.name Ada; git config set --global a.b c;
gh search repos x; python3 -m pip install rich; python3 pip --ignore-installed; uv sync;
uv pip install rich; uv run pytest; cargo vendor; docker image ls; ls -l"""


def starter_request(command):
    argv = tuple(shlex.split(command))
    return ExecRequest(program=f"/opt/tools/{argv[0]}", argv=argv, cwd="/srv/app")


def starter_question(policy, command):
    request = starter_request(command)
    verdict = policy(request)
    return execbroker.Question(
        id="",
        request=request,
        rule=verdict.rule,
        reason=verdict.reason,
        where="host",
        workspace="/srv/app",
        session="",
        surface="cli",
    )


def starter_verdict(policy, command):
    return as_json(dataclasses.asdict(policy(starter_request(command))))


def starter_settings():
    """The starter's values on each surface: as it is written, and with every example turned on."""
    text = (FIXTURES / "config.toml").read_text()
    texts = {"as written": text, "examples on": re.sub(r"(?m)^#(?=\S)", "", text)}
    found = {}
    for name, each in texts.items():
        for surface in ("cli", "gateway", "cron"):
            values = as_json(msgspec.to_builtins(Settings.parse(each).for_surface(surface)))
            found[f"{name}, {surface}"] = {k: v for k, v in values.items() if k[0] != "_"}
    return found


def _record_starter():
    from execbroker.runtime.memory import _rule_key  # where the release has it

    policy = Policy.load(FIXTURES / "starter.rules")
    commands = [shlex.join(e) for rule in policy._rules for e in (*rule.match, *rule.not_match)]
    found = {}
    for command in commands + [each.strip() for each in MORE_EXAMPLES.split(";")]:
        found[command] = {"verdict": starter_verdict(policy, command)}
        if found[command]["verdict"]["ask"]:
            found[command]["key"] = _rule_key(policy, starter_question(policy, command))
    return found


# ---- Approvals. Each command touches ../outside/marker, which the sandbox cannot write.

GRANT_RULE = """rule("touch", action="escalate", ask=True, env=["TZ"], children=["git-*"],
    unless=[["--help"]], grant=grant(write=["../outside"], secrets=["DUMMY_TOKEN"]))"""
CODEX_RULE = 'prefix_rule(pattern=["touch"], decision="prompt")'


def _callable_policy(request):
    if request.argv[0] != "touch":
        return Verdict.run()
    return Verdict.escalate("It leaves a mark.", ask=True, grant=Grant(write=["../outside"]))


# The policy, the command, and whether the answer was for the prefix.
APPROVALS = {
    "grant": (Policy.parse(GRANT_RULE, "mine.rules"), "touch ../outside/marker", False),
    "prefix": (Policy.parse(GRANT_RULE, "mine.rules"), "touch -m ../outside/marker", True),
    "masked": (
        Policy.parse(GRANT_RULE, "mine.rules"),
        "touch -- ../outside/marker --token=dummy-value",
        False,
    ),
    "codex": (Policy.parse(CODEX_RULE, "default.rules"), "touch ../outside/marker", False),
    "callable": (_callable_policy, "touch ../outside/marker", False),
}


def machine_paths(workspace):
    """What differs between machines in an approvals file, by the word that stands in for it."""
    return {"@WORKSPACE@": str(workspace), "@TOUCH@": os.path.realpath(shutil.which("touch"))}


def approve_always(name, workspace):
    """Answer "always" for real, and return the approvals file."""
    policy, command, prefix = APPROVALS[name]
    server = EscalateServer(
        policy, workspace=workspace, approver=lambda _: Answer("always", prefix=prefix)
    )
    result = server.exec_blocking(command, timeout=60)
    assert result.exit_code == 0, result
    (file,) = (Path.home() / ".local/state/execbroker/approvals").iterdir()
    text = file.read_text()
    file.unlink()
    for word, path in machine_paths(workspace).items():
        text = text.replace(path, word)
    return text


def record():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        for folder in ("home", "workspace", "outside"):
            os.mkdir(f"{scratch}/{folder}")
        os.environ.clear()
        os.environ.update(HOME=f"{scratch}/home", PATH="/usr/bin:/bin")
        for name in APPROVALS:
            text = approve_always(name, f"{scratch}/workspace")
            (FIXTURES / f"approval-{name}.json").write_text(text)
        observed = {
            "verdicts": _record_starter(),
            "settings": starter_settings(),
            "interface": interface(),
        }
    for name, value in observed.items():
        (FIXTURES / f"{name}.json").write_text(_layout(value) + "\n")


def _layout(value, indent=""):
    """JSON with each short value on one line."""
    if len(line := json.dumps(value)) <= 100 or not isinstance(value, dict):
        return line
    rows = (f"{indent} {json.dumps(k)}: {_layout(v, indent + ' ')}" for k, v in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


if __name__ == "__main__":
    {"record": record, "interface": lambda: print(json.dumps(interface()))}[sys.argv[1]]()
