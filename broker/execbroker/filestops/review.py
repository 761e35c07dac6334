"""Settling changes to protected files: judge them, have them asked about, and apply them."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec.structs import replace

from ..approval.outcome import Outcome
from ..base import content
from ..base.content import MISSING
from ..base.paths import within, within_any
from ..base.text import printable, quote
from ..base.threads import off_loop
from ..decision.recorder import Proposal, ProposedFile
from ..escalation.context import Context
from ..keeper.refusals import program_name
from ..keeper.tree import Tree
from ..sandbox.gitfiles import git_dir_of
from ..sandbox.protected_names import has_protected_name
from .arrivals import Arrivals
from .change import Action, FileChange, Tell
from .edits import Edit
from .gitjudge import GitJudge
from .moves import Adoption
from .scope import Scope

_MOST_NAMES = 3

Decide = Callable[[Proposal, Tree], Awaitable[Outcome]]


class Review:
    def __init__(
        self,
        context: Context,
        decide: Decide,
        arrivals: Arrivals,
        scope: Scope,
        tree: Tree,
        tell: Tell,
    ) -> None:
        self._context = context
        self._decide = decide
        self.arrivals = arrivals
        self._scope = scope
        self._tree = tree
        self._tell = tell
        self.git = GitJudge(context, scope, arrivals)
        self._approved: set[tuple[str, str | None]] = set()
        self._removable: dict[int, str] = {}
        """By process, the folder that it may remove with no more questions."""

    async def settle(
        self, edits: Sequence[Edit], by: FileChange, apply: Callable[[], None] | None = None
    ) -> bool:
        """Make the edits, by `apply` if that is given. If they are not made, say why."""
        edits = [edit for edit in edits if edit.before != edit.after]
        if apply is None:
            edits = [edit for edit in edits if not self._is_agents_cache(edit.path)]
        try:
            adoption = await off_loop(Adoption, edits)
            if edits:
                proposal = await off_loop(self._propose, [*edits, *adoption.edits], by)
                outcome = await self._decide(proposal, self._tree)
                if not outcome.allowed:
                    self.refuse([_as_change(edit, by) for edit in edits], outcome.reason)
                    return False
                self._approved.update((edit.path, edit.sha256) for edit in edits)
            (apply or partial(self.apply, edits, by))()
            adoption.confirm()
        except OSError as error:
            self.refuse([_as_change(edit, by) for edit in edits] or [by], str(error.strerror))
            return False
        names_more = False
        for edit in (*edits, *adoption.edits):
            names_more |= self._scope.follow_config(edit.path)
            if edit.change == "create" and edit.path.endswith("/config"):
                self._scope.note_made(os.path.dirname(edit.path))
        self.arrivals.expect([edit.path for edit in edits])
        if names_more or any(edit.change == "create" for edit in edits):
            await self._scope.refresh()
            await self._context.places.upkeep.run()
        return True

    def _is_agents_cache(self, path: str) -> bool:
        agent = self._context.setup.agent
        if agent is None or self._tree.place.grant is not agent.grant:
            return False
        return any(path == f"{self._scope.common}/{name}" for name in agent.git_caches)

    async def allows_removal(self, folder: str, edits: Sequence[Edit], by: FileChange) -> bool:
        """Ask ahead of the `edits`, which the process is on its way to make."""
        outcome = await self._decide(await off_loop(self._propose, edits, by), self._tree)
        if outcome.allowed:
            self._removable[by.pid] = folder
        else:
            self.refuse([_as_change(edit, by) for edit in edits], outcome.reason)
        return outcome.allowed

    def forget(self, pid: int) -> None:
        """The process exits."""
        self._removable.pop(pid, None)

    def say(self, notice: str | None) -> None:
        if notice:
            self._tree.notify(notice)

    def refuse(self, changes: Sequence[FileChange], why: str) -> None:
        paths = [change.path for change in changes]
        names = ", ".join(quote(self._name(path)) for path in paths[:_MOST_NAMES])
        if len(paths) > _MOST_NAMES:
            names += f" and {len(paths) - _MOST_NAMES} more"
        what = f"file {names}" if len(paths) == 1 else f"files {names}"
        ruling = changes[0].ruling
        program = program_name(ruling.request if ruling else None) or "a program"
        self._tree.notify(
            f"{printable(program)} could not change the protected {what}: {printable(why)}"
        )
        for change in changes:
            self._tell(replace(change, refused=True, explained=True))

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self._scope.root}/")

    def _propose(self, edits: Sequence[Edit], by: FileChange) -> Proposal:
        gone = [edit.path for edit in edits if edit.before.kind == stat.S_IFDIR]
        removable = [self._removable[by.pid]] if by.pid in self._removable else []
        asked = [
            edit
            for edit in edits
            if not (edit.after == MISSING and self.goes_with(edit.path, gone))
            and not (edit.after == MISSING and within_any(edit.path, removable))
            and not (edit.change == "mode" and self._was_approved(edit))
            and not self._scope.is_being_made(edit.path, by.ruling)
            and not edit.is_harmless_mode
            and not self.git.is_harmless(edit)
        ]
        # The question shows all that its answer decides.
        shown = edits if asked else ()
        return Proposal(
            files=tuple(ProposedFile(edit.path, edit.change, edit.sha256) for edit in edits),
            diff="\n".join(line for edit in shown for line in edit.lines(self._name(edit.path))),
            pid=by.pid,
            parent=by.ruling,
        )

    def is_running(self, pid: int) -> bool:
        """Whether the job has this process. Where that cannot be told, it does not."""
        return os.path.exists(f"{self._tree.place.keeper.root or ''}/proc/{pid}/cwd")

    def open_files(self, pid: int) -> str:
        return f"{self._tree.place.keeper.root or ''}/proc/{pid}/fd"

    def is_first(self, pid: int) -> bool:
        """Whether it is the process whose status is the job's."""
        first = self._tree.leader
        return first is not None and first.request.pid == pid

    def _was_approved(self, edit: Edit) -> bool:
        """A hook is often written first and made executable next, and one yes covers both."""
        return (edit.path, edit.sha256) in self._approved and not edit.after.mode & stat.S_IWOTH

    def goes_with(self, path: str, folders: Sequence[str]) -> bool:
        """Whether removing `folders` removes the whole project or worktree that `path` is for."""
        if not self._scope.is_protected(path):
            return True
        if path.endswith("/.git") and self._scope.is_mounted(path):
            # Git would enter any repository that took a submodule's place.
            named = git_dir_of(os.path.dirname(path)) or ""
            if not os.path.dirname(named).endswith("/worktrees"):
                return False
        worktrees = [up for up in folders if os.path.dirname(up).endswith("/.git/worktrees")]
        return within_any(path, worktrees) or any(
            within(path, folder)
            and has_protected_name(path, folder)
            and not self._scope.is_protected(folder)
            for folder in folders
        )

    def apply(self, edits: Sequence[Edit], by: FileChange) -> None:
        if any(content.read(edit.path) != edit.before for edit in edits):
            raise OSError(errno.ESTALE, "something else has changed it meanwhile")
        for edit in sorted(edits, key=lambda edit: edit.path, reverse=True):  # Folders go last.
            before, after = edit.before, edit.after
            self._tell(_as_change(edit, by))
            if before.kind == stat.S_IFDIR and os.listdir(edit.path):
                continue  # The job has put a new file in it since.
            both_files = before.kind == after.kind == stat.S_IFREG
            if both_files and before.mode & stat.S_IWUSR and self._scope.is_mounted(edit.path):
                # Replacing the file would drop its mount, and leave it open for a moment.
                content.overwrite(edit.path, after)
            else:
                content.write(edit.path, after)


def _as_change(edit: Edit, by: FileChange) -> FileChange:
    before, after = edit.before, edit.after
    if after == MISSING:
        action = Action.RMDIR if before.kind == stat.S_IFDIR else Action.UNLINK
    elif after.kind == stat.S_IFLNK:
        action = Action.SYMLINK
    else:
        action = Action.CHMOD if edit.change == "mode" else Action.WRITE
    return FileChange(
        action,
        edit.path,
        os.fsdecode(after.data) if action is Action.SYMLINK else "",
        flags=os.O_WRONLY | os.O_CREAT | os.O_TRUNC if action is Action.WRITE else 0,
        mode=after.mode,
        before=before.kind | before.mode,
        pid=by.pid,
        ruling=by.ruling,
    )
