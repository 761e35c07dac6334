"""Checking a command that is about to leave against its caller's own temporary folders."""

from __future__ import annotations

from ..decision.temporary_paths import Temporary, fitted
from ..keeper.places import Place, Places
from ..keeper.tree import Tree
from ..model import ExecRequest, Verdict


def temporary_of(places: Places, place: Place) -> Temporary | None:
    """The temporary folders of a place, if they are not the machine's."""
    if place.where == "host" or not places.backend.shares_tmp:
        return None
    return Temporary(place.granted or places.profile, place.keeper.root)


def checked(places: Places, tree: Tree, request: ExecRequest, verdict: Verdict) -> Verdict:
    """What an escalating verdict comes to. A command with a grant shares the session's folders."""
    if verdict.grant is not None or verdict.reads_git or not tree.rooted:
        return verdict
    if temporary := temporary_of(places, tree.place):
        verdict, hint = fitted(request, verdict, temporary, places.tmpdir)
        if hint:
            tree.refusals.hold(hint, request)
    return verdict
