"""Showing the command that a model asked for, without the script that its agent puts around it.

This changes only what is shown. Any command can imitate an agent, so only the steps that are known
here are left out, and the files that those run are still named. Whatever else the script holds,
such as a step that the agent has gained in an update, is shown after the command.
"""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from .text import command_line, printable, quote

WORD = r"""(?:[\w@%+=:,./-]|'[^']*+'|"'"|\\')++"""
"""One word of the shell, in which nothing expands."""

_SHELLS = ("bash", "zsh", "sh", "dash")
_OPTIONS = frozenset(("-c", "-l", "-lc"))
_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_FOLDER = r"/(?:[\w.-]++/)*+"
_SHORT_WORD = WORD.removesuffix("++") + "{1,200}+"  # A search for `WORD` could take quadratic time.
_GAP = "\0"  # stands for what was left out, since no argument can hold it
_LONGEST_NOTE = 2000


class Unwrapped(NamedTuple):
    argv: tuple[str, ...]
    """The shell's arguments, with only the model's command as the script."""
    note: str
    """What was around the command, as printable text. It includes `unknown`."""
    unknown: str
    """The text around the command that is no known step."""


def _pattern(template: str, **parts: str) -> str:
    """`template` is literal text, except that each <NAME> stands for the pattern of that name."""
    pieces = re.split(r"<(\w+)>", template)
    return "".join(parts[each] if n % 2 else re.escape(each) for n, each in enumerate(pieces))


def _claude() -> list[str]:
    forget = r"{ \builtin unalias -- '<name>'; \builtin unset -f -- '<name>'; } >/dev/null 2>&1"
    steps = (
        "source <file> 2>/dev/null || true && ",
        r"\builtin shopt -u extglob failglob 2>/dev/null || true && ",
        "shopt -u extglob 2>/dev/null || true && ",
        f"{forget} || true && ",
        "{ 'eval' <fixed> 2>/dev/null || :; } && ",
        r'{ { \builtin test -x <guard>/rm && PATH="/bin:${PATH-}" <same>/rm -f >/dev/null'
        r' && \builtin test -x /bin/sh && \builtin export PATH=<same>"${PATH:+:$PATH}"'
        r" && \builtin shopt -s checkhash; } 2>/dev/null || :; } && ",
        " && pwd -P >| <folder>claude-<id>-cwd",
    )
    parts = {
        "file": f"(?P<file>{_SHORT_WORD})",
        "name": _NAME,
        "fixed": f"(?P<fixed>{_SHORT_WORD})",
        "guard": r"(?P<guard>/[\w@./-]*/rm-guard/[0-9a-f]++)",
        "same": "(?P=guard)",
        "folder": _FOLDER,
        "id": "[0-9a-f]++",
    }
    core = rf"(?<!\S)eval (?P<word>{WORD})(?: < /dev/null(?!\S))?"
    return [core, *(_pattern(each, **parts) for each in steps)]


# The SHA-256 of a fixed step of Claude Code's, which drops relative folders from LD_LIBRARY_PATH.
_FIXED = "07c0acc57691241c0cb2a53d2ad818e40110eed2a600d1a5c331945d5c393995"


def _gemini() -> list[str]:
    trap = re.escape("  trap 'jobs -p > \"$_bgpids_file\"' EXIT\n")
    return [
        rf"(?s)\(\n(?:{trap})?(?:(?P<text>.*)\n\)\n|.*)",
        re.escape("shopt -u promptvars nullglob extglob nocaseglob dotglob; "),
        rf"_bgpids_file=(?:/dev/null|{_FOLDER}(?<=/gemini-shell-\w{{6}}/)bgpids\.tmp)\n",
        re.escape("__code=$?\nexit $__code"),
    ]


def _codex() -> list[str]:
    lines = (
        '<own>="${<name>+x}"',
        '<own>="${<name>-}"',
        'if [ -n "${<own>}" ]; then',
        'if [ -n "$<own>" ] || [ -n "${<name>+x}" ]; then',
        '  if [ -z "${<name>+x}" ] || [ "${<name>-}" != "${<own>}" ]; then'
        ' export <name>="${<own>}"; else export <name>; fi',
        "else builtin unset <name> 2>/dev/null || command unset <name>; fi",
        "builtin unset <own> <own> 2>/dev/null || command unset <own> <own>",
        'if [ -n "${PATH:-}" ]; then export PATH=<tools>:"$PATH"; else export PATH=<same>; fi',
        "if . <file> >/dev/null 2>&1; then :; fi",
        "fi",
    )
    parts = {"own": r"__CODEX_SNAPSHOT_\w++", "name": _NAME}
    parts |= {"tools": "'(?P<tools>[^':]*/codex-path)'", "same": "'(?P=tools)'"}
    parts["file"] = f"(?P<file>{_SHORT_WORD})"
    core = rf"(?m)^exec (?P<shell>{_SHORT_WORD}) -c (?P<word>{WORD})"
    return [core, *(rf"(?<![^\n{_GAP}]){_pattern(each, **parts)}\n" for each in lines)]


