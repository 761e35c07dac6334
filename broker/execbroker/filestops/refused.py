"""Turning what the keeper saw into refusals of writes."""

from __future__ import annotations

import os
import re
import stat

from ..base.paths import within, within_any
from ..base.text import quote
from ..decision.recorder import Recorder
from ..keeper.places import Places
from ..keeper.refusals import MOST_KEPT, Refusal, program_name
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox.entries import Effect, Origin
from ..sandbox.home.credentials import holds_no_secret
from ..sandbox.protect.sourced import reaches_start_up
from ..sandbox.table import Access, PathTable
from ..sandbox.workspace import too_wide
from .change import Action, FileChange
from .remedies import grant_remedy, path_remedy, whole_repository

_CHANGES = {
    Action.UNLINK: "delete",
    Action.RMDIR: "delete",
    Action.RENAME: "rename",
    Action.CHMOD: "mode",
}
_CLOSED = (Access.READ, Access.HIDDEN)
_MOVES = (Action.UNLINK, Action.RMDIR, Action.RENAME)
_BY_HAND = "run that command yourself, outside the sandbox"


def _is_incidental(path: str) -> bool:
    """Programs write these on the side, and go on if they cannot."""
    name = os.path.basename(path)
    is_probe = re.fullmatch(r"_tmp_\d+_[0-9a-f]+", name)  # pnpm looks for a place for its store.
    return bool(is_probe) or "/__pycache__" in path or (name.startswith(".") and "_history" in name)


class RefusedFiles:
    """One for each session. `hear` is a `Listener`."""

    def __init__(self, places: Places, recorder: Recorder) -> None:
        self._places = places
        self._recorder = recorder

    def _table(self, tree: Tree) -> PathTable:
        return (tree.place.granted or self._places.profile).paths.latest

    def hear(self, change: FileChange, tree: Tree) -> None:
        if tree.place.where == "host" or not self._places.backend.confines:
            return
        if not (change.refused or self._is_denied(change, tree)):
            return
        table, path = self._table(tree), os.path.normpath(change.path)
        if change.action is Action.RENAME and table.lookup(path).access not in _CLOSED:
            path = change.other
        if _is_incidental(path) and not (path.endswith("_history") and _is_named(change, path)):
            return
        request = change.ruling.request if change.ruling else None
        program = program_name(request)
        # One command can try a million files. The log gets its first few hundred.
        if len(tree.refusals.all) < MOST_KEPT:
            self._record(change)
        cause, reason, remedy = self._about_write(table, path, change, program, tree)
        refusal = Refusal(
            kind="write",
            program=program,
            target=path,
            reason=reason,
            remedy=remedy,
            request=request,
        )
        if change.explained:
            tree.refusals.keep(refusal)
        else:
            note(tree, refusal, cause)

    def _is_denied(self, change: FileChange, tree: Tree) -> bool:
        """The keeper marks only what a mount refuses."""
        if not self._places.backend.denies_access or change.action is Action.CHMOD:
            return False
        table = self._table(tree)
        paths = (change.path, change.other) if change.action is Action.RENAME else (change.path,)
        return any(
            not (table.lookup(path).opened_by or within_any(path, ("/dev", "/proc")))
            and os.access(path if _edits(change) else os.path.dirname(path), os.W_OK)
            for path in paths
        )

    def _record(self, change: FileChange) -> None:
        kind = _CHANGES.get(change.action, "modify" if change.before else "create")
        self._recorder.note(
            "file",
            exec=change.ruling.seq if change.ruling else None,
            path=change.path,
            change=kind,
            **({"to": change.other} if change.action is Action.RENAME else {}),
            refused=True,
        )

    def _about_write(
        self, table: PathTable, path: str, change: FileChange, program: str, tree: Tree
    ) -> tuple[str, str, str]:
        """What the refusals of one cause have in common, the reason, and the remedy."""
        entry = table.lookup(path).closed_by
        request = change.ruling.request if change.ruling else None
        if entry and entry.origin <= Origin.PROJECT_RULES:
            return entry.path, "it belongs to execbroker, and no rule allows that", ""
        if entry and entry.origin is Origin.ADMINISTRATOR:
            return entry.path, "the administrator has closed it", ""
        if entry and entry.origin is Origin.SETTINGS and entry.effect is not Effect.HIDE:
            remedy = "take it out of protect under [paths] in config.toml"
            return entry.path, "it is protected", remedy
        if path.endswith(("/config.lock", "/config.worktree.lock")) and not entry:
            return path, "another git has made it, and may be about to use it", ""
        if not (entry or change.explained) and table.lookup(path).access is Access.WRITE:
            return path, "that would change a protected path", ""
        if change.explained:
            return path, "it is protected, and the change was not approved", ""
        if entry and not holds_no_secret(entry):
            reason = "the sandbox hides it" if entry.effect is Effect.HIDE else "it is protected"
            return entry.path, reason, grant_remedy(request, "write", entry.path, tree)
        if entry:  # Programs outside act on the real file, and no flag opens one for a login.
            return path, "the sandbox has only a copy of it", _BY_HAND
        asked, is_target = path, path != os.path.normpath(change.path)  # A rename has a target.
        while not os.path.exists(folder := os.path.dirname(path)):  # A closed folder hid that.
            path = folder
        if within(path, "/tmp") and self._places.backend.denies_access:
            return "/tmp", "under Landlock, /tmp is read-only", "use $TMPDIR"
        is_new = path != asked or not (os.path.lexists(path) if is_target else change.before)
        # `mkdir -p` and `mv FILE FOLDER` first try the name of the folder itself.
        is_entered = not is_new and (
            os.path.isdir(path) if is_target else change.action is Action.MKDIR
        )
        itself = _edits(change) or change.action is Action.CHMOD or is_entered or too_wide(folder)
        wanted, reason = path if itself else folder, "it is outside the workspace"
        if table.isolated:  # No flag or setting would help.
            return folder, reason, ""
        # A mount of one file cannot be renamed, and a lock file that exists stops its tool.
        needs_folder = (
            path.endswith(".lock") if is_new else change.action in _MOVES and not is_entered
        )
        is_missing = wanted == path and is_new
        maker = "" if not is_missing else "mkdir" if path != asked else _maker(change, path)
        if too_wide(wanted) or (wanted == path and needs_folder) or maker is None:
            return folder, reason, _BY_HAND
        if reaches_start_up(wanted):  # Commands could leave code there that runs outside.
            return folder, reason, _BY_HAND
        if repository := whole_repository(wanted, program):
            wanted = folder = repository
        again = " and add -p to this mkdir" if _fails_if_made(request, path, asked) else ""
        first = (maker, path, again) if maker else None
        command = tree.refusals.offer_path("write", wanted, request)
        remedy = path_remedy("write", wanted, self._places.settings.paths, command, first)
        return path if is_missing else folder, reason, remedy


