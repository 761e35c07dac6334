"""Showing the command that a model asked for, without the script that its agent puts around it.

This changes only what is shown. Any command can imitate an agent, so a script is shortened only if
all that is left out is text known here, and the one file that it reads is still named. Any other
script is shown whole.
"""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Sequence

from .text import command_line, quote

WORD = r"""(?:[\w@%+=:,./-]|'[^']*+'|"'"|\\')++"""
"""One word of the shell, in which nothing expands."""

_SHELLS = ("bash", "zsh", "sh", "dash")
_OPTIONS = frozenset(("-c", "-l", "-lc"))
_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_FOLDER = r"/(?:[\w.-]++/)*+"


def _pattern(template: str, **parts: str) -> str:
    """`template` is literal text, except that each <NAME> stands for the pattern of that name."""
    pieces = re.split(r"<(\w+)>", template)
    return "".join(parts[each] if n % 2 else re.escape(each) for n, each in enumerate(pieces))


def _claude() -> str:
    forget = r"{ \builtin unalias -- '<name>'; \builtin unset -f -- '<name>'; } >/dev/null 2>&1"
    steps = (
        r"\builtin shopt -u extglob failglob 2>/dev/null",
        "shopt -u extglob 2>/dev/null",
        forget,
    )
    step = "|".join(_pattern(f"{each} || true && ", name=_NAME) for each in steps)
    return _pattern(
        "<source><steps><fixed>eval <word><stdin> && pwd -P >| <folder>claude-<id>-cwd",
        source=rf"(?:source (?P<file>{WORD}) 2>/dev/null \|\| true && )?",
        steps=f"(?:{step})*+",
        fixed=rf"(?:\{{ 'eval' (?P<fixed>{WORD}) 2>/dev/null \|\| :; \}} && )?",
        word=f"(?P<word>{WORD})",
        stdin="(?: < /dev/null)?",
        folder=_FOLDER,
        id="[0-9a-f]++",
    )


# The SHA-256 of a fixed step of Claude Code's, which drops relative folders from LD_LIBRARY_PATH.
_FIXED = "07c0acc57691241c0cb2a53d2ad818e40110eed2a600d1a5c331945d5c393995"


def _gemini() -> str:
    return _pattern(
        "shopt -u promptvars nullglob extglob nocaseglob dotglob; _bgpids_file=<pids>\n(\n"
        "  trap 'jobs -p > \"$_bgpids_file\"' EXIT\n<text>\n)\n__code=$?\nexit $__code",
        pids=rf"(?:/dev/null|{_FOLDER}(?<=/gemini-shell-\w{{6}}/)bgpids\.tmp)",
        text="(?P<text>(?s:.*))",
    )


def _codex() -> str:
    lines = (
        '<own>="${<name>+x}"',
        '<own>="${<name>-}"',
        'if [ -n "${<own>}" ]; then',
        'if [ -n "$<own>" ] || [ -n "${<name>+x}" ]; then',
        '  if [ -z "${<name>+x}" ] || [ "${<name>-}" != "${<own>}" ]; then'
        ' export <name>="${<own>}"; else export <name>; fi',
        "else builtin unset <name> 2>/dev/null || command unset <name>; fi",
        "builtin unset <own> <own> 2>/dev/null || command unset <own> <own>",
        'if [ -n "${PATH:-}" ]; then export PATH=<tools>:"$PATH"; else export PATH=<tools>; fi',
        "fi",
        "",
    )
    parts = {"own": r"__CODEX_SNAPSHOT_\w++", "name": _NAME, "tools": "'[^':]*/codex-path'"}
    line = "|".join(_pattern(each, **parts) for each in lines)
    return _pattern(
        "<lines>if . <file> >/dev/null 2>&1; then :; fi\n<lines>exec <shell> -c <word>",
        lines=f"(?:(?:{line})\n)*+",
        file=f"(?P<file>{WORD})",
        shell=f"(?P<shell>{WORD})",
        word=f"(?P<word>{WORD})",
    )


def _hermes() -> str:
    save = "{ export -p > <new> && mv -f <new> <same>; } 2>/dev/null || rm -f <new> 2>/dev/null"
    snapshot = rf"(?P<file>{_FOLDER}hermes-snap-\w++\.sh)"
    return _pattern(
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


# A pattern is built only for a script that has its telltale, since most scripts have none.
_AGENTS = (
    ("Claude Code", " && pwd -P >| ", _claude),
    ("Gemini CLI", "_bgpids_file=", _gemini),
    ("Codex", "__CODEX_SNAPSHOT_", _codex),
    ("Hermes", "__hermes_ec=", _hermes),
)


def unquoted(word: str) -> str:
    """The value of a `WORD`."""
    return shlex.split(word)[0]


def unwrapped(argv: Sequence[str]) -> tuple[tuple[str, ...], str] | None:
    """A shell's arguments with only the model's command as the script, and what was left out."""
    # Codex first gives the shell's arguments to a launcher of its own.
    call = argv[-3:] if tuple(argv[1:2]) == ("--codex-run-as-process-setup",) else argv
    if len(call) < 3 or call[0].rpartition("/")[2] not in _SHELLS:
        return None
    shell, *options, script = call
    if not _OPTIONS.issuperset(options) or set(options) == {"-l"}:
        return None
    for agent, telltale, pattern in _AGENTS:
        if telltale not in script or not (found := re.fullmatch(pattern(), script)):
            continue
        parts = found.groupdict()
        fixed = parts.get("fixed")
        if fixed and hashlib.sha256(fixed.encode(errors="replace")).hexdigest() != _FIXED:
            return None
        if "shell" in parts and unquoted(parts["shell"]) != shell:
            return None
        command = parts["text"] if "text" in parts else unquoted(parts["word"])
        if "cwd" in parts:
            command = f"cd {parts['cwd']}; {command}"
        reads = f", which reads {quote(unquoted(parts['file']))}" if parts.get("file") else ""
        return (*argv[:-1], command), f"in a script like {agent}'s{reads}"
    return None


def shown(argv: Sequence[str]) -> str:
    """Like `command_line`, but an agent's script gives way to the command in it."""
    if found := unwrapped(argv):
        return f"{command_line(found[0])} ({found[1]})"
    return command_line(argv)
