"""An escalated command's environment: the broker's own, and next to nothing of the caller's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from ..base.text import printable

OVERLAY = ("EXEC_WRAPPER", "ESCALATE_SOCKET")

_is_locale = re.compile(r"LANG|LC_\w+|TERM|COLORTERM").fullmatch
# Set by shells, build tools and execbroker themselves, so their loss is no news to the caller.
_ROUTINE = r"""(?x)
    _|PWD|OLDPWD|SHLVL|PS1|PS2|LINES|COLUMNS|EXEC_WRAPPER|ESCALATE_SOCKET
    |MAKEFLAGS|MAKELEVEL|MAKEOVERRIDES|MFLAGS|MAKE_TERM(OUT|ERR)|COLLECT_\w+
    |npm_(package|lifecycle)_\w+|npm_(command|execpath|node_execpath)|INIT_CWD|NODE|COLOR
    |npm_config_(cache|global_prefix|globalconfig|init_module|local_prefix|node_gyp|noproxy)
    |npm_config_(npm_version|prefix|user_agent|userconfig)
    |CARGO|CARGO_(PKG|CFG|FEATURE|MANIFEST)_\w+|CARGO_MAKEFLAGS|RUST_RECURSION_COUNT
    |PYTEST_(CURRENT_TEST|VERSION|XDIST_\w+)|GIT_(EXEC_PATH|PREFIX)"""
_MOST_NAMED = 10


def parse(entries: Iterable[str]) -> dict[str, str]:
    """`NAME=value` strings as a mapping. As in `getenv`, the first of a name counts."""
    variables: dict[str, str] = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if name and equals:
            variables.setdefault(name, value)
    return variables


def safe_path(path: str, can_write: Callable[[str], bool]) -> str:
    """`PATH` less what the sandbox can fill. Never empty, which would mean the current folder."""
    kept = [entry for entry in path.split(":") if os.path.isabs(entry) and not can_write(entry)]
    return ":".join(kept) or os.defpath


def from_caller(caller: Mapping[str, str], allowed: Collection[str]) -> dict[str, str]:
    """The caller's variables that may arrive. A locale with a `/` names a file to load."""
    names = [name for name in filter(_is_locale, caller) if "/" not in caller[name]]
    names += (name for name in allowed if name in caller and name not in OVERLAY)
    return {name: caller[name] for name in names}


def lost(
    caller: Mapping[str, str], began: Mapping[str, str], given: Mapping[str, str]
) -> list[str]:
    """What the caller changed since it `began`, and the command is not `given`."""
    changed = [name for name, value in caller.items() if began.get(name) != value]
    unset = [name for name in began if name not in caller]
    if len(unset) * 2 <= len(began):  # else the caller cleared its environment wholesale
        changed += unset
    return sorted(
        name
        for name in changed
        if given.get(name) != caller.get(name) and not re.fullmatch(_ROUTINE, name)
    )


def describe_lost(program: str, names: list[str]) -> str:
    listed = ", ".join(printable(name[:80]) for name in names[:_MOST_NAMED])
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (
        f"{printable(program)} runs outside the sandbox without your changes to {listed}{more}"
        " (a rule's env=[...] lets a variable through)"
    )
