"""One layer of rules, as it was loaded, and how it is loaded again."""

from __future__ import annotations

import itertools

from ... import starter
from ...base import textfile
from ...base.text import printable
from ...model import LayerName
from ..loading.files import Origin, RulesFile, Stamp
from ..policy import Policy, draft_of, evaluated, origin_of

_numbers = itertools.count()


class Layer:
    """The user's layer. The other two extend this."""

    name: LayerName = "user"
    is_trusted = False
    """Whether the user has already accepted exactly these bytes."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.number = next(_numbers)
        """A layer that was loaded later has a higher one."""

    @property
    def origin(self) -> Origin:
        return origin_of(self.policy)

    def stamp_now(self) -> Stamp:
        return self.origin.stamp_now()

    def again(self) -> Layer:
        """The layer as its files are now. This may be slow. Raises `RulesError`."""
        origin = self.origin
        return Layer(evaluated(origin.again())) if origin.files or origin.folder else self

    @property
    def protected(self) -> tuple[str, ...]:
        """The paths that no sandbox may change."""
        return self.policy.files

    def describe(self) -> list[dict[str, object]]:
        """Its files, and the package's starter if they call it, as a `policy` record lists them."""
        files = list(self.origin.files)
        if draft_of(self.policy).starter:
            path = str(starter.FOLDER / starter.RULES)
            files.append(RulesFile(path, path, starter.LABEL, starter.text(), is_regular=True))
        return [{"path": file.path, "sha256": file.sha256, "layer": self.name} for file in files]


def changed_files(old: Layer, new: Layer) -> dict[str, tuple[RulesFile | None, RulesFile | None]]:
    """Each path that was added, changed or removed, with its file before and after."""
    before, after = ({file.path: file for file in each.origin.files} for each in (old, new))
    pairs = {path: (before.get(path), after.get(path)) for path in sorted(before | after)}
    return {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}


def difference(old: Layer, new: Layer) -> str:
    """A unified diff of all the files that changed."""
    import difflib

    diff: list[str] = []
    for path, pair in changed_files(old, new).items():
        before, after = (lines(file.text) if file else [] for file in pair)
        names = [printable(path) if file else "/dev/null" for file in pair]
        shown = list(difflib.unified_diff(before, after, names[0], names[1], lineterm=""))
        diff += shown or (f"--- {names[0]}", f"+++ {names[1]}")
    return "\n".join(diff)


def lines(text: str) -> list[str]:
    """The lines as the loader splits them, so that no rule can pass for part of a comment."""
    return textfile.plain(text).removesuffix("\n").split("\n")
