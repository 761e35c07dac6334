"""Widening a profile by a grant."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from ..model import Grant
from .profile import Profile
from .reach import Reach
from .workspace import Workspace


def _paths(given: Iterable[str], workspace: Workspace) -> tuple[str, ...]:
    return tuple(
        os.path.realpath(os.path.join(workspace.root, os.path.expanduser(p))) for p in given
    )


def widen(profile: Profile, grant: Grant, can_write: Callable[[str], bool]) -> Profile:
    return replace(
        profile,
        writable=profile.writable + _paths(grant.write, profile.workspace),
        visible=profile.visible + _paths(grant.read, profile.workspace),
        sockets=_paths(grant.sockets, profile.workspace),
        network=grant.network,
    )


def granted_reach(grants: Iterable[Grant], workspace: Workspace) -> Reach:
    return Reach.of(path for grant in grants for path in _paths(grant.write, workspace))
