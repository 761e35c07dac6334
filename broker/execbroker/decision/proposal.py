"""Changes to protected files, as a request."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from .routing import Ruling


class ProposedFile(NamedTuple):
    path: str
    change: str
    sha256: str | None


class Proposal(Struct, frozen=True):
    files: tuple[ProposedFile, ...]
    diff: str
    """What the question shows. It is empty if the changes are harmless, and need none."""
    pid: int
    parent: Ruling | None
