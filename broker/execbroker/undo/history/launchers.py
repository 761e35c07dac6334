"""The warning that a program other than a package manager has changed a launcher."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from ...base.text import printable, quote

_MOST_NAMED = 6
_LONGEST = 60


def describe(changed: Mapping[str, str], root: str) -> Iterator[str]:
    """`changed` has the command line that changed each path. What is gone again runs nothing."""
    paths = sorted(filter(os.path.lexists, changed), key=lambda x: not x.endswith("/activate"))
    for path in paths[:_MOST_NAMED]:
        by = changed[path]
        by = printable(by if len(by) <= _LONGEST else f"{by[: _LONGEST - 3]}...")
        name = quote(path.removeprefix(f"{root}/"))
        yield f"check {name}, which your shell or tools run: it was changed by {by}"
    if len(paths) > _MOST_NAMED:
        yield f"check {len(paths) - _MOST_NAMED:,} more like it, or reinstall the packages"
