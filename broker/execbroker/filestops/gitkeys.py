"""Which changes to git's config need no question. Only listed keys with checked values do not."""

from __future__ import annotations

import re
import subprocess

Entry = tuple[str, str]

_PATIENCE = 10  # seconds
_SWITCH = "(?i:true|false|yes|no|on|off|0|1)"
_TEXT = r"[^\x00-\x1f\x7f]*"
_NAME = r"\w[\w./+@#-]*"
_URL = r"(?:(?:https?|ssh|git|file)://[\w\[/]|\w[\w.@-]*:(?!:)|\.{0,2}/)\S*"

# Git prints a section and a key in lower case. `*` stands for any subsection.
_ALLOWED = {
    "user.name": _TEXT,
    "user.email": _TEXT,
    "branch.*.merge": r"refs/[^\x00-\x20\x7f:]+",
    "branch.*.rebase": f"{_SWITCH}|merges",
    "branch.*.description": r"(?s:.*)",
    "branch.*.vscode-merge-base": _NAME,
    "core.repositoryformatversion": "0",
    "core.bare": "false",
    "core.autocrlf": f"{_SWITCH}|input",
    "core.eol": "lf|crlf|native",
    "core.filemode": _SWITCH,
    "core.logallrefupdates": _SWITCH,
    "core.quotepath": _SWITCH,
    "core.sparsecheckout": _SWITCH,
    "core.sparsecheckoutcone": _SWITCH,
    "index.sparse": _SWITCH,
    "init.defaultbranch": _NAME,
    "pull.rebase": f"{_SWITCH}|merges",
    "pull.ff": f"{_SWITCH}|only",
    "merge.ff": f"{_SWITCH}|only",
    "merge.conflictstyle": "merge|diff3|zdiff3",
    "fetch.prune": _SWITCH,
    "push.default": "nothing|current|simple",
    "push.autosetupremote": _SWITCH,
    "rebase.autostash": _SWITCH,
    "rebase.autosquash": _SWITCH,
    "rerere.enabled": _SWITCH,
    "color.ui": f"{_SWITCH}|auto|always|never",
    "advice.detachedhead": _SWITCH,
    "gc.auto": r"\d+",
    "submodule.*.active": _SWITCH,
    "lfs.repositoryformatversion": "0",
    "lfs.*.access": "basic",
    "lfs.*.locksverify": _SWITCH,
}


def parse(git: str, data: bytes) -> list[Entry] | None:
    """The settings in order, or None if git rejects the text.

    Git itself reads it, since a parser of ours could miss a key that git would find.
    """
    try:
        done = subprocess.run(
            [git, "config", "--file", "-", "--no-includes", "--null", "--list"],
            input=data,
            capture_output=True,
            cwd="/",
            env={"GIT_CONFIG_NOSYSTEM": "1"},
            timeout=_PATIENCE,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    if done.returncode:
        return None
    entries = [text.partition("\n") for text in done.stdout.decode("latin-1").split("\0")[:-1]]
    return [(key, value if has_value else "true") for key, has_value, value in entries]


def _parts(key: str) -> tuple[str, str]:
    """The key with `*` for its subsection, and that subsection."""
    section, _, rest = key.partition(".")
    subsection, dot, name = rest.rpartition(".")
    return (f"{section}.*.{name}" if dot else key), subsection


def is_harmless(old: list[Entry], new: list[Entry], new_repository: bool) -> bool:
    """Whether all that is not on the list stays as it was, and in the same order.

    A new repository may name its remotes, as a clone would.
    """
    remotes = {
        _parts(key)[1]
        for key, _ in (new if new_repository else old)
        if _parts(key)[0] == "remote.*.url"
    }
    branches = {_parts(key)[1] for key, _ in new if key.startswith("branch.")}

    def is_listed(key: str, value: str) -> bool:
        form, subsection = _parts(key)
        pattern = _ALLOWED.get(form)
        if form.startswith("branch.*.") and subsection not in branches:
            return True  # The branch is gone, with all its settings.
        if form in ("branch.*.remote", "branch.*.pushremote"):
            return value == "." or value in remotes
        if form == "remote.*.fetch" and subsection in remotes:
            pattern = rf"\+?refs/heads/([^\s:]+):refs/remotes/{re.escape(subsection)}/\1"
        if form == "remote.*.url" and new_repository:
            pattern = _URL
        return pattern is not None and re.fullmatch(pattern, value) is not None

    def rest(entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if not is_listed(*entry)]

    return rest(old) == rest(new)
