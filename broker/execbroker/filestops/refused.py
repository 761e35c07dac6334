"""Turning what the keeper saw into refusals of writes, and of reads of hidden files."""

from __future__ import annotations

import json
import os
import stat

from ..base.paths import within, within_any
from ..base.text import quote
from ..decision.recorder import Recorder
from ..keeper.places import Places
from ..keeper.refusals import MOST_KEPT, Refusal, program_name
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox.profile import Access, Profile, access_at
from ..sandbox.workspace import too_wide
from .change import Action, FileChange

_CHANGES = {
    Action.UNLINK: "delete",
    Action.RMDIR: "delete",
    Action.RENAME: "rename",
    Action.CHMOD: "mode",
}
_MOST_ARGUMENTS = 64
# The keeper does not stop at reads. These programs are known to look here for their login.
_LOGINS = {
    "aws": ".aws",
    "az": ".azure",
    "gcloud": ".config/gcloud",
    "gh": ".config/gh",
    "glab": ".config/glab-cli",
    "twine": ".pypirc",
    "psql": ".pgpass",
    "mysql": ".my.cnf",
    "gpg": ".gnupg",
    **dict.fromkeys(("kubectl", "helm"), ".kube"),
    **dict.fromkeys(("ssh", "sftp"), ".ssh"),
}


def _short(path: str) -> str:
    home = os.path.realpath(os.path.expanduser("~"))
    return f"~{path.removeprefix(home)}" if home != "/" and within(path, home) else path


def _listed(path: str) -> str:
    return json.dumps([_short(path)], ensure_ascii=False)


def _is_incidental(path: str) -> bool:
    """Programs write these on the side, and go on if they cannot."""
    name = os.path.basename(path)
    return "/__pycache__" in path or (name.startswith(".") and "_history" in name)


class RefusedFiles:
    """One for each session. This is a `Listener`."""

    def __init__(self, places: Places, recorder: Recorder) -> None:
        self._places = places
        self._recorder = recorder

    def _profile(self, tree: Tree) -> Profile:
        return tree.place.granted or self._places.profile

    def hear(self, change: FileChange, tree: Tree) -> None:
        if tree.place.where == "host" or self._places.backend_name == "none":
            return
        if not (change.refused or self._landlock_refuses(change, tree)):
            return
        profile, path = self._profile(tree), change.path
        if change.action is Action.RENAME and _may_write(profile.current(), path):
            path = change.other
        if _is_incidental(path):
            return
        request = change.ruling.request if change.ruling else None
        program = program_name(request)
        # One command can try a million files. The log gets its first few hundred.
        if len(tree.refusals.all) < MOST_KEPT:
            self._record(change)
        cause, reason, remedy = self._about_write(profile, path, change, program, tree)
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
            _note(tree, refusal, cause)

    def _landlock_refuses(self, change: FileChange, tree: Tree) -> bool:
        """The keeper marks only what a mount refuses."""
        if self._places.backend_name != "landlock" or change.action is Action.CHMOD:
            return False
        allowed = (*self._profile(tree).writable, "/dev", "/proc")
        paths = (change.path, change.other) if change.action is Action.RENAME else (change.path,)
        return any(
            not within_any(path, allowed)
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
        self, profile: Profile, path: str, change: FileChange, program: str, tree: Tree
    ) -> tuple[str, str, str]:
        """What the refusals of one cause have in common, the reason, and the remedy."""
        if own := _holder(path, (*profile.sealed, *profile.secret)):
            return own, "it belongs to execbroker, and no rule allows that", ""
        later = path if any(pattern.covers(path) for pattern in profile.protect) else None
        if top := _holder(path, profile.protected) or later:
            return top, "it is protected", "take it out of protect under [paths] in config.toml"
        if change.explained:
            return path, "it is protected, and the change was not approved", ""
        if top := _holder(path, profile.hidden):
            return top, "the sandbox hides it", _grant(program, "write", top, tree)
        if top := _holder(path, profile.current().read_only):
            return top, "it is protected", _grant(program, "write", top, tree)
        folder = os.path.dirname(path)
        if within(path, "/tmp") and self._places.backend_name == "landlock":
            return "/tmp", "under Landlock, /tmp is read-only", "use $TMPDIR"
        is_new = not change.before or path != change.path
        itself = _edits(change) or change.action is Action.CHMOD or too_wide(folder)
        wanted, reason = path if itself else folder, "it is outside the workspace"
        if profile.isolated:  # No flag or setting would help.
            return folder, reason, ""
        # A mount of one file cannot be renamed, and a lock file that exists stops its tool.
        needs_folder = path.endswith(".lock") if is_new else change.action in _MOVES
        if too_wide(wanted) or (wanted == path and needs_folder):
            return folder, reason, "run that command yourself, outside the sandbox"
        remedy = f"--write {quote(wanted)}, or write = {_listed(wanted)} under [paths]"
        if wanted == path and is_new:
            remedy = f"create it yourself, then use {remedy}"
        return wanted if wanted == path and is_new else folder, reason, remedy

    def failed(self, request: ExecRequest, tree: Tree) -> None:
        """A program has failed. Note any hidden file that it was given, or is known to need."""
        if tree.place.where == "host" or self._places.backend_name in ("none", "executor"):
            return
        profile, program = self._profile(tree), program_name(request)
        words = [word.rpartition("=")[2] for word in request.argv[1:_MOST_ARGUMENTS]]
        if login := _LOGINS.get(program):
            words.append(os.path.realpath(os.path.expanduser(f"~/{login}")))
        hidden = tuple(profile.hidden)
        for path in (os.path.normpath(os.path.join(request.cwd, word)) for word in words if word):
            if (
                path.startswith(hidden)
                and (top := _holder(path, hidden))
                and access_at(profile.layout(), path) is Access.HIDDEN
                and os.path.exists(path)
            ):
                ours = _holder(path, profile.secret)
                refusal = Refusal(
                    kind="read",
                    program=program,
                    target=path,
                    reason="it belongs to execbroker" if ours else "the sandbox hides it",
                    remedy="" if ours else _grant(program, "read", path, tree),
                    request=request,
                )
                _note(tree, refusal, top)


_MOVES = (Action.UNLINK, Action.RMDIR, Action.RENAME)


def _edits(change: FileChange) -> bool:
    return change.action is Action.WRITE and stat.S_ISREG(change.before)


def _may_write(profile: Profile, path: str) -> bool:
    return access_at(profile.layout(), path) in (Access.WRITE, Access.PRIVATE, Access.OVERLAID)


def _holder(path: str, folders: tuple[str, ...]) -> str | None:
    return next((folder for folder in folders if within(path, folder)), None)


def _grant(program: str, access: str, path: str, tree: Tree) -> str:
    if tree.place.grant is not None:
        return f"add {access}={_listed(path)} to its rule's grant"
    name = json.dumps(program or "PROGRAM", ensure_ascii=False)
    return f'rule({name}, action="escalate", ask=True, grant=grant({access}={_listed(path)}))'


def _note(tree: Tree, refusal: Refusal, cause: str) -> None:
    tree.refusals.keep(refusal)
    line = f"{refusal.program or 'a program'} may not {refusal.kind} {quote(refusal.target)}"
    remedy = f"; to allow it: {refusal.remedy}" if refusal.remedy else ""
    tree.refusals.hold(f"{line}: {refusal.reason}{remedy}", refusal.request, cause)
