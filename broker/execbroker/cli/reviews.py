"""Setting up the review of a session's changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..sandbox import Workspace, default_profile
from ..settings import Settings
from ..undo.content import Beneath
from ..undo.history.commands import History
from ..undo.history.diff import Contents
from ..undo.history.folding import Folding
from ..undo.history.review import Review
from ..undo.history.summary import net_result
from ..undo.store.journal import Journal
from ..undo.taking_back import choice


def review_of(journal: Journal, history: History, settings: Settings, *, whole: bool) -> Review:
    folders = choice.folders_of(journal)
    beneath = Beneath(folders)
    contents = Contents(choice.family_of(journal, history.every), beneath)
    net = net_result(journal).outcomes
    folding = Folding(beneath, contents, net, protected(folders, settings))
    return Review(journal, history.stack, contents, folding, whole=whole)


def protected(folders: Sequence[str], settings: Settings) -> Callable[[str], bool]:
    workspace = Workspace(folders[0], folders[1] if folders[1:] else None)
    profile = default_profile(
        workspace, tmpdir=folders[0], protect=settings.files, paths=settings.paths
    )
    return lambda path: profile.paths.lookup(path).protected_by is not None
