"""Telling the user of a file in the machine's /tmp that a sandboxed command was meant to find."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from ..base.text import quote
from ..decision.temporary_paths import FOLDERS
from ..escalation.own_tmp import temporary_of
from ..keeper.places import Place, Places

_MOST = 64  # paths of one command


def namesakes(places: Places, place: Place, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each of the paths at which the machine has a file that the sandbox lacks, or a newer one.

    It comes with the line to show. An isolated session must not learn what the machine has.
    """
    temporary = temporary_of(places, place)
    if temporary is None or temporary.profile.paths.isolated:
        return
    for path in dict.fromkeys(map(os.path.normpath, islice(paths, _MOST))):
        if (
            temporary.top(path) in (None, *FOLDERS)
            or temporary.profile.paths.lookup(path).hidden_by
        ):
            continue
        with suppress(OSError, ValueError):
            real, own = os.lstat(path), temporary.inside(path)
            if own is None or (stat.S_ISREG(real.st_mode) and real.st_mtime_ns > own.st_mtime_ns):
                line = "commands have temporary folders of their own, and do not see the machine's"
                line += f" {quote(path)}: put it in the workspace or in {quote(places.tmpdir)}"
                yield path, line
