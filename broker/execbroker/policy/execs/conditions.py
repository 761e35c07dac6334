"""Whether a rule's conditions hold, once its program has matched.

Each function returns the reason for a miss, or None for a match. `check` shows these reasons, so
its explanation comes from the same code as the verdict.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ...base.paths import within, within_any
from ...base.text import quote
from ...model import ExecRequest
from ..arguments.argv import Arguments
from ..arguments.known_options import TOOLS
from ..called_as import basename, views
from .rules import Prefix, Rule

# No value of these keys names a program, a file or an address.
_GIT_SETTING = r"""(?isx)
    (core\.(quotepath|abbrev|longpaths|precomposeunicode)|(color|advice|column)\.[\w.]+
    |diff\.(mnemonicprefix|noprefix)|protocol\.version|gc\.auto|maintenance\.auto
    |http\.postbuffer|push\.autosetupremote|user\.(name|email))(=.*)?"""
_PYTHON = r"(python|pypy)[\d.]*"
_PYTHON_FLAGS = r"-[bBEIOPqsSu]+"


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(quote, sorted(words)))


def _show(prefix: Prefix) -> str:
    return " ".join(map(_any_of, prefix))


def _wrong_arguments(rule: Rule) -> str:
    if not rule.args:
        return "it takes no arguments (exact)"
    differ = "are not exactly" if rule.exact else "do not start with"
    return f"the arguments {differ} {_show(rule.args)}"


def wide_miss(rule: Rule, args: Arguments, request: ExecRequest | None) -> str | None:
    """For deny and ask: a doubt counts as a match. With no request, only arguments count."""
    if not args.could_start(rule.args, exact=rule.exact):
        return _wrong_arguments(rule)
    if rule.has and rule.has.isdisjoint(args.spellings):
        return f"no argument is {_any_of(rule.has)}"
    for prefix in rule.unless:
        if args.surely_starts(prefix):
            return f"unless exempts {_show(prefix)}"
    if rule.ssh_use and (why := _other_ssh_use(rule, args, request)):
        return why
    if request is None:
        return None
    if why := _exempt(rule, request):
        return why
    if rule.cwd:
        folders = (*rule.cwd, *map(os.path.realpath, rule.cwd))
        moved = os.path.realpath(os.path.join(request.cwd, *args.folders))
        if not within_any(request.cwd, folders) and not within_any(moved, folders):
            return f"the folder is not within {_any_of(rule.cwd)}"
    if rule.parent and not _descends(request, rule.parent):
        return f"it does not descend from {_any_of(rule.parent)}"
    return None


def _exempt(rule: Rule, request: ExecRequest) -> str | None:
    if rule.sandboxed and request.where != "sandbox":
        return "the rule is for the sandbox, and the caller has been escalated"
    if rule.skip_stubs and request.shebang and request.writable:
        return "the rule skips stubs, and this is a script that the sandbox can write"
    if rule.skip_stubs and request.own_folder:
        return "the rule skips stubs, and the caller has chosen a folder in place of the grant's"
    return None


def _descends(request: ExecRequest, programs: frozenset[str]) -> bool:
    ancestor = request.parent
    while ancestor is not None:
        for path, file, called, _ in views(ancestor):
            if not programs.isdisjoint((*called, basename(file), path, file)):
                return True
        ancestor = ancestor.parent
    return False


def narrow_miss(rule: Rule, args: Arguments, request: ExecRequest | None) -> str | None:
    """For what a rule permits: a doubt counts as a miss."""
    why = _narrow_miss(rule, args, request)
    if not why or not rule.ask:
        return why
    if (plain := _without_harmless_options(args, rule.programs)) is not args:
        why = _narrow_miss(rule, plain, request)
    # It asks about `npm pub` as about `npm publish`, so a yes must give the same.
    if why and any(not _narrow_miss(rule, other, request) for other in plain.respelled()):
        return None
    return why


def _without_harmless_options(args: Arguments, programs: Iterable[str]) -> Arguments:
    """Drop the leading options that do not change what a command does with its access.

    A rule that asks reads past these, so that a yes gives what the rule describes.
    """
    words = list(args.words)
    if args.tool is TOOLS["git"]:
        for position in reversed(args.global_positions):
            setting = "".join(words[position + 1 : position + 2])
            if words[position] == "-c" and re.fullmatch(_GIT_SETTING, setting):
                del words[position : position + 2]
    elif all(re.fullmatch(_PYTHON, basename(program)) for program in programs):
        while words and re.fullmatch(_PYTHON_FLAGS, words[0]):
            del words[0]
    return args if len(words) == len(args.words) else Arguments(words, args.tool)


def _narrow_miss(rule: Rule, args: Arguments, request: ExecRequest | None) -> str | None:
    literal = args.starts(rule.args)
    if rule.exact:
        if not literal or len(args.words) != len(rule.args):
            return _wrong_arguments(rule)
    elif not literal and not args.surely_starts(rule.args):
        if not args.could_start(rule.args):
            return _wrong_arguments(rule)
        if any(other.surely_starts(rule.args) for other in args.respelled()):
            return f"only a rule that denies or asks covers another name for {_show(rule.args)}"
        return args.obstacle() or f"an option that is not known precedes {_show(rule.args)}"
    spelled_out = len(rule.args) if literal else 0
    if rule.privileged and (obstacle := args.obstacle(spelled_out)):
        return obstacle
    if rule.has and rule.has.isdisjoint(args.sure_spellings):
        return f"no argument is {_any_of(rule.has)}"
    for prefix in rule.unless:
        if args.could_start(prefix):
            return f"unless exempts {_show(prefix)}"
    if rule.ssh_use and (why := _other_ssh_use(rule, args, request) or _ssh_objection(args)):
        return why
    if request is None:
        return None
    if why := _exempt(rule, request):
        return why
    if rule.cwd and not within_any(request.cwd, rule.cwd):
        return f"the folder is not within {_any_of(rule.cwd)}"
    if rule.cwd and args.folders:
        return "the rule has a cwd, and an option names another folder"
    if why := _destination_miss(rule, args, request.cwd, spelled_out):
        return why
    return _parent_miss(rule, request) if rule.parent else None


def _other_ssh_use(rule: Rule, args: Arguments, request: ExecRequest | None) -> str | None:
    """Why this is not the use of ssh that the rule is for."""
    from ...base.ssh_command import SshCommand

    command = SshCommand.read(args.words)
    if command.is_probe and request is not None and _descends(request, frozenset({"git"})):
        return "git only tests whether this is OpenSSH, which needs no key"
    is_gits = command.is_gits_own and not (request is not None and request.writable)
    if is_gits == (rule.ssh_use == "git"):
        return None
    return "it is git's own call of ssh" if is_gits else "it is not git's own call of ssh"


def _ssh_objection(args: Arguments) -> str | None:
    from ...base.ssh_command import SshCommand

    command = SshCommand.read(args.words)
    return None if command.is_gits_own else command.objection


def _parent_miss(rule: Rule, request: ExecRequest) -> str | None:
    parent = request.parent
    paths = (parent.path, parent.program) if parent else ()
    if parent is None or rule.parent.isdisjoint((*paths, *map(basename, paths))):
        return f"its parent is not {_any_of(rule.parent)}"
    if rule.privileged and "shell" in (request.gate, parent.gate):
        return "on the shell gate, a parent is only the sandbox's claim"
    if rule.privileged and parent.writable:
        return "the sandbox can write or replace its parent"
    return None


def _destination_miss(rule: Rule, args: Arguments, cwd: str, spelled_out: int) -> str | None:
    """Why `rule` may not escalate this command. The rule vouches for what it spells out.

    A rule that lets cargo write its cache means the downloads, but `cargo vendor DIR` would put the
    agent's own files there. A rule that asks is exempt, because a person sees the arguments. So
    is a rule with `writable=True`, which already lends its access to the agent's own code.
    """
    if args.tool is None or rule.action != "escalate" or rule.ask or rule.writable:
        return None
    if rule.grant is not None and not rule.grant.write:
        return None  # the command can write only what the sandbox can
    folder = os.path.realpath(os.path.join(cwd, *args.folders))
    if args.tool.cache and within(folder, os.path.realpath(os.path.expanduser(args.tool.cache))):
        return f"it would work inside its own cache, {args.tool.cache}"
    for position, name, path in args.destinations():
        if position < spelled_out or (name in rule.has and path is None):
            continue
        # Under a grant, no path is safe: the sandbox could swap it for a link after this check.
        # With no grant, the tool already writes wherever it is started, so that folder is allowed.
        if rule.grant is not None or path is None or not _stays_below(path, cwd, folder):
            return f"{name} chooses where it writes"
    return None


def _stays_below(path: str, cwd: str, folder: str) -> bool:
    if path.startswith("~") or "$" in path:  # npm and pip expand these themselves
        return False
    top = os.path.realpath(cwd)
    return all(within(os.path.realpath(os.path.join(base, path)), top) for base in (cwd, folder))
