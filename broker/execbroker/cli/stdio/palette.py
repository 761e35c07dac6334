"""Noticing output that may have changed what the terminal's colours look like."""

from __future__ import annotations

import re

# This matches any OSC escape sequence except those for titles, folders, links and prompt marks. It
# allows control characters inside the sequence, because terminals skip them.
_COMMAND = rb"\x1b[\x00-\x1a\x1c-\x1f\x7f]*(?:\](?!(?:[01278]|133);)|\Z)|\xc2\x9d"


def may_recolour(output: bytes) -> bool:
    """Whether the output may change the palette. A sequence that is cut off at the end counts."""
    return (b"\x1b" in output or b"\x9d" in output) and re.search(_COMMAND, output) is not None
