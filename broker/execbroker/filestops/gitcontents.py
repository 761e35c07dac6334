"""Which contents of the protected files in a git folder need no question. Only listed ones do."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from ..sandbox.gitfiles import SMALL

TODO = "rebase-merge/git-rebase-todo"
LFS_HOOKS = tuple(
    f"hooks/{name}" for name in ("pre-push", "post-checkout", "post-commit", "post-merge")
)

# A line that begins with no letter is a comment or an error, whatever `core.commentChar` is.
_STEP = (
    rb"(?s)[ \t]*+(?:[^a-zA-Z].*|(?:pick|revert|edit|reword|fixup|squash|break|label|reset|merge"
    rb"|update-ref|noop|drop|[perfsbltmud])(?:\s.*)?)?"
)
# For any other name, git runs `git-merge-NAME`, which is a relative path if it has a slash.
_STRATEGY = "(?:ort|recursive|resolve|octopus|ours|subtree)"
# `git merge-resolve` passes any other option on to `git read-tree`, which can write any file.
_STRATEGY_OPTION = (
    r"(?:ours|theirs|patience|histogram|(?:no-)?renormalize|no-renames|ignore-[\w-]++"
    r"|(?:diff-algorithm|find-renames|rename-threshold|subtree)(?:=[\w./%-]++)?)"
)
_SEQUENCER_KEY = (
    "no-commit|edit|allow-empty|allow-empty-message|(?:keep|drop)-redundant-commits|signoff"
    "|record-origin|allow-ff|mainline|gpg-sign|allow-rerere-auto|default-msg-cleanup"
)
_APPLY_OPTION = (
    r"--whitespace=[\w-]+|--ignore-whitespace|--ignore-space-change|--reject|-[Cp]\d+|-q|--quiet"
    r"|--(?:exclude|include)=[^'\n]*|--directory=\w[\w/-]*"
)
_OPTION_LINE = (
    rf"strategy = {_STRATEGY}|strategy-option = {_STRATEGY_OPTION}|(?:{_SEQUENCER_KEY}) = [^\\\n]*"
)
_REBASE_FOLDERS = ("rebase-merge", "rebase-apply")
_PATTERNS = {
    **{f"{folder}/strategy": rf"(?:{_STRATEGY}\n?)?" for folder in _REBASE_FOLDERS},
    **{
        f"{folder}/strategy_opts": rf"""(?:[ '"-]*+{_STRATEGY_OPTION})*+[ '"\n]*"""
        for folder in _REBASE_FOLDERS
    },
    "rebase-apply/apply-opt": rf"(?: ?'(?:{_APPLY_OPTION})')*\n?",
    "sequencer/opts": rf"(?:\[options\]\n(?:\t(?:{_OPTION_LINE})\n)*)?",
}
_LFS_MESSAGE = r'"(?:\\n|[\w .,;:()/' + "'-])*" + '"'
STATE = (TODO, "sequencer/todo", *_PATTERNS)
"""What a rebase, a cherry-pick or `git am` keeps for `--continue`, and could name a program."""


def is_plain_state(name: str, old: bytes, new: bytes) -> bool:
    """Whether `--continue` would run nothing with the new text that it would not with the old."""
    if name in _PATTERNS:
        return len(new) <= SMALL and re.fullmatch(_PATTERNS[name], os.fsdecode(new)) is not None
    return without_new_commands(old, new) == new


def without_new_commands(old: bytes, new: bytes) -> bytes:
    """The todo list with a stop in the place of each new `exec`, so that none is skipped unseen."""
    known, is_step = set(old.split(b"\n")), re.compile(_STEP).fullmatch
    return b"\n".join(
        line if line in known or is_step(line) else b"break\n# " + line for line in new.split(b"\n")
    )


def is_lfs_hook(name: str, data: bytes) -> bool:
    """Whether it is the hook that Git LFS installs in each clone. Its message varies by version."""
    pattern = (
        r"#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 \|\| "
        rf'\{{ (?:echo >&2|printf >&2 "\\n%s\\n\\n") {_LFS_MESSAGE}; exit 2; \}}\n'
        rf'git lfs {name.removeprefix("hooks/")} "\$@"\n'
    )
    return name in LFS_HOOKS and re.fullmatch(pattern, data.decode("latin-1"), re.ASCII) is not None


def are_alternates(data: bytes, is_ours: Callable[[str], bool]) -> bool:
    """Whether objects are borrowed only from within the workspace."""
    lines = filter(None, os.fsdecode(data).split("\n"))
    return all(line.startswith("/") and line.isprintable() and is_ours(line) for line in lines)
