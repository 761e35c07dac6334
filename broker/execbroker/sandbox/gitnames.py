"""Which folders git takes for its own, and which names in them a command may change freely.

csrc/keeper/files/watch.c finds git folders in the same way, and is sent `FREE` and `SIGNS`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from fnmatch import translate
from functools import cache

SIGNS = ("HEAD", "objects", "refs", "worktrees", "commondir")
"""The names by which git knows its folder, whatever that is called."""
CONFIGS = ("config", "config.worktree")

_SCRATCH = "*.lock *.new *.tmp *.bak *.backup *.orig *~ .*.sw? sed??????"  # git's, and editors'
_REBASE = """head-name onto orig-head quiet verbose autostash signoff gpg_sign_opt
    allow_rerere_autoupdate author-script patch"""
_FREE_IN = {
    "": f"""objects/[!i]* objects/incoming* refs logs reftable lfs rr-cache lost-found modules
        worktrees *HEAD *MSG MERGE_MODE MERGE_AUTOSTASH BISECT_* NOTES_MERGE_* AUTO_MERGE
        EDIT_DESCRIPTION REPLACE_EDITOBJ packed-refs shallow shallow_* description locked gc.pid
        gc.log index.* sharedindex_* .tmp* tmp* t?????? _git2_* fsmonitor--daemon*
        .watchman-cookie-* filter-repo fast_import_crash_* rebased-patches hooks/*.sample *.patch
        *.diff *.md *.txt {_SCRATCH}""",
    "objects/info/": "packs* commit-graph*",
    "info/": f"exclude attributes sparse-checkout refs* grafts fast-import {_SCRATCH}",
    "sequencer/": f"head abort-safety {_SCRATCH}",
    "rebase-merge/": f"""done dropped msgnum end message* current-fixups amend stopped-sha
        rewritten-* squash-onto refs-to-delete update-refs interactive cdate_is_adate ignore_date
        *reschedule-failed-exec *_redundant_commits trailer {_REBASE} {_SCRATCH}""",
    "rebase-apply/": f"""[0-9]* next last threeway sign utf8 keep messageid scissors quoted-cr
        rebasing applying abort-safety dirtyindex info msg final-commit original-commit rewritten
        rerere-autoupdate patch-merge-* {_REBASE} {_SCRATCH}""",
}
FREE = tuple(folder + name for folder, names in _FREE_IN.items() for name in names.split())
"""Globs for what names no program, each with all below it. `*` takes no slash.

`modules` and `worktrees` hold further git folders, to which this list applies again.
"""
# These hold protected names, but are no more protected themselves than any folder.
_FOLDERS = {"objects", "remotes", "branches", *(folder[:-1] for folder in _FREE_IN if folder)}


def is_git_folder(folder: str, has: Callable[[str], bool]) -> bool:
    """Whether git could take config and hooks from a folder for which `has` tells the names.

    See `is_git_directory` in git's setup.c. A worktree needs no HEAD in the folder that it shares.
    """
    if folder[-5:].lower() == "/.git":
        return True
    if has("objects") and has("refs") and (has("HEAD") or has("worktrees")):
        return True
    return has("commondir") and has("HEAD")


def names_in(folder: str, *coming: str) -> Callable[[str], bool]:
    """Tells which names the folder has, once those that are `coming` are there too."""
    lower = [name.lower() for name in coming]  # Some file systems ignore letter case.
    return lambda name: (
        name.lower() in lower or os.access(f"{folder}/{name}", os.F_OK, follow_symlinks=False)
    )


def is_sign(path: str) -> bool:
    return os.path.basename(path).lower() in map(str.lower, SIGNS)


def locate(path: str, top: str) -> tuple[str, str] | None:
    """The innermost git folder that holds `path`, and the name in it. None is above `top`."""
    folder, passed = path, list[Callable[[str], bool]]()
    while len(folder) > len(top):
        folder, _, child = folder.rpartition("/")
        if is_git_folder(folder, has := names_in(folder, child)):
            name = path[len(folder) + 1 :]
            is_in_tree = may_be_tree(name) and any(each(".git") for each in passed)
            return None if is_in_tree else (folder, name)
        passed.append(has)
    return None


def may_be_tree(name: str) -> bool:
    """Whether git reads nothing there, so that a bare repository can hold a worktree there."""
    first = name.partition("/")[0].lower()
    return first not in _FOLDERS and not is_setting(first) and not is_free(first)


def is_free(name: str) -> bool:
    parts = name.split("/")
    return any(_free(depth).match("/".join(parts[:depth])) for depth in (1, 2, 3)[: len(parts)])


@cache
def _free(depth: int) -> re.Pattern[str]:
    """Both a glob and its subject have this many parts, so no `*` can take a slash."""
    return re.compile("|".join(translate(each) for each in FREE if each.count("/") == depth - 1))


def is_index(name: str) -> bool:
    return name == "index" or (name.startswith("sharedindex.") and "/" not in name)


def is_setting(name: str) -> bool:
    """Whether it is the config, a hook or a pointer to another folder, whose removal counts too."""
    return name.partition("/")[0] in (*CONFIGS, "commondir", "gitdir", "hooks")


def is_protected_by_git(path: str, top: str) -> bool:
    """Whether `path` is a `.git`, or is in a git folder and neither free nor the index.

    Git writes the index all day, so it counts only for the broker's check of each new one.
    """
    if len(path) > len(top) and path[-5:].lower() == "/.git":
        return True
    if (found := locate(path, top)) is None:
        return False
    return not (found[1] in _FOLDERS or is_free(found[1]) or is_index(found[1]))
