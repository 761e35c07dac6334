"""Which changes to git's config need no question. Only listed keys with checked values do not."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Callable
from functools import lru_cache

Entry = tuple[str, str]

_PATIENCE = 10  # seconds
_SWITCH = "(?i:true|false|yes|no|on|off|0|1)"
_TEXT = r"[^\x00-\x1f\x7f]*"
_NAME = r"\w[\w./+@#-]*"
_URL = r"(?:(?:https?|ssh|git|file)://[\w\[/]|\w[\w.@-]*:(?!:)|\.{0,2}/)" + _TEXT

# Git prints a section and a key in lower case. `*` stands for any subsection.
_ALLOWED = {
    "user.name": _TEXT,
    "user.email": _TEXT,
    "branch.*.merge": r"refs/[^\x00-\x20\x7f:]+",
    "branch.*.rebase": f"{_SWITCH}|merges",
    "branch.*.description": r"(?s:.*)",
    "branch.*.vscode-merge-base": _NAME,
    "core.repositoryformatversion": "[01]",
    "extensions.worktreeconfig": "true",
    "extensions.relativeworktrees": "true",
    "maintenance.auto": _SWITCH,
    "maintenance.strategy": "none|incremental|geometric|gc",
    "log.excludedecoration": "refs/prefetch/",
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
# These are allowed only in a repository that the session has made: what `init` and `clone` write.
_ALLOWED_IF_NEW = {
    **dict.fromkeys(("core.bare", "core.symlinks", "core.ignorecase"), _SWITCH),
    **dict.fromkeys(("core.precomposeunicode", "receive.denynonfastforwards"), _SWITCH),
    **dict.fromkeys(("commit.gpgsign", "tag.gpgsign"), "false"),
    **dict.fromkeys(("remote.*.url", "remote.*.pushurl", "submodule.*.url"), _URL),
    **dict.fromkeys(("remote.*.mirror", "remote.*.promisor"), _SWITCH),
    "core.sharedrepository": "[012]",
    "core.worktree": _TEXT,
    "extensions.objectformat": "sha1|sha256",
    "extensions.refstorage": "files|reftable",
    "extensions.partialclone": _NAME,
    "remote.*.fetch": r"\+?[\w*][^\s:]*:refs/[^\s:]+",
    "remote.*.tagopt": "--no-tags|--tags",
    "remote.*.partialclonefilter": r"[\w:=+%]+",
    "submodule.active": _TEXT,
    "submodule.*.update": "checkout|rebase|merge|none",
    "filter.*.clean": "git-lfs clean -- %f",
    "filter.*.smudge": "git-lfs smudge (--skip )?-- %f",
    "filter.*.process": "git-lfs filter-process( --skip)?",
    "filter.*.required": _SWITCH,
}
_CHECKED = (".url", ".pushurl", "core.worktree", "extensions.objectformat")


@lru_cache(maxsize=8)  # One change's new text is the next one's old text.
def parse(git: str, data: bytes) -> list[Entry] | None:
    """The settings in order, or None if git rejects the text.

    Git itself reads it, since a parser of ours could miss a key that git would find.
    """
    if not data:
        return []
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


def is_harmless(
    old: list[Entry], new: list[Entry], check_new: Callable[[str, str], bool] | None = None
) -> bool:
    """Whether all that is not on the list stays as it was, and in the same order.

    `check_new` is given for a new repository, and has the last word on the values that name paths.
    """
    remotes = {
        _parts(key)[1] for key, _ in (new if check_new else old) if _parts(key)[0] == "remote.*.url"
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
        if check_new is not None and form in _ALLOWED_IF_NEW:
            if not re.fullmatch(_ALLOWED_IF_NEW[form], value):
                return False
            is_settled = (key, value) in old and (key, value) in new
            return is_settled or not key.endswith(_CHECKED) or check_new(key, value)
        return pattern is not None and re.fullmatch(pattern, value) is not None

    def rest(entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if not is_listed(*entry)]

    return rest(old) == rest(new)
