"""Which changes a review may fold into a line: git's own files, and those that git ignores.

A sandbox can edit the rules, so a file counts as ignored only if it also was before the session.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Literal, NamedTuple

from ...sandbox.protected_names import has_protected_name
from ..content import Beneath
from ..git_rules import IgnoreRules, is_rules_file
from ..gitfiles import tracked_names
from .diff import Contents
from .summary import Outcome

_LARGEST_INDEX = 256 << 20


class Fold(NamedTuple):
    kind: Literal["git", "ignored", "new"]
    """`new` is for a folder that the session made, and whose files only its own rules ignore."""
    folder: str = ""
    """It ends in a slash."""


class Folding:
    def __init__(
        self,
        beneath: Beneath,
        contents: Contents,
        net: Mapping[str, Outcome],
        is_protected: Callable[[str], bool],
    ) -> None:
        """`net` is what became of each path in the whole session."""
        self._beneath, self._contents, self._net = beneath, contents, net
        self._is_protected = cache(is_protected)
        self.root = beneath.folders[0]
        self._git = beneath.git_elsewhere or f"{self.root}/.git"
        self._moved_in = {each.path for each in net.values() if each.moved_from}
        exclude = f"{self._git}/info/exclude"
        self._now = IgnoreRules(self.root, exclude, self._read)
        self._before = IgnoreRules(self.root, exclude, self._read_original)

    def _read(self, path: str, most: int = 1 << 20) -> bytes:
        with suppress(OSError):
            state = self._beneath.state(path)
            if state is not None and state.has_content and state.size <= most:
                return b"".join(self._beneath.read(path, state))
        return b""

    def _read_original(self, path: str) -> bytes:
        if (outcome := self._net.get(path)) is not None:
            return self._contents.get(path, outcome.before) or b""
        above = path
        while above := above.rpartition("/")[0]:
            if above in self._moved_in:
                return b""
        return self._read(path)

    @cached_property
    def _tracked(self) -> set[str]:
        """Git ignores no file that it tracks, or that it tracked before the session."""
        index = f"{self._git}/index"
        if self._beneath.git_elsewhere:  # A linked worktree has an index of its own.
            pointer = self._read(f"{self.root}/.git").decode(errors="replace").strip()
            index = f"{self._git}/worktrees/{pointer.rpartition('/')[2]}/index"
        versions = [self._read(index, _LARGEST_INDEX)]
        if outcome := self._net.get(index):
            versions.append(self._contents.get(index, outcome.before, _LARGEST_INDEX) or b"")
        return {f"{self.root}/{name}" for data in versions for name in tracked_names(data)}

    def _guarded(self, outcome: Outcome) -> bool:
        state = outcome.after or outcome.before
        if state and state.is_folder and outcome.change in ("create", "delete"):
            return False  # The files in it speak for themselves.
        return any(
            has_protected_name(path, self.root) or self._is_protected(path)
            for path in (outcome.path, outcome.moved_from)
            if path
        )

    def _ignored_at(self, rules: IgnoreRules, outcome: Outcome, path: str) -> str | None:
        state = outcome.after or outcome.before
        found = rules.ignored_at(path, is_folder=bool(state and state.is_folder))
        return None if found is None or path in self._tracked else found

    def _fold(self, outcome: Outcome, path: str) -> Fold | None:
        top, found, _ = f"{path}/".partition("/.git/")
        folder = top + found if found else f"{self._git}/"
        if f"{path}/".startswith(folder):
            return None if is_rules_file(path) else Fold("git", folder)
        if self._ignored_at(self._now, outcome, path) is None:
            return None
        if self._ignored_at(self._before, outcome, path) is not None:
            return Fold("ignored")
        # Tools such as pytest and venv make a folder, and put a rule for it inside.
        place = self.place(outcome).rstrip("/")
        above = place.rpartition("/")[0]
        for each in (above, place) if f"{above}/.gitignore" in self._net else (place,):
            made = self._net.get(each)
            if made and made.change == "create" and made.after and made.after.is_folder:
                return Fold("new", f"{each}/")
        return None

    def fold_of(self, outcome: Outcome) -> Fold | None:
        fold = self._fold(outcome, outcome.path)
        if fold and outcome.moved_from and self._fold(outcome, outcome.moved_from) != fold:
            return None
        return None if fold is None or self._guarded(outcome) else fold

    def place(self, outcome: Outcome) -> str:
        """The ignored file, or the ignored folder that holds it."""
        return self._ignored_at(self._now, outcome, outcome.path) or outcome.path

    def warning(self, outcome: Outcome) -> str:
        """Why a reader should look at it."""
        if self._guarded(outcome):
            return "protected"
        now = self._ignored_at(self._now, outcome, outcome.path)
        is_new = now and not self._ignored_at(self._before, outcome, outcome.path)
        return "ignored by a rule that this session wrote" if is_new else ""
