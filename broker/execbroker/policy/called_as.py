"""The programs that one exec amounts to, for rules that match widely. No I/O."""

from __future__ import annotations

import shlex
from contextlib import suppress
from typing import NamedTuple

from ..model import ExecRequest

# These run the applet that their first argument names, with no exec for a gate to see.
_MULTI_CALL = frozenset({"busybox", "toybox"})
_ENV_SHORT_WITH_VALUE = "aCPu"
_ENV_LONG_WITH_VALUE = frozenset({"--argv0", "--chdir", "--unset"})


class View(NamedTuple):
    """One program that an exec runs, with the arguments that it sees."""

    path: str
    """As called."""
    file: str
    """With links resolved, where that is known."""
    called: tuple[str, ...]
    """The names by which it was called."""
    args: tuple[str, ...]


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def views(request: ExecRequest) -> list[View]:
    """List the program, its interpreter, and any command that `env` or busybox will run."""
    args = request.argv[1:]
    called: tuple[str, ...] = (basename(request.path),)
    if request.interpreter is None and not request.shebang:
        # A multi-call binary chooses what to be by argv[0]; a login shell's starts with "-".
        # The kernel drops a script's argv[0], so there it means nothing.
        if request.argv and (argv0 := basename(request.argv[0]).removeprefix("-")) != called[0]:
            called += (argv0,)
        found = [View(request.path, request.program, called, args)]
    else:
        written = request.shebang[0] if request.shebang else request.interpreter or ""
        tail = (request.path, *args)
        found = [
            View(request.path, request.program, called, args),
            _view(written, (*request.shebang[1:], *tail), request.interpreter),
        ]
        if basename(written) == "env" and (command := env_command(request.shebang[1:])):
            found.append(_view(command[0], (*command[1:], *tail)))
    last = found[-1]
    if last.args and last.called[-1] in _MULTI_CALL:
        found.append(_view(last.args[0], last.args[1:]))
    return found


def _view(path: str, args: tuple[str, ...], file: str | None = None) -> View:
    return View(path, file or path, (basename(path),), args)


def is_own_interpreter(request: ExecRequest) -> bool:
    """Whether this is the second half of starting a `#!/usr/bin/env` script."""
    parent = request.parent
    if request.gate != "trace" or parent is None or not parent.shebang:
        return False
    if basename(parent.shebang[0]) != "env":
        return False
    named = env_command(parent.shebang[1:])
    return bool(named) and basename(named[0]) == basename(request.path)


def env_command(arguments: tuple[str, ...]) -> list[str]:
    """The command that `env` runs, given the rest of a `#!` line."""
    # Linux splits the line only under -S, other systems always: split always, which is wider.
    line = " ".join(arguments).replace("\\_", " ")
    words = line.split()
    if any(char in line for char in "'\"\\#"):
        with suppress(ValueError):
            words = shlex.split(line, comments=True)
    while words and (words[0].startswith("-") or "=" in words[0]):
        word = words.pop(0)
        if word.startswith("--split-string="):
            words[:0] = word.partition("=")[2].split()
        elif word in _ENV_LONG_WITH_VALUE:
            del words[:1]
        elif word.startswith("-") and not word.startswith("--"):
            for end, letter in enumerate(word[1:], 2):
                if letter == "S":
                    words[:0] = word[end:].split()
                    break
                if letter in _ENV_SHORT_WITH_VALUE:
                    if end == len(word):
                        del words[:1]
                    break
    return words
