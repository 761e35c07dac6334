"""Telling each job keeper which file changes matter, and passing on what it reports."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

import anyio

from ..base.ending import Ending
from ..base.paths import within_any
from ..escalation.context import Context
from ..keeper.held import HeldCall
from ..keeper.root import PATIENCE
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox.dot_folders import DotFolders
from ..wire.line import Line
from ..wire.protocol import Calls, Kind, Watch, Watched
from .arrivals import Arrivals
from .change import Action, FileChange, Listener, Tell
from .own_installs import OwnInstalls
from .scope import NewRepositories, Scope

if TYPE_CHECKING:
    from .hard_links import HardLinks
    from .putback import Past
    from .review import Decide
    from .staging import Staging


class FileStops:
    """One for each session."""

    def __init__(
        self,
        context: Context,
        decide: Decide,
        past: Past,
        listeners: list[Listener],
        wanted: list[Watched],
    ) -> None:
        """`wanted` is what the listeners ask of every job's keeper."""
        self._context = context
        self._places = context.places
        self._decide = decide
        self._past = past
        self._new = NewRepositories()
        self._listeners = [*listeners, OwnInstalls(self._places).hear]
        self._wanted = wanted
        self._running: dict[Line, Callable[[], None]] = {}
        """For each job that stops at file changes, what brings its keeper's lists up to date."""

    def watch(self, line: Line, tree: Tree, traced: bool) -> JobFiles:
        """Call this just before a job's SPAWN."""
        files, places = JobFiles([*self._listeners, self._note_outside], tree), self._places
        wanted: list[Watched] = []
        calls, scope = Calls.FILES, None
        if tree.place.where != "host" and places.backend.follows_table:
            scope = Scope(places.profile.paths, tree.place.grant, self._new)
            arrivals = self._arrivals
            files.guard = partial(self._staging, scope, tree)
            files.check = lambda: arrivals.check(tree.notify, places.profile.paths.latest)
            if scope.hidden_folders():
                tree.on_run = partial(_tell_of_hidden, scope, tree.notify)
                if tree.root is not None:  # The broker has moved it here, and is not asked again.
                    tree.on_run(tree.root.request)
            if tree.place.keeper.launch.bars_user_namespaces:
                calls |= Calls.MADE
            if dots := (tree.place.granted or places.profile).dot_folders:
                wanted += [(Watch.HOME, folder) for folder in (dots.home, *dots.parents)]
                files.at_home = partial(self._at_home, dots, tree)
        if tree.place.where == "host":
            stops, quiet = traced and bool(self._wanted), [""]
            wanted += [(Watch.REPORTED, each.real) for each in places.upkeep.overlays.installs]
        else:
            stops, quiet = traced, ["/dev", "/proc"]
            if not places.backend.denies_access:  # Otherwise writes there are refused.
                quiet.append("/tmp")
        if stops:
            files.stops = calls
            wanted += [(Watch.QUIET, folder) for folder in quiet]
            self._running[line] = partial(self._send, line, tree, scope, wanted, set())
            self._running[line]()
            files.on_close = partial(self._running.pop, line, None)
        return files

    def _send(
        self, line: Line, tree: Tree, scope: Scope | None, fixed: list[Watched], sent: set[Watched]
    ) -> None:
        """Tell a keeper what it has not been `sent` yet."""
        wanted = [*self._wanted, *fixed]
        if tree.place.where != "host":
            table = self._places.profile.paths
            wanted += [(Watch.QUIET, folder) for folder in table.writable]
            if scope:
                scope.follow(table)
                wanted += scope.watched()
        if new := [each for each in wanted if each not in sent]:
            sent.update(new)
            line.send(Kind.WATCH, strings=[letter + text for letter, text in new])

    async def follow_profile(self) -> None:
        """A folder is about to be opened. Returns when the running jobs' keepers know of it."""
        for send in self._running.values():
            send()
        with anyio.move_on_after(PATIENCE):  # One that is stopped lets no change through either.
            for line in list(self._running):
                while line.has_unread:
                    await anyio.sleep(0.001)

    def take_links(self, tree: Tree, call: HeldCall) -> None:
        self._links.take((tree.place.granted or self._places.profile).paths, tree.notify, call)

    @cached_property
    def _links(self) -> HardLinks:
        from .hard_links import HardLinks

        return HardLinks()

    def _note_outside(self, change: FileChange, tree: Tree) -> None:
        """An overlay would go on showing what it saw before this change."""
        if tree.place.where == "host":
            self._places.upkeep.overlays.note(change.path)
            self._places.upkeep.overlays.note(change.other)

    def _at_home(
        self, dots: DotFolders, tree: Tree, call: HeldCall, change: FileChange, tell: Tell
    ) -> bool:
        """Take a call that is held only because a tool may be making a folder of its own."""
        is_at_home = within_any(change.path, (dots.home, *dots.parents))
        is_at_home &= change.refused or change.action is Action.RMDIR
        if not is_at_home or self._places.profile.paths.lookup(change.path).opened_by:
            return False
        from .dot_folders import answer

        call.defer(partial(answer, self._places, tree, call, change, tell), otherwise=errno.EROFS)
        return True

    @cached_property
    def _arrivals(self) -> Arrivals:
        root = self._context.setup.workspace.root
        return Arrivals(root, self._context.recorder, self._places.upkeep.run_soon)

    def _staging(self, scope: Scope, tree: Tree, tell: Tell) -> Staging:
        from .review import Review  # Most sessions never touch a protected file.
        from .staging import Staging

        review = Review(self._context, self._decide, self._arrivals, scope, tree, tell)
        return Staging(review, scope, tell, os.path.realpath(self._places.tmpdir), self._past)


def _tell_of_hidden(scope: Scope, notify: Callable[[str], None], request: ExecRequest) -> None:
    if os.path.basename(request.program) == "git":
        from .githidden import shown_as_deleted

        if notice := shown_as_deleted(request, scope.hidden_folders()):
            notify(notice)


class JobFiles:
    """The file changes of one job."""

    def __init__(self, listeners: list[Listener], tree: Tree) -> None:
        self._listeners = listeners
        self._tree = tree
        self._staging: Staging | None = None
        self.stops = Calls.NONE
        """How the job is to stop at file changes."""
        self.guard: Callable[[Tell], Staging] | None = None
        self.check: Callable[[], None] | None = None
        self.on_close: Callable[[], object] = lambda: None
        self.at_home: Callable[[HeldCall, FileChange, Tell], bool] | None = None

    def take(self, call: HeldCall) -> None:
        change = FileChange.of(call)
        if call.replied or self.guard is None or not change.guarded:
            self._tell(change)
            call.reply()
        elif not (self.at_home and self.at_home(call, change, self._tell)):
            self._staging = self._staging or self.guard(self._tell)
            call.defer(partial(self._staging.answer, call, change), otherwise=errno.EACCES)

    def explain(self, ending: Ending) -> Ending:
        """The command has ended. If it lost a change on the way, it has failed."""
        if self.check is not None:
            self.check()
        ending = self._tree.place.keeper.launch.explain(ending)
        lost = self._staging is not None and self._staging.lost_a_change
        return ending._replace(code=1) if lost and ending.status == 0 else ending

    def close(self) -> None:
        """No process of the job is left."""
        self.on_close()
        if self._staging is not None:
            self._staging.close()

    def _tell(self, change: FileChange) -> None:
        if change.action < Action.LOOK and not change.futile:
            for listener in self._listeners:
                listener(change, self._tree)
