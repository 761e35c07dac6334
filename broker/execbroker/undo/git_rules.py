"""What git ignores, worked out without running it. No I/O.

The user's global list of ignored names is left out, so a file that only it names is not ignored.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from fnmatch import translate
from typing import NamedTuple

_MOST_RULES = 2000  # of one file
_ESCAPED = re.compile(r"\\(.)")


class _Rule(NamedTuple):
    parts: list[re.Pattern[str] | None]
    """One for each name of a path. None stands for `**`."""
    anchored: bool
    negated: bool
    only_folders: bool

    def matches(self, names: list[str]) -> bool:
        """This never backtracks, since the sandbox may have written the rule."""
        names = names if self.anchored else names[-1:]
        reached = {0}
        for part in self.parts:
            if part is None:
                reached = set(range(min(reached), len(names) + 1))
            else:
                reached = {at + 1 for at in reached if at < len(names) and part.match(names[at])}
            if not reached:
                return False
        return len(names) in reached


def _part(glob: str) -> re.Pattern[str] | None:
    if glob == "**":
        return None
    plain = _ESCAPED.sub(lambda at: f"[{at[1]}]" if at[1] in "*?[" else at[1], glob)
    return re.compile(translate(plain.replace("[^", "[!")))


def _parse(data: bytes) -> list[_Rule]:
    """See gitignore(5). The rule that wins comes first."""
    rules = []
    for whole in os.fsdecode(data).removeprefix("\ufeff").split("\n")[:_MOST_RULES]:
        line = whole.removesuffix("\r").rstrip(" ")
        line += " " * (line.endswith("\\") and line != whole)
        text = line.removeprefix("!").removesuffix("/")
        if text and not line.startswith("#"):
            globs = text.removeprefix("/").split("/")
            globs += ["*"] * (globs[-1] == "**")
            parts = list(map(_part, globs))
            rules.append(_Rule(parts, "/" in text, line.startswith("!"), line.endswith("/")))
    return rules[::-1]


def is_rules_file(path: str) -> bool:
    return path.endswith(("/.gitignore", "/info/exclude"))


class IgnoreRules:
    def __init__(self, root: str, exclude: str, read: Callable[[str], bytes]) -> None:
        """`exclude` is the repository's own list. `read` gives nothing for a missing file."""
        self._root, self._exclude, self._read = root, exclude, read
        self._files: dict[str, list[_Rule]] = {}
        self._folders: dict[str, bool] = {}

    def _rules(self, path: str) -> list[_Rule]:
        if path not in self._files:
            self._files[path] = _parse(self._read(path))
        return self._files[path]

    def _names_it(self, names: list[str], is_folder: bool) -> bool:
        sources = [
            (depth, "/".join([self._root, *names[:depth], ".gitignore"]))
            for depth in reversed(range(len(names)))
        ]
        for depth, path in (*sources, (0, self._exclude)):
            for rule in self._rules(path):
                if (is_folder or not rule.only_folders) and rule.matches(names[depth:]):
                    return not rule.negated
        return False

    def ignored_at(self, path: str, *, is_folder: bool) -> str | None:
        """The topmost ignored folder that holds `path`, or else `path` if it is ignored itself.

        A folder's name ends in a slash.
        """
        if not path.startswith(f"{self._root}/"):
            return None
        names, folder = path[len(self._root) + 1 :].split("/"), f"{self._root}/"
        for depth in range(1, len(names) + is_folder):
            folder += f"{names[depth - 1]}/"
            if folder not in self._folders:
                self._folders[folder] = self._names_it(names[:depth], True)
            if self._folders[folder]:
                return folder
        return path if not is_folder and self._names_it(names, False) else None
