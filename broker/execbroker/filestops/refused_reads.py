"""Explaining a failure that a closed or hidden path has probably caused."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from ..base.locations import XDG_FOLDERS, xdg_folder
from ..base.paths import within
from ..base.ssh_command import SshCommand
from ..base.text import ask_to_run, quote
from ..decision.recorder import Recorder
from ..decision.routing import Ruling
from ..keeper.places import Places
from ..keeper.refusals import MOST_KEPT, Refusal, program_name
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox import references
from ..sandbox.entries import Origin
from ..sandbox.home.credentials import holds_no_secret
from ..sandbox.home.tools import has_its_settings, login_of
from ..sandbox.table import Access, PathStatus, PathTable
from ..sandbox.workspace import too_wide
from .namesakes import namesakes
from .refused import hint, note
from .remedies import RECEIVER, grant_remedy, outside_remedy, path_remedy, whole_repository

_HIDDEN_BY = {
    Origin.EXECBROKER: "it belongs to execbroker",
    Origin.ADMINISTRATOR: "the administrator has closed it",
}
_FRESH = 1  # seconds for which a look at the project's files holds; a test suite fails often


class RefusedReads:
    """One for each session."""

    def __init__(self, places: Places, recorder: Recorder) -> None:
        self._places = places
        self._recorder = recorder
        self._needs: dict[object, list[tuple[str, str]]] = {}
        self._expires = 0.0
        self._links_told = False

    def failed(self, ruling: Ruling, tree: Tree) -> None:
        """A program has failed. Note each closed path that it was given, or is known to need."""
        if (table := self._table(tree)) is None:
            return
        request, program = ruling.request, program_name(ruling.request)
        tree.refusals.program_failed(request)
        if self._places.backend.confines and _is_setuid(request):
            remedy = outside_remedy(program, ", watch=False")
            line = f"{program} is setuid, and gains no rights in a sandbox; to allow it: {remedy}"
            tree.refusals.hold_alone(line, request)
        given = list(references.in_arguments(request.argv, request.cwd))
        if opened := self._places.worktrees:  # One that git has failed to fill has just gone.
            given = [each for each in given if os.path.realpath(each) not in opened]
        for status in _closed(table, given):
            self._refuse(status, ruling, tree, is_certain=True)
        # A program that looks before it writes, as SQLite does, gets no further than the folder.
        for status in _closed_folders(table, (each for each in given if not os.path.lexists(each))):
            self._refuse(status, ruling, tree, is_certain=False)
        for path, line in namesakes(self._places, tree.place, given):
            tree.refusals.hold(line, request, cause=path)
        login = login_of(program)
        guessed = [] if has_its_settings(program) else references.own_folders(program)
        for status in _closed(table, [login] if login else guessed):
            if not _has_placeholders(table, status.path):
                self._refuse(status, ruling, tree, is_certain=False)
        if table.isolated:
            return
        needs = self._project_needs(table, ruling)
        if not self._links_told and (request.parent is None or ruling is tree.root):
            links = _unopened(table, references.links_in(table.names.workspace.root))
            needs, self._links_told = needs + links, bool(links)
        for path, file in _outermost(needs):
            line = f"{quote(os.path.relpath(file, table.names.workspace.root))} refers to"
            remedy = self._remedy(path, request, tree)
            line += f" {quote(path)}, which is closed; to allow it: {remedy}"
            tree.refusals.hold(line, request, cause=_to_open(path))

    def in_output(self, tree: Tree, output: bytes) -> None:
        """A whole command has failed, and `output` is the end of what it said."""
        if (table := self._table(tree)) is not None:
            cwd = tree.env.get("PWD") or table.names.workspace.root
            paths = list(references.in_output(os.fsdecode(output), cwd))
            for status in _closed(table, paths):
                if not any(each.target == status.path for each in tree.refusals.all):
                    self._refuse(status, None, tree, is_certain=False)
            if not tree.place.traced and not self._places.backend.denies_access:
                self._guess_writes(table, paths, tree)

    def _guess_writes(self, table: PathTable, paths: list[str], tree: Tree) -> None:
        """The shell gate sees no write, and in a closed folder one fails just as a read does."""
        for status in _closed_folders(table, (each for each in paths if not os.path.isdir(each))):
            folder, command = (
                quote(status.path),
                tree.refusals.offer_path("write", status.path, None),
            )
            remedy = ask_to_run(command) if command else f"--write {folder}"
            tree.refusals.hold(f"to let commands write in {folder}: {remedy}")

    def _remedy(self, path: str, request: ExecRequest | None, tree: Tree) -> str:
        access, wanted, program = "read", _to_open(path), program_name(request)
        if request and (program == RECEIVER or (program == "git" and "push" in request.argv)):
            folder = f"{path}/.git" if os.path.isdir(f"{path}/.git") else path
            if whole_repository(folder, RECEIVER) == folder:
                access, wanted = "write", folder
        command = tree.refusals.offer_path(access, wanted, request)
        return path_remedy(access, wanted, self._places.settings.paths, command)

    def _table(self, tree: Tree) -> PathTable | None:
        if tree.place.where == "host" or not self._places.backend.follows_table:
            return None
        return (tree.place.granted or self._places.profile).paths.latest

    def _project_needs(self, table: PathTable, ruling: Ruling) -> list[tuple[str, str]]:
        if (now := time.monotonic()) > self._expires:
            self._needs, self._expires = {}, now + _FRESH
        request, workspace = ruling.request, table.names.workspace
        key = (request.path, request.cwd, request.argv[1:2])
        if key not in self._needs:
            project = references.Project(workspace.root, workspace.git_common_dir)
            self._needs[key] = _unopened(table, project.needs(*key[:2], request.argv))
        return self._needs[key]

    def _refuse(
        self, status: PathStatus, ruling: Ruling | None, tree: Tree, is_certain: bool
    ) -> None:
        path, request = status.path, ruling.request if ruling else None
        program, earlier = program_name(request), tree.refusals.all
        likely = request or tree.refusals.culprit
        if any(each.kind == "write" and within(each.target, path) for each in earlier):
            return
        if entry := status.hidden_by:
            reason, cause = _HIDDEN_BY.get(entry.origin, "the sandbox hides it"), entry.path
            remedy = grant_remedy(likely, "read", path, tree) if entry.origin.grant_lifts else ""
            if tree.place.grant is None and (objection := _why_ssh_has_no_key(likely, path)):
                reason, remedy = objection, ""
            if entry.text is not None:  # The read has worked, so this is no refusal.
                line = f"{program or 'a program'} gets {quote(path)} without its secrets"
                line += f"; if it needs them: {remedy}" if remedy else ""
                return tree.refusals.hold(line, request, cause)
        else:
            reason, cause, remedy = (
                "it is outside the workspace",
                _to_open(path),
                self._remedy(path, request, tree),
            )
        is_new = not any((each.program, each.target) == (program, path) for each in earlier)
        if is_certain and is_new and len(earlier) < MOST_KEPT:
            seq = ruling.seq if ruling else None
            self._recorder.note("file", exec=seq, path=path, change="read", refused=True)
        refusal = Refusal(
            kind="read", program=program, target=path, reason=reason, remedy=remedy, request=request
        )
        # A result's denials must not be what a command's output says.
        (note if ruling else hint)(tree, refusal, cause)


def _why_ssh_has_no_key(request: ExecRequest | None, path: str) -> str | None:
    """A command line that keeps ssh in the sandbox is to be changed, and not given a grant."""
    if request is None or program_name(request) != "ssh" or not within(path, login_of("ssh") or ""):
        return None
    command = SshCommand.read(request.argv[1:])
    return None if command.is_gits_own else command.objection


def _has_placeholders(table: PathTable, folder: str) -> bool:
    """Whether the broker stands in for the login in a folder, so that its tool needs no grant."""
    return any(os.path.dirname(e.path) == folder for e in table.entries if e.why == "a login")


def _closed(table: PathTable, paths: Iterable[str]) -> list[PathStatus]:
    """Those of the paths that the machine has, and the sandbox cannot read."""
    found = []
    for path in paths:
        if not os.path.exists(path):
            continue
        status = table.lookup(os.path.realpath(path))
        if status.access is Access.HIDDEN and status.path != "/":
            entry = status.hidden_by
            # No flag opens a path to an isolated session, which must not learn what exists.
            if not holds_no_secret(entry) if entry else not table.isolated:
                found.append(status)
    return found


def _closed_folders(table: PathTable, paths: Iterable[str]) -> list[PathStatus]:
    """Those folders of the paths that a flag could open."""
    found = _closed(table, map(os.path.dirname, paths))
    return [status for status in found if status.is_unopened and not too_wide(status.path)]


def _unopened(table: PathTable, needs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    found = []
    with suppress(OSError, ValueError):
        for path, file in needs:
            for status in _closed(table, [path]):
                if status.is_unopened and not too_wide(status.path):
                    found.append((status.path, file))
    return found


def _outermost(needs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [
        (path, file)
        for path, file in needs
        if not any(path != other and within(path, other) for other, _ in needs)
    ]


def _to_open(path: str) -> str:
    """A file's neighbours are likely to be needed too, unless many programs share its folder."""
    folder = os.path.dirname(path)
    is_shared = too_wide(folder) or folder in map(os.path.realpath, map(xdg_folder, XDG_FOLDERS))
    return path if os.path.isdir(path) or is_shared else folder


def _is_setuid(request: ExecRequest) -> bool:
    with suppress(OSError, ValueError):
        status = os.stat(request.program)
        return bool(status.st_mode & stat.S_ISUID) and status.st_uid == 0 and not request.writable
    return False
