"""The difference between two contents of a file, as lines that are safe to print."""

from __future__ import annotations

import difflib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

from ...base.text import printable
from ...secrets.files import mask_file
from ..content import Beneath, identify
from ..records import State, Step
from ..store.journal import Journal

LARGEST = 1 << 20
_MOST_PAIRS = 25_000_000  # Matching lines in order can take as many steps as there are pairs.


class Contents:
    """Finds a content by its digest, in the journals or else in the workspace."""

    def __init__(self, journals: Sequence[Journal], beneath: Beneath) -> None:
        self._beneath = beneath
        self._saved = {
            state.digest: (journal, state)
            for journal in journals
            for step in journal.events
            if isinstance(step, Step)
            for state in (step.before, step.replaced)
            if state is not None and state.extents is not None
        }

    def get(self, path: str, state: State | None, largest: int = LARGEST) -> bytes | None:
        if state is None or not state.has_content:
            return b""
        with suppress(OSError):
            if state.size <= largest and (found := self._saved.get(state.digest)):
                return b"".join(found[0].read(found[1]))
            now = self._beneath.state(path)
            if now is not None and now.has_content and now.size == state.size <= largest:
                blocks = list(self._beneath.read(path, now))
                identify(path, now, blocks)
                if now.digest == state.digest or (not state.digest and now.stamp == state.stamp):
                    return b"".join(blocks)
        return None


def count_lines(old: bytes, new: bytes) -> tuple[int, int]:
    """How many lines were added and removed. In a long rewrite, a line that moved is neither."""
    before, after = _lines(old), _lines(new)
    if len(before) * len(after) > _MOST_PAIRS:
        same = (Counter(before) & Counter(after)).total()
    else:
        blocks = difflib.SequenceMatcher(None, before, after).get_matching_blocks()
        same = sum(block.size for block in blocks)
    return len(after) - same, len(before) - same


def difference(
    name: str, old: bytes | None, new: bytes | None, old_name: str = ""
) -> Iterator[str]:
    if old is None or new is None:
        yield "(no diff: a version is too large, was not saved or has changed since)"
    elif b"\0" in old or b"\0" in new:
        yield f"(binary: {len(old)} bytes, then {len(new)})"
    else:
        names = f"a/{old_name or name}", f"b/{name}"
        for line in _masked_diff(_lines(old), _lines(new), names):
            yield "\t".join(map(printable, line.removesuffix("\n").split("\t")))
            if not line.endswith("\n"):
                yield "\\ No newline at end of file"


def _masked_diff(old: list[str], new: list[str], names: tuple[str, str]) -> Iterator[str]:
    """The real lines are compared, so that a secret that has changed still shows as a change."""
    shown: dict[str, str] = {}
    # A file that was renamed is masked as what it was, too.
    for name, lines in product({os.path.basename(name.rstrip("'")) for name in names}, (old, new)):
        masked = mask_file(name, "".join(lines)).split("\n")
        for line, text in zip(lines, masked, strict=False):
            if text != line.removesuffix("\n"):
                shown[line] = text + "\n" * line.endswith("\n")
    for number, line in enumerate(difflib.unified_diff(old, new, *names)):
        yield line if number < 2 or line[0] == "@" else line[0] + shown.get(line[1:], line[1:])


def _lines(data: bytes) -> list[str]:
    *whole, rest = data.decode("utf-8", "surrogateescape").split("\n")
    return [f"{line}\n" for line in whole] + ([rest] if rest else [])
