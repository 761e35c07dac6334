"""Whether a rule's conditions hold, once its program has matched.

Each function returns the reason for a miss, or None for a match. `check` shows these reasons, so
its explanation comes from the same code as the verdict.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from ...base.paths import within_any
from ...base.text import quote
from ...model import ExecRequest
from ..arguments.argv import Arguments
from ..called_as import basename, views
from .destinations import destination_miss
from .harmless_options import without_harmless_options
from .rules import Prefix, Rule

_ESCALATED = "the rule is for the sandbox, and the caller has been escalated"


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
    if request is None:
        return None
    if rule.sandboxed and request.where != "sandbox":
        return _ESCALATED
    if rule.cwd:
        folders = (*rule.cwd, *map(os.path.realpath, rule.cwd))
        moved = os.path.realpath(os.path.join(request.cwd, *args.folders))
        if not within_any(request.cwd, folders) and not within_any(moved, folders):
            return f"the folder is not within {_any_of(rule.cwd)}"
    if rule.parent and not _descends(request, rule.parent):
        return f"it does not descend from {_any_of(rule.parent)}"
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
    if why and rule.ask and (plain := without_harmless_options(args, rule.programs)) is not args:
        return _narrow_miss(rule, plain, request)
    return why


def _narrow_miss(rule: Rule, args: Arguments, request: ExecRequest | None) -> str | None:
    literal = args.starts(rule.args)
    if rule.exact:
        if not literal or len(args.words) != len(rule.args):
            return _wrong_arguments(rule)
    elif not literal and not args.surely_starts(rule.args):
        if not args.could_start(rule.args):
            return _wrong_arguments(rule)
        return args.obstacle() or f"an option that is not known precedes {_show(rule.args)}"
    spelled_out = len(rule.args) if literal else 0
    if rule.privileged and (obstacle := args.obstacle(spelled_out)):
        return obstacle
    if rule.has and rule.has.isdisjoint(args.sure_spellings):
        return f"no argument is {_any_of(rule.has)}"
    for prefix in rule.unless:
        if args.could_start(prefix):
            return f"unless exempts {_show(prefix)}"
    if request is None:
        return None
    if rule.sandboxed and request.where != "sandbox":
        return _ESCALATED
    if rule.cwd and not within_any(request.cwd, rule.cwd):
        return f"the folder is not within {_any_of(rule.cwd)}"
    if rule.cwd and args.folders:
        return "the rule has a cwd, and an option names another folder"
    if why := destination_miss(rule, args, request.cwd, spelled_out):
        return why
    return _parent_miss(rule, request) if rule.parent else None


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
