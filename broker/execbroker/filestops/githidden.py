"""Tracked files in a hidden folder, which git cannot even look at.

Git fails on a hidden file, but not on these. `git commit PATH` takes them for deleted, while
`git commit -a` and `git add` pass over their changes. So git is refused the lock that it needs.
`git diff HEAD` and `git ls-files -d` take them for deleted too, but need no lock, and get a notice.

A sandbox can write any index. No answer here depends on a hidden file's content, and none tells a
missing file from a changed one.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial

from ..base.paths import ancestors, within
from ..base.text import quote
from ..model import ExecRequest
from ..sandbox.gitfiles import git_dir_of
from ..sandbox.gitindex import Stamp, stamp_of
from ..sandbox.gittracked import shared_part, tracked_in
from .change import FileChange
from .scope import git_above, subcommand_of

_SUBCOMMANDS = ("add", "stage", "commit")
_COMMITS_ALL = r"--all|-[enqsv]*a.*"
_COMMITS_ALSO = r"--include|-[enqsv]*i.*"
_ADDS_ALL = r"--all|--update|--no-ignore-removal|-[fv]*[Au][fv]*"
_EXCLUDES = r":(?:[!^]|\(exclude\))"
_LISTS_DELETED = r"--deleted|--modified|-[a-zA-Z]*[dm][a-zA-Z]*"
_SKIPS_TREE = ("--cached", "--staged", "--no-index")


def harm_to_hidden(change: FileChange, hidden: Sequence[str]) -> str | None:
    """Why git may not create this lock, if it is about to misjudge a file in those folders."""
    request = change.ruling.request if change.ruling else None
    if request is None or os.path.basename(request.program) != "git":
        return None
    git_dir, lock = os.path.split(change.path)
    tracked, cwd = partial(tracked_in, git_dir, hidden), _cwd(request)
    # Git has written the new index by now, and makes this one for a commit of named paths.
    if lock.startswith("next-index-"):
        harm, names = "commit the deletion of", [*tracked("index").keys() - tracked("index.lock")]
        # A split index goes on naming what it has dropped from its shared part.
        shared = tracked(shared_part(git_dir))
        names += (path for path in shared if _is_chosen(path, _words(request), cwd))
    elif lock == "index.lock" and (chosen := _pathspecs(request)):
        stamps = tracked(shared_part(git_dir)) | tracked("index")
        changed = (path for path, stamp in stamps.items() if stamp and stamp != _stamp(path))
        harm, names = "leave out a change to", [p for p in changed if _is_chosen(p, chosen, cwd)]
    else:
        return None
    if not names:
        return None
    return (
        f"it would {harm} {quote(min(names))}, which the sandbox hides: name only the other files,"
        " or run git outside the sandbox"
    )


def shown_as_deleted(request: ExecRequest, hidden: Sequence[str]) -> str | None:
    """What to tell the user, if this git is about to report a file in those folders as deleted."""
    if not (chosen := _compared(request, cwd := _cwd(request))):
        return None
    try:
        git_dir = next(filter(None, map(git_dir_of, (cwd, *ancestors(cwd)))), "")
        tracked = partial(tracked_in, git_dir, hidden)
        stamps = tracked(shared_part(git_dir)) | tracked("index")
    except OSError:  # There is no repository, or git cannot read it either.
        return None
    names = [path for path, stamp in stamps.items() if stamp and _is_chosen(path, chosen, cwd)]
    if not names:
        return None
    folder = os.path.relpath(next(each for each in hidden if within(min(names), each)), cwd)
    return (
        f"git shows the files in {quote(folder)} as deleted only because the sandbox hides them,"
        " and a patch made from this would delete them; to leave them out, add the pathspec"
        f" {quote(f':!{folder}')}"
    )


def _compared(request: ExecRequest, cwd: str) -> list[str]:
    """The pathspecs of a git that takes a file which it cannot look at for deleted."""
    if (name := subcommand_of(request)) not in ("diff", "diff-index", "ls-files"):
        return []
    words = request.argv[request.argv.index(name, 1) + 1 :]
    end = words.index("--") if "--" in words else len(words)
    named = [word for word in words[:end] if word[:1] != "-"]
    paths = [w for w in named if w[:1] == ":" or "*" in w or os.path.lexists(os.path.join(cwd, w))]
    if name == "ls-files":
        paths, counts = named, any(re.fullmatch(_LISTS_DELETED, word) for word in words[:end])
    else:  # With no commit git names the error itself, and with two it reads no file.
        paths = [] if "--" in words else paths
        commits = [word for word in named if word not in paths]
        counts = len(commits) == 1 and ".." not in commits[0] and not {*words} & {*_SKIPS_TREE}
    paths = [*paths, *words[end + 1 :]]
    if all(re.match(_EXCLUDES, path) for path in paths):
        paths.append("." if name == "ls-files" else ":/")
    return paths if counts else []


def _stamp(path: str) -> Stamp | None:
    try:
        return stamp_of(os.lstat(path))
    except OSError:
        return None


def _cwd(request: ExecRequest) -> str:
    """Where git works, after its `-C` options."""
    cwd, words = request.cwd, iter(request.argv[1:])
    for word in words:
        if word == subcommand_of(request):
            break
        if word == "-C":
            cwd = os.path.join(cwd, next(words, ""))
    return os.path.realpath(cwd)


def _words(request: ExecRequest) -> Sequence[str]:
    """The arguments of `git add` or `git commit`. Other commands have none that count."""
    subcommand = next((each for each in _SUBCOMMANDS if git_above(request, each) is request), None)
    return request.argv[request.argv.index(subcommand) + 1 :] if subcommand else ()


def _pathspecs(request: ExecRequest) -> list[str]:
    """What `git add` or `git commit` is to put in the index. See gitglossary(7)."""
    words = _words(request)
    named = [word for word in words if word[:1] != "-"]

    def has(option: str) -> bool:
        return any(re.fullmatch(option, word, re.DOTALL) for word in words)

    if git_above(request, "commit") is request:
        return [":/"] if has(_COMMITS_ALL) else named if has(_COMMITS_ALSO) else []
    if any(not re.match(_EXCLUDES, word) for word in named):
        return named
    return [":/", *named] if named or has(_ADDS_ALL) else []


def _is_chosen(path: str, pathspecs: Sequence[str], cwd: str) -> bool:
    def fits(pathspec: str) -> bool:
        whole = "/" if pathspec == ":/" else os.path.normpath(os.path.join(cwd, pathspec))
        return whole == "/" or within(path, whole) or fnmatchcase(path, whole)

    excluded = [each[sign.end() :] for each in pathspecs if (sign := re.match(_EXCLUDES, each))]
    return any(map(fits, pathspecs)) and not any(map(fits, excluded))