def _edits(change: FileChange) -> bool:
    return change.action is Action.WRITE and stat.S_ISREG(change.before)


def _fails_if_made(request: ExecRequest | None, path: str, asked: str) -> bool:
    """A plain `mkdir` would say "File exists" once the user has made its folder."""
    if request is None or path != asked or os.path.basename(request.path) != "mkdir":
        return False
    return not any(re.match(r"-v*p|--p", word) for word in request.argv[1:])


def _is_named(change: FileChange, path: str) -> bool:
    argv = change.ruling.request.argv if change.ruling else ()
    return any(os.path.basename(path) in word for word in argv)


def _maker(change: FileChange, path: str) -> str | None:
    """The program with which the user can make `path` beforehand, if the call could use that."""
    # A name that the program has made up, as mkstemp does, will be another one next time.
    is_named = _is_named(change, path)
    if change.action is Action.MKDIR:
        return "mkdir" if is_named or change.mode != 0o700 else None
    return (
        "touch"
        if change.action is Action.WRITE and (is_named or not change.flags & os.O_EXCL)
        else None
    )


def note(tree: Tree, refusal: Refusal, cause: str) -> None:
    tree.refusals.keep(refusal)
    hint(tree, refusal, cause)


def hint(tree: Tree, refusal: Refusal, cause: str) -> None:
    line = f"{refusal.program or 'a program'} may not {refusal.kind} {quote(refusal.target)}"
    remedy = f"; to allow it: {refusal.remedy}" if refusal.remedy else ""
    tree.refusals.hold(f"{line}: {refusal.reason}{remedy}", refusal.request, cause)
