"""What the broker itself knows about the tree that a request comes from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..model import Verdict, Where
from .judge import Ruling
from .requests import CanWrite


@dataclass(slots=True)
class Origin:
    where: Where
    can_write: CanWrite
    env: Mapping[str, str]
    """The variables that the tree began with."""
    first: Verdict | None = None
    """The verdict for the tree's first exec, if the broker chose that program itself."""
    rooted: bool = True
    """Whether the first exec is the ancestor of all the rest."""
    root: Ruling | None = None
