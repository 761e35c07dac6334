"""The paths in an agent's profile."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

_PLACE = re.compile(r"\$\{(\w+):-([^}]+)\}", re.ASCII)


def expand(text: str, variables: Mapping[str, str] | None = None) -> str:
    """Fill in `${NAME:-default}`, where the variable holds an absolute path, and a leading `~`."""
    known = os.environ if variables is None else variables

    def place(match: re.Match[str]) -> str:
        value = known.get(match[1], "")
        return value if os.path.isabs(value) else os.path.expanduser(match[2])

    return os.path.expanduser(_PLACE.sub(place, text))
