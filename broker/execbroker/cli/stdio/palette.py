"""Noticing output that may have changed what the terminal's colours look like."""

from __future__ import annotations

import re

# Any operating system command but those for titles, folders, links and prompt marks. A terminal
# passes over control characters inside a sequence.
_COMMAND = re.compile(rb"\x1b[\x00-\x1a\x1c-\x1f\x7f]*(?:\](?!(?:[01278]|133);)|\Z)|\xc2\x9d")


def may_recolour(output: bytes) -> bool:
    """A sequence that is cut off at the end counts."""
    return (b"\x1b" in output or b"\x9d" in output) and _COMMAND.search(output) is not None
