"""An escalated command's environment: the broker's own, and next to nothing of the caller's."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping

from ..base.paths import within
from ..base.text import printable

OVERLAY = ("EXEC_WRAPPER", "ESCALATE_SOCKET")
KEPT = "not escalated, since it would run without variables that its caller has changed"

_is_locale = re.compile(r"LANG|LC_\w+|TERM|COLORTERM").fullmatch
# Set by shells, build tools and execbroker themselves, so their loss is no news to the caller.
_ROUTINE = r"""(?x)
    _|PWD|OLDPWD|SHLVL|PS1|PS2|LINES|COLUMNS|EXEC_WRAPPER|ESCALATE_SOCKET|withheld\d+
    |MAKEFLAGS|MAKELEVEL|MAKEOVERRIDES|MFLAGS|MAKE_TERM(OUT|ERR)|COLLECT_\w+
    |npm_(package|lifecycle)_\w+|npm_(command|execpath|node_execpath)|INIT_CWD|NODE|COLOR
    |npm_config_(cache|global_prefix|globalconfig|init_module|local_prefix|node_gyp|noproxy)
    |npm_config_(npm_version|prefix|user_agent|userconfig)
    |CARGO|CARGO_(PKG|CFG|FEATURE|MANIFEST)_\w+|CARGO_MAKEFLAGS|RUST_RECURSION_COUNT
    |PYTEST_(CURRENT_TEST|VERSION|XDIST_\w+)|GIT_(EXEC_PATH|PREFIX|REFLOG_ACTION)
    |VIRTUAL_ENV_PROMPT|(PYENV|RBENV|NODENV)_(DIR|HOOK_PATH|ROOT)|RUSTUP_TOOLCHAIN_SOURCE"""
# Without these a command may look different, or fail for want of a terminal, and no more.
_MANNERS = r"""(?x)
    (NO|FORCE)_COLOR|CLICOLOR(_FORCE)?|LS_COLORS|CARGO_TERM_COLOR|(\w+_|MAN)?PAGER|LESS
    |GCM_INTERACTIVE|DEBIAN_FRONTEND|PIP_(NO_INPUT|DISABLE_PIP_VERSION_CHECK)
    |GIT_TERMINAL_PROMPT|GH_(PROMPT_DISABLED|NO_UPDATE_NOTIFIER)|GPG_TTY|PYTHONUNBUFFERED
    |PYTHONDONTWRITEBYTECODE|HIST(FILE|SIZE|CONTROL)|PROMPT_COMMAND"""
# These choose a project's toolchain, which the programs below do not use.
_TOOLCHAIN = r"PATH|VIRTUAL_ENV|PYTHONPATH|(CONDA|NVM)_\w+|JAVA_HOME"
_NEED_NO_TOOLCHAIN = ("git", "gh", "glab", "ssh", "scp", "gpg", "docker", "podman")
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
    caller: Mapping[str, str],
    began: Mapping[str, str],
    given: Mapping[str, str],
    cleared: bool = False,
) -> list[str]:
    """What the caller changed since it `began`, and the command is not `given`.

    What it has unset wholesale, as with `env -i`, counts only with `cleared`.
    """
    changed = [name for name, value in caller.items() if began.get(name) != value]
    unset = [name for name in began if name not in caller]
    if cleared or len(unset) * 2 <= len(began):
        changed += unset
    return sorted(
        name for name in changed if given.get(name) != caller.get(name) and not is_routine(name)
    )


def is_routine(name: str) -> bool:
    return re.fullmatch(_ROUTINE, name) is not None


def may_change_result(program: str, name: str) -> bool:
    """Whether `program` could succeed at something else for want of this variable."""
    is_unused = program in _NEED_NO_TOOLCHAIN and re.fullmatch(_TOOLCHAIN, name)
    return not (is_unused or re.fullmatch(_MANNERS, name))


def listed(names: list[str]) -> str:
    first = ", ".join(printable(name[:80]) for name in names[:_MOST_NAMED])
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return first + more


def describe_lost(program: str, names: list[str], granted: bool) -> str:
    where = "in a sandbox of its own" if granted else "outside the sandbox"
    return (
        f"{printable(program)} runs {where} without your changes to {listed(names)}"
        " (a rule's env=[...] lets a variable through)"
    )


def expected_losses(program: str, caller: Mapping[str, str], granted: bool) -> set[str]:
    """The caller's changes that have done their work once `program` has been found."""
    names = {"PATH"} if granted else set()
    if within(program, caller.get("VIRTUAL_ENV", "")):
        names.add("VIRTUAL_ENV")
    return names


def own_name(name: str, path: str, search: str) -> str:
    """The `argv[0]` for the program at `path`, which a rule matched as `name`.

    Python and gcc find their files by `argv[0]`, and look for a bare name on PATH, here `search`.
    """
    folder, called = os.path.split(path)
    in_venv = any(os.path.exists(f"{up}/pyvenv.cfg") for up in (folder, os.path.dirname(folder)))
    if in_venv and called.startswith("python") and name.startswith("python"):
        return path
    if called != name:
        return name
    first = os.path.dirname(shutil.which(name, path=search) or path)
    return name if first == folder or os.path.realpath(first) == os.path.realpath(folder) else path
