"""Whether an approval may be remembered, and for which leading arguments.

`git push origin` can be remembered exactly, or as the prefix `git push`. A bare `bash` cannot be
remembered at all, because it runs whatever it is fed. A command that is in doubt is asked again.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..base.programs import is_interpreter
from ..base.ssh_command import SshCommand
from ..model import ExecRequest


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These start whichever program their arguments name.
_LAUNCHERS = r"""(?x)
    env|xargs|parallel|find|sudo|doas|su|runuser|pkexec|run0|sg|newgrp|nice|ionice|chrt|nohup
    |taskset|timeout|time|watch|setsid|setpriv|setarch|prlimit|stdbuf|flock|chroot|unshare|nsenter
    |bwrap|firejail|fakeroot|systemd-run|script|screen|tmux|strace|ltrace|gdb|lldb|valgrind|perf
    |ssh|npx|pnpx|bunx|uvx|pipx|at|batch|ipython3?|irb|sed|vim?|nvim|emacs|sqlite3|psql|mysql"""
# These take commands or arguments from stdin, which a question cannot show.
_FED_BY_STDIN = frozenset({"xargs", "parallel", "at", "batch"})
# With `python -m`, these modules run other code that their arguments or stdin supply.
_OPEN_MODULES = _words("asyncio cProfile code IPython pdb profile runpy sqlite3 timeit trace")
# How many words make up each tool's subcommand: one in `git push`, two in `gh pr view`.
_SUBCOMMANDS = dict.fromkeys(
    _words(
        """git hg svn npm pnpm yarn pip pip3 uv poetry cargo go gem bundle apt apt-get brew conda
        dnf helm systemctl terraform tofu docker podman kubectl"""
    ),
    1,
) | dict.fromkeys(_words("gh aws az gcloud"), 2)
# These subcommands have subcommands of their own, as in `docker compose up`.
_GROUPS = _words("compose container image network volume system remote stash pip tool")
# These subcommands can run any program, so they are never offered as a prefix.
_LAUNCHING = _words("run exec x dlx debug submodule bisect rebase config")
_WORD = re.compile(r"[a-z][a-z0-9:-]*")
_PLAIN_PUSH_OPTION = r"""(?x)
    -[uqvn46]+|--(set-upstream|quiet|verbose|dry-run|porcelain|progress|atomic|all|tags
    |follow-tags)"""
_MODULE = re.compile(r"[A-Za-z_][\w.]*")
# An argument that may make a program read commands from stdin, such as `-`, `-i` or `/dev/stdin`.
_STDIN = re.compile(r"-|-[a-zA-Z]{0,2}[is][a-zA-Z]{0,2}|--(login|shell|interactive)|/(dev|proc)/.*")


class Scope(NamedTuple):
    """The ways in which an approval of one command may be remembered."""

    exact: bool
    """Whether the command as it stands may be remembered."""
    prefix: tuple[str, ...] | None = None
    """The leading arguments to offer as a prefix, or None if no prefix is safe."""
    shortest: int = 0
    """The fewest arguments that a remembered prefix must have to cover this command."""


def scope_of(request: ExecRequest) -> Scope:
    names = {os.path.basename(name) for name in (request.path, request.program, *request.argv[:1])}
    args = request.argv[1:]
    if "ssh" in names:
        return Scope(_ssh_says_all(args))
    if any(re.fullmatch(_LAUNCHERS, name) for name in names):
        return Scope(not names & _FED_BY_STDIN and _launches_one_thing(args))
    if any(map(is_interpreter, names)):
        return _of_interpreter(names, args)
    if names & {"gpg", "gpg2", "ssh-keygen"}:
        return _of_signer(args)
    if "git" in names and args[:1] == ("push",) and not _is_plain_push(args[1:]):
        return Scope(True)
    tool = next((name for name in sorted(names) if name in _SUBCOMMANDS), None)
    if tool is not None:
        return _offering(_subcommand(tool, args))
    # For an unknown tool, a first argument that names no file is taken to be a subcommand.
    named = args and _WORD.fullmatch(args[0]) and not os.path.lexists(f"{request.cwd}/{args[0]}")
    if named and args[0] in _LAUNCHING:
        return Scope(True)
    if request.writable:
        return _offering(args[:1] if named else None)
    return Scope(True, args[:1] if named else ())


def _offering(prefix: tuple[str, ...] | None) -> Scope:
    """A scope that offers this prefix, and that no shorter remembered prefix covers."""
    return Scope(True, prefix, len(prefix or ()))


def _is_plain_push(args: tuple[str, ...]) -> bool:
    """Whether it can neither overwrite nor delete, and names a remote and not an address."""
    words = [word for word in args if not re.fullmatch(_PLAIN_PUSH_OPTION, word)]
    return all(re.fullmatch(r"\w[\w.-]*", remote) for remote in words[:1]) and all(
        re.fullmatch(r"\w[^:]*(:.+)?", refspec) for refspec in words[1:]
    )


def _of_signer(args: tuple[str, ...]) -> Scope:
    """These can also export a key. The only prefix is git's way to sign a file with SSH."""
    files = [word for word in args[5:] if word != "-U"]
    if args[:5] != ("-Y", "sign", "-n", "git", "-f") or any(w.startswith("-") for w in files):
        return Scope(True)
    # A key that the config spells out is passed in a temporary file, with a new name each time.
    return _offering(args[:5] if ".git_signing_key_" in "".join(files[:1]) else args[:6])


