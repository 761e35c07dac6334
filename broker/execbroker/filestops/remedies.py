"""The flag, setting or rule that would allow a refused use of a file, ready to be copied."""

from __future__ import annotations

import json
import os

from ..base.paths import ancestors, short
from ..base.programs import is_shell
from ..base.text import ask_to_run, pasteable, quote
from ..keeper.refusals import program_name
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox.gitfiles import is_repository
from ..sandbox.workspace import too_wide
from ..settings import PathSettings

RECEIVER = "git-receive-pack"
"""The other end of a push to a local folder."""
_IN_PLACE_OF_SHELL = {"read": "cat", "write": "tee"}


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def path_setting(access: str, path: str, settings: PathSettings) -> str:
    """`access` is "read" or "write". TOML allows a key only once."""
    named = _string(short(path))
    setting = f"add {named} to {access}" if getattr(settings, access) else f"{access} = [{named}]"
    return f"{setting} under [paths]"


def path_remedy(
    access: str,
    path: str,
    settings: PathSettings,
    command: str,
    first: tuple[str, str, str] | None = None,
) -> str:
    """`command` opens the path in this session, if any does. `first` is for what the user must
    make beforehand: the program, the path, and any further words."""
    setting, (maker, new, more) = path_setting(access, path, settings), first or ("", "", "")
    if command:
        made = f"{maker} {pasteable(new)} && " if maker else ""
        return f"{ask_to_run(made + command)}{more}; for later sessions, {setting}"
    made = f"run {maker} {quote(new)} yourself{more}, then use " if maker else ""
    return f"{made}--{access} {quote(path)}, or {setting}"


def grant_remedy(request: ExecRequest | None, access: str, path: str, tree: Tree) -> str:
    named = _string(short(path))
    if (grant := tree.place.grant) is not None and tree.root is not None:
        if tree.root.relaunch is not None:  # No rule gives a whole agent its grant.
            return ""
        rule = tree.root.route.verdict.rule
        # The starter cannot be edited, but the grants of all the rules that match add up.
        if not (rule or "").startswith("starter()"):
            place = f"the grant at {rule}" if rule else "its grant"
            if getattr(grant, access):
                return f"add {named} to {access}= in {place}"
            return f"add {access}=[{named}] to {place}"
        request = tree.root.request
    program, grants = program_name(request), f", grant=grant({access}=[{named}])"
    if request and not request.parent and not tree.under and is_shell(program):
        tool = _IN_PLACE_OF_SHELL[access]  # No rule moves the shell that runs the whole command.
        return f"{access} it with {tool} instead of the shell, and add {_rule(tool, grants)}"
    if request and len(program.split()) > 1:  # A rule takes such a name only in a whole path.
        program = request.path
    return _rule(program, grants)


def outside_remedy(program: str, more: str = "") -> str:
    """For what no grant can give."""
    return f"{_rule(program, more)}, which runs it outside the sandbox"


def _rule(program: str, more: str) -> str:
    return f'rule({_string(program or "PROGRAM")}, action="escalate", ask=True{more})'


def whole_repository(path: str, program: str) -> str | None:
    """git writes all over a repository, so one folder of it would only lead to the next hint."""
    for folder in filter(is_repository, (path, *ancestors(path))):
        tree = os.path.dirname(folder)
        has_tree = os.path.basename(folder) == ".git" and program != RECEIVER and not too_wide(tree)
        return tree if has_tree else None if too_wide(folder) else folder
    return None
