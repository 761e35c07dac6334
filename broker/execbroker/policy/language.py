"""Running a rules file as Starlark."""

from __future__ import annotations

import re

from ..errors import RulesError
from ..text import printable
from .arguments import Mistake, make_rule
from .rules import Rule

# Starlark knows files only by these two names, so that no real name can confuse the patterns.
_FILE = "<file>"
_PRELUDE_FILE = "<prelude>"

# A Python callable is not told where it was called from, so Starlark passes its stack along.
_PRELUDE = """
def rule(*positional, **named):
    _execbroker_rule(call_stack(), positional, named)
"""

_FRAME = re.compile(rf"^  \* {_FILE}:(\d+), in ", re.MULTILINE)
_SPAN = re.compile(rf"^ *--> {_FILE}:(\d+):\d+$", re.MULTILINE)
_MESSAGE = re.compile(r"^error: (?:StarlarkError: )?(.*)", re.MULTILINE)


def evaluate(text: str, path: str, label: str) -> list[Rule]:
    """The rules that `text` makes. Errors cite `path`, and rules `label`."""
    import starlark

    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if bad := re.search("[\0\ud800-\udfff]", text):
        line = text.count("\n", 0, bad.start()) + 1
        raise _error(path, text, [line], "this is not UTF-8 text; save the file as UTF-8")

    rules: list[Rule] = []
    mistakes: list[str] = []

    def add_rule(stack: str, positional: list[object], named: dict[str, object]) -> None:
        try:
            rules.append(make_rule(positional, named, f"{label}:{_FRAME.findall(stack)[-1]}"))
        except Mistake as mistake:
            mistakes.append(str(mistake))  # Starlark passes on only its own rendering
            raise

    dialect = starlark.Dialect.extended()
    dialect.enable_f_strings = True
    builtins = starlark.Globals.extended_by([starlark.LibraryExtension.CallStack])
    module = starlark.Module()
    module.add_callable("_execbroker_rule", add_rule)
    starlark.eval(module, starlark.parse(_PRELUDE_FILE, _PRELUDE, dialect), builtins)
    try:
        starlark.parse(_FILE, text, dialect)  # as written, so that a syntax error has its own line
        # The binding converts the last expression's value, and fails on one such as a function.
        starlark.eval(module, starlark.parse(_FILE, f"{text}\nNone", dialect), builtins)
    except starlark.StarlarkError as error:
        report = str(error)
        lines = [int(line) for line in _FRAME.findall(report) + _SPAN.findall(report)]
        raise _error(path, text, lines, mistakes[0] if mistakes else _problem(report)) from None
    return rules


def _problem(report: str) -> str:
    """Starlark's message, reworded where it speaks of its own insides."""
    message = found[1] if (found := _MESSAGE.search(report)) else report
    if "Evaluator.set_loader" in message:
        return "load() is not available; give each rules file to execbroker"
    if f"--> {_PRELUDE_FILE}:" in report and "stack overflow" not in message:
        return f"rule() takes only strings and lists of them, or a bool for watch ({message})"
    head, _, expected = message.partition(", expected one of ")
    if expected.count(", ") > 4:
        return f"{head}; look for a missing comma, bracket or quote just before it"
    return message


def _error(path: str, text: str, lines: list[int], problem: str) -> RulesError:
    """`lines` runs from the outermost call to the fault."""
    if not lines:
        return RulesError(printable(f"{path}: {problem}"))
    called = f" (called from line {lines[0]})" if lines[0] != lines[-1] else ""
    message = printable(f"{path}:{lines[-1]}: {problem}{called}")
    source = "".join(text.split("\n")[lines[-1] - 1 : lines[-1]]).strip()
    return RulesError(f"{message}\n    {printable(source[:200])}" if source else message)