def _hermes() -> list[str]:
    save = "{ export -p > <new> && mv -f <new> <same>; } 2>/dev/null || rm -f <new> 2>/dev/null"
    snapshot = rf"(?P<file>{_FOLDER}hermes-snap-\w++\.sh)"
    whole = _pattern(
        "<source>builtin cd -- <cwd> || exit 126\neval <word>\n__hermes_ec=$?\numask 077\n<save>"
        "printf '\\n<mark>%s<mark>\\n' \"$(pwd -P)\"\nexit $__hermes_ec",
        source=rf"(?:source {snapshot} >/dev/null 2>&1 \|\| true\n)?",
        cwd=rf"(?P<cwd>~|\$HOME(?:/{WORD})?|{WORD})",
        word=f"(?P<word>{WORD})",
        save="(?:{})?".format(
            _pattern(f"{save} || true\n", new=r"(?P=file)\.tmp\.\$BASHPID", same="(?P=file)")
        ),
        mark=r"__HERMES_CWD_\w++",
    )
    return [rf"\A{whole}"]


# Each function gives the pattern of the step that holds the model's command, and then those of
# the other steps. It is called only for a script that has a telltale, since most have none.
_AGENTS = (
    ("Claude Code", (" && pwd -P >| ", "/shell-snapshots/snapshot-"), cache(_claude)),
    ("Gemini CLI", ("_bgpids_file=", "shopt -u promptvars "), cache(_gemini)),
    ("Codex", ("__CODEX_SNAPSHOT_",), cache(_codex)),
    ("Hermes", ("__hermes_ec=",), cache(_hermes)),
)


def unquoted(word: str) -> str:
    """The value of a `WORD`."""
    return shlex.split(word)[0]


def unwrapped(argv: Sequence[str]) -> Unwrapped | None:
    """The model's command, if this is a shell that was given an agent's script."""
    # Codex first gives the shell's arguments to a launcher of its own.
    call = argv[-3:] if tuple(argv[1:2]) == ("--codex-run-as-process-setup",) else argv
    if len(call) < 3 or call[0].rpartition("/")[2] not in _SHELLS:
        return None
    shell, *options, script = call
    if not _OPTIONS.issuperset(options) or set(options) == {"-l"}:
        return None
    readings = (
        _read(agent, patterns(), argv, shell)
        for agent, telltales, patterns in _AGENTS
        if any(each in script for each in telltales) and _GAP not in script
    )
    # The model's command may itself look like another agent's script.
    return min(filter(None, readings), key=lambda each: len(each.unknown), default=None)


def _read(agent: str, patterns: list[str], argv: Sequence[str], shell: str) -> Unwrapped | None:
    script, (core, *steps) = argv[-1], patterns
    if not (candidates := list(re.finditer(core, script))):
        return None
    found = candidates[-1]
    parts = found.groupdict()
    command = unquoted(parts["word"]) if "word" in parts else parts["text"]
    if command is None or ("shell" in parts and unquoted(parts["shell"]) != shell):
        return None
    if "cwd" in parts:
        command = f"cd {parts['cwd']}; {command}"
    facts: list[str] = []

    def leave_out(step: re.Match[str]) -> str:
        named = step.groupdict()
        fixed = named.get("fixed")
        if fixed and hashlib.sha256(fixed.encode(errors="replace")).hexdigest() != _FIXED:
            return step[0]
        if named.get("file"):
            facts.append(f"reads {quote(unquoted(named['file']))}")
        if named.get("guard"):
            facts.append(f"takes rm from {quote(named['guard'])}")
        if named.get("tools"):
            facts.append(f"puts {quote(named['tools'])} on PATH")
        return _GAP

    leave_out(found)
    sides = [script[: found.start()], script[found.end() :]]
    for step in steps:
        sides = [re.sub(step, leave_out, side) for side in sides]
    if steps and not any(_GAP in side for side in sides):
        return None
    pieces = (each.strip().removesuffix(" &&") for each in _GAP.join(sides).split(_GAP))
    unknown = " ... ".join(filter(None, pieces))
    if unknown:
        facts.insert(0, f"also runs `{printable(unknown)}`")
    does = f", which {' and '.join(facts)}" if facts else ""
    if len(does) > _LONGEST_NOTE:
        return None
    return Unwrapped((*argv[:-1], command), f"in a script like {agent}'s{does}", unknown)


def shown(argv: Sequence[str]) -> str:
    """Like `command_line`, but an agent's script gives way to the command in it."""
    if found := unwrapped(argv):
        return f"{command_line(found.argv)} ({found.note})"
    return command_line(argv)
