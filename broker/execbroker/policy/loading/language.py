"""Running a rules file as Starlark."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from ... import starter
from ...base import textfile
from ...base.text import command_line
from ...errors import RulesError
from ..arguments.argv import Arguments, tool_of
from ..arguments.known_options import Tool
from ..called_as import basename
from ..execs.conditions import narrow_miss, wide_miss
from ..execs.rules import Draft, Rule
from . import codex, hosts, requests
from .builtins import Call, Mistake, as_boolean, as_list, as_string, default, grant, make_rule


def _rule(draft: Draft, call: Call) -> None:
    rule = call.rule = make_rule(call)
    for examples, wanted in ((rule.match, True), (rule.not_match, False)):
        for example in examples:
            tool = tool_of(basename(example[0]))
            if problem := _example_problem(rule, example, wanted, tool):
                # The lists of blocked options grow, which must not stop a file from loading.
                lenient = tool and tool._replace(anywhere=frozenset(), subcommands={})
                if mistake := _example_problem(rule, example, wanted, lenient):
                    raise Mistake(mistake)
                draft.warnings.append(f"{call.source}: {problem}")
    draft.rules.append(rule)


def _example_problem(
    rule: Rule, example: tuple[str, ...], wanted: bool, tool: Tool | None
) -> str | None:
    why = _example_miss(rule, example, tool)
    if wanted and why:
        return f"the rule does not match its example {command_line(example)}: {why}"
    if not wanted and not why:
        return f"the rule matches {command_line(example)}, which is in not_match"
    return None


def _example_miss(rule: Rule, example: tuple[str, ...], tool: Tool | None) -> str | None:
    """By names and arguments alone, so that a file loads alike on every machine."""
    program, name = example[0], basename(example[0])
    named = map(basename, rule.programs) if program == name else rule.programs
    if {program, name}.isdisjoint(named):
        return "it is another program"
    miss = wide_miss if rule.restricts and not rule.privileged else narrow_miss
    return miss(rule, Arguments(example[1:], tool), None)


def _starter(draft: Draft, call: Call) -> None:
    # A second call would bring back, unnoticed, the parts that the first left out.
    if draft.starter is not None:
        raise Mistake(f"there can be one starter(), and {draft.starter} has it")
    if call.positional:
        raise Mistake('starter() takes arguments by name, as in starter(without=["docker"])')
    given = call.bind(("without", *starter.SWITCHES))
    without = as_list(given.get("without", []), "without")
    for part in without:
        if as_string(part, "each item of without") not in (*starter.parts(), *starter.EMPTY_PARTS):
            known = ", ".join(starter.parts())
            raise Mistake(f"the starter has no part {part!r}; its parts are {known}")
    text = starter.text().replace("\nWITHOUT = []", f"\nWITHOUT = {without}")
    for switch in starter.SWITCHES:
        as_boolean(given.get(switch, False), switch)  # They do nothing, but users' files name them.
    draft.starter = call.source
    try:
        _run(text, starter.LABEL, starter.LABEL, draft)  # Ours needs no trial.
    except RulesError as error:
        raise Mistake(str(error).partition("\n")[0]) from None


# Each adds to the draft or raises `Mistake`. It may return anything that JSON can hold.
BUILTINS: Mapping[str, Callable[[Draft, Call], object]] = {
    "rule": _rule,
    "default": default,
    "starter": _starter,
    "grant": grant,
    **hosts.BUILTINS,
    **requests.BUILTINS,
    **codex.BUILTINS,
}

# Starlark knows files only by these two names, so that no real name can confuse the patterns.
_FILE = "<file>"
_PRELUDE_FILE = "<prelude>"

# A Python callable is not told where it was called from, so Starlark passes its stack along.
_PRELUDE = """
def {0}(*positional, **named):
    return _execbroker_call("{0}", call_stack(), positional, named)
"""

_FRAME = re.compile(rf"^  \* {_FILE}:(\d+), in ", re.MULTILINE)
_SPAN = rf"(?m)^ *--> {_FILE}:(\d+):\d+$"
_MESSAGE = r"(?m)^error: (?:StarlarkError: )?(.*)"


def evaluate(text: str, path: str, label: str, draft: Draft) -> list[Call]:
    """Add what `text` says to `draft`, and return its calls. Errors cite `path`, rules `label`."""
    text = textfile.plain(text)
    suspect = "\0" in text or not text.isascii()  # the pattern is slow to compile
    if suspect and (bad := re.search("[\0\ud800-\udfff]", text)):
        line = text.count("\n", 0, bad.start()) + 1
        raise _error(path, text, [line], "this is not UTF-8 text; save the file as UTF-8")

    from .limits import excess

    if problem := excess(text, BUILTINS):
        raise _error(path, text, [], problem)
    return _run(text, path, label, draft)


def _run(text: str, path: str, label: str, draft: Draft) -> list[Call]:
    import starlark

    calls: list[Call] = []
    mistakes: list[str] = []
    earlier = len(draft.rules)

    def call(name: str, stack: str, positional: list[object], named: dict[str, object]) -> object:
        calls.append(Call(name, positional, named, f"{label}:{_FRAME.findall(stack)[-1]}"))
        try:
            return BUILTINS[name](draft, calls[-1])
        except Mistake as mistake:
            mistakes.append(str(mistake))  # Starlark passes on only its own rendering
            raise

    dialect = starlark.Dialect.extended()
    dialect.enable_f_strings = True
    builtins = starlark.Globals.extended_by([starlark.LibraryExtension.CallStack])
    module = starlark.Module()
    module.add_callable("_execbroker_call", call)
    prelude = "".join(map(_PRELUDE.format, BUILTINS))
    starlark.eval(module, starlark.parse(_PRELUDE_FILE, prelude, dialect), builtins)
    try:
        starlark.parse(_FILE, text, dialect)  # as written, so that a syntax error has its own line
        # The binding converts the last expression's value, and fails on one such as a function.
        starlark.eval(module, starlark.parse(_FILE, f"{text}\nNone", dialect), builtins)
    except starlark.StarlarkError as error:
        report = str(error)
        lines = [int(line) for line in _FRAME.findall(report) + re.findall(_SPAN, report)]
        raise _error(path, text, lines, mistakes[0] if mistakes else _problem(report)) from None
    for rule, problem in codex.failed_examples(draft.rules[earlier:]):
        raise _error(path, text, [int(rule.source.rpartition(":")[2])], problem)
    return calls


def _problem(report: str) -> str:
    """Starlark's message, reworded where it speaks of its own insides."""
    message = found[1] if (found := re.search(_MESSAGE, report)) else report
    if "Evaluator.set_loader" in message:
        return "load() is not available; give each rules file to execbroker"
    if f"--> {_PRELUDE_FILE}:" in report and "stack overflow" not in message:
        return f"a rule takes only strings and lists of them, bools and grants ({message})"
    head, _, expected = message.partition(", expected one of ")
    if expected.count(", ") > 4:
        return f"{head}; look for a missing comma, bracket or quote just before it"
    return message


def _error(path: str, text: str, lines: list[int], problem: str) -> RulesError:
    """`lines` runs from the outermost call to the fault."""
    if not lines:
        return RulesError(textfile.cite(path, problem))
    called = f" (called from line {lines[0]})" if lines[0] != lines[-1] else ""
    return RulesError(textfile.cite(path, problem + called, lines[-1], text))