def _subcommand(tool: str, args: tuple[str, ...]) -> tuple[str, ...] | None:
    if tool in ("npm", "pnpm", "yarn") and args[:1] == ("run",):
        return args[:2] if args[1:] and _WORD.fullmatch(args[1]) else None
    count = 2 if args and args[0] in _GROUPS else _SUBCOMMANDS[tool]
    words = args[:count]
    plain = len(words) == count and all(map(_WORD.fullmatch, words))
    return words if plain and _LAUNCHING.isdisjoint(words) else None


def _launches_one_thing(args: tuple[str, ...]) -> bool:
    """Whether a launcher's arguments say all that it runs, unlike `sudo -i` or `env bash`."""
    for index, word in enumerate(args):
        name = os.path.basename(word)
        if _STDIN.fullmatch(word) or name in _FED_BY_STDIN:
            return False
        if is_interpreter(name):
            return _of_interpreter({name}, args[index + 1 :]).exact
    # A lone operand may be a host, a user or a folder, as in `ssh host`, which opens a shell.
    operands = [
        word
        for before, word in zip(("", *args), args, strict=False)
        if not word.startswith("-") and not before.startswith("-") and "=" not in word
    ]
    return len(operands) >= 2 and not re.fullmatch(_LAUNCHERS, os.path.basename(operands[-1]))


def _ssh_says_all(args: tuple[str, ...]) -> bool:
    """Whether these words say all that the login is used for. A remote shell, a tunnel or a
    command that the server expands could each carry a push whose refs nobody has read."""
    command = SshCommand.read(args)
    if command.objection or not command.only_logs_in:
        return False
    if command.service is not None:
        return True
    parts = re.split(r"[;&|]+", command.remote)
    return re.fullmatch(r"[\w@%+=:,./~ ;&|-]+", command.remote) is not None and all(
        _launches_one_thing((command.destination, *part.split())) for part in parts
    )


def _of_interpreter(names: set[str], args: tuple[str, ...]) -> Scope:
    """An interpreter can be remembered only if its arguments name the code that it runs."""
    if names <= {"make", "gmake", "bmake"}:
        return Scope(not any(word.endswith("-") or "/dev/" in word for word in args))
    if names & {"busybox", "toybox"}:
        return Scope(False)
    if args[:1] == ("-m",) and any(name.startswith(("python", "pypy")) for name in names):
        if not args[1:] or not _MODULE.fullmatch(args[1]) or args[1] in _OPEN_MODULES:
            return Scope(False)
        rest = _subcommand(args[1], args[2:]) if args[1] in _SUBCOMMANDS else ()
        return _offering(None if rest is None else (*args[:2], *rest))
    if args[:1] in (("-c",), ("-lc",), ("-ec",), ("-e",)):
        args = args[1:]
    return Scope(
        bool(args) and not args[0].startswith(("-", "+")) and not _STDIN.fullmatch(args[0])
    )
