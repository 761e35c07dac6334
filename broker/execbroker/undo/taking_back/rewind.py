"""Taking steps back in a model of the workspace, newest first. Nothing is written here."""

from __future__ import annotations

import stat
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from msgspec.structs import replace

from ..obstacle import CHANGED, HOLDS_NAMED, INCOMPLETE, NO_FOLDER, NOT_EMPTY, SHARED, Kind, Reason
from ..records import UNKNOWN_SIZE, UNSAVED, Seen, State, Step, same, same_content
from ..store.journal import Event, Journal
from .model import Entry, Model, Node


class _Left(Exception):
    """The step cannot be taken back, for this reason."""


class Rewind:
    """`chosen` and `blocked` have the times of steps. `blocked` gives each a reason.

    `named` has the paths that stay and are no obstacle. At a path that `may_fill`, a missing
    file is none either, so that moving a newer file away brings the older one within reach.
    """

    def __init__(
        self,
        model: Model,
        chosen: Container[int],
        blocked: Mapping[int, Reason],
        named: Iterable[str],
        *,
        may_fill: Callable[[str], bool],
    ) -> None:
        self._model, self._chosen, self._blocked = model, chosen, blocked
        self._named, self._may_fill = set(named), may_fill
        self._inodes: dict[int, Node] = {}
        """What each inode of the journals stands for, at the moment that has been reached."""
        self._digests: dict[tuple[int, ...], str] = {}
        self._differs: dict[Entry, Reason] = {}
        self.taken: list[Step] = []
        self.stuck: dict[str, list[tuple[Step, Reason]]] = {}

    def run(self, events: Sequence[Event]) -> Rewind:
        for journal, event in reversed(events):
            chosen = isinstance(event, Step) and event.time in self._chosen
            try:
                if isinstance(event, Seen):
                    self._compare(journal, event.path, event.state)
                    continue
                for state in (event.before, event.replaced):
                    if state is not None and state.digest:
                        self._digests[state.stamp[1:]] = state.digest
                (self._take_back if chosen else self._pass_over)(journal, event)
            except OSError as error:
                if chosen and isinstance(event, Step):
                    self._leave(event, Reason(str(error.strerror), Kind.PASSING))
        return self

    def _leave(self, step: Step, reason: Reason) -> None:
        self.stuck.setdefault(step.to or step.path, []).append((step, reason))
        if reason.kind is Kind.NAMED:
            self._named.add(step.to or step.path)

    def _is(self, node: Node | None, state: State | None) -> bool:
        if same(self._model.state(node, state), state):
            return True
        # A large file is known by its time, which an undo renews. A later step read its content.
        if state is None or state.digest or not (digest := self._digests.get(state.stamp[1:])):
            return False
        state = replace(state, digest=digest)
        return same(self._model.state(node, state), state)

    def _compare(self, journal: Journal, path: str, state: State | None) -> bool:
        """Earlier steps at `path` may be taken back only if it is as the journal says."""
        if (entry := self._model.find(path)) is None:
            return state is None
        if not self._is(entry.now, state):
            entry.vouched = None
            self._differs[entry] = SHARED if state and state.size == UNKNOWN_SIZE else CHANGED
            return False
        entry.vouched = journal
        if entry.now is not None and state is not None:
            self._inodes[state.inode] = entry.now
        return True

    def _pass_over(self, journal: Journal, step: Step) -> bool:
        """The step stays. Returns whether its paths are as they were before it anyway."""
        first = self._compare(journal, step.path, step.before)
        return (not step.to or self._compare(journal, step.to, step.replaced)) and first

    def _take_back(self, journal: Journal, step: Step) -> None:
        try:
            if why := self._blocked.get(step.time):
                raise _Left(why)
            if step.unsaved == "hidden":
                raise _Left(Reason(UNSAVED[step.unsaved]))
            if (entry := self._model.find(step.path)) is None:
                raise _Left(NO_FOLDER)
            if step.to:
                self._move_back(journal, step, entry)
            elif step.operation == "put" or step.before is None:
                self._put_back(journal, step, entry)
            elif entry.now is not None or not self._may_fill(step.path):
                self._change_back(journal, step, entry)
            elif step.operation == "write":
                self._put_back(journal, step, entry)
            self.taken.append(step)
        except _Left as left:
            if not self._pass_over(journal, step) and not self._is_restored(step):
                self._leave(step, left.args[0])
            elif step.path in self.stuck and self._is_as_before(step):
                del self.stuck[step.path]  # The later steps are beside the point.

    def _is_as_before(self, step: Step) -> bool:
        """Whether the content is back already, with no rename in between to account for."""
        renamed = step.to or any(later.to for later, _ in self.stuck[step.path])
        return not renamed and step.operation != "mode"

    def _is_restored(self, step: Step) -> bool:
        """Whether a temporary file's rename over another has been taken back already."""
        if step.operation != "rename" or step.replaced is None:
            return False
        source, target = self._model.find(step.path), self._model.find(step.to)
        return bool(source and target and not source.now and self._is(target.now, step.replaced))

    def _require_vouched(self, journal: Journal, entry: Entry) -> None:
        if entry.vouched is not journal:
            raise _Left(self._differs.get(entry, INCOMPLETE))

    def _set(self, journal: Journal, step: Step, entry: Entry, node: Node | None) -> None:
        entry.put(node)
        entry.vouched = journal
        entry.steps.append(step)

    def _put_back(self, journal: Journal, step: Step, entry: Entry) -> None:
        now, before = entry.now, step.before
        # To fill an empty place loses nothing.
        if now is not None or not (step.change == "delete" or self._may_fill(step.path)):
            self._require_vouched(journal, entry)
        if now is not None and now.state.is_folder:
            if before is not None and before.is_folder:  # The call failed.
                return
            if inside := [f"{step.path}/{name}" for name in self._model.names(now)]:
                raise _Left(HOLDS_NAMED if self._named.issuperset(inside) else NOT_EMPTY)
        self._set(journal, step, entry, self._revive(journal, step, before))

    def _change_back(self, journal: Journal, step: Step, entry: Entry) -> None:
        self._require_vouched(journal, entry)
        node, before = entry.now, step.before
        assert before is not None
        if node is None or stat.S_IFMT(node.state.mode) != stat.S_IFMT(before.mode):
            raise _Left(CHANGED)
        if step.operation == "write":
            self._refill(journal, step, node, before)
        node.state = replace(node.state, mode=before.mode)
        node.steps.append(step)
        self._inodes[before.inode] = node

    def _refill(self, journal: Journal, step: Step, node: Node, state: State) -> None:
        if not self._has_content(node, state):
            node.state, node.source = state, journal
            node.steps.append(step)

    def _has_content(self, node: Node, state: State) -> bool:
        return same_content(self._model.state(node, state) or node.state, state)

    def _move_back(self, journal: Journal, step: Step, source: Entry) -> None:
        before = step.before
        assert before is not None
        if (target := self._model.find(step.to)) is None:
            raise _Left(NO_FOLDER)
        if source.now is not None and step.operation == "rename":  # It failed, or was reused.
            raise _Left(Reason("its old name is taken"))
        if target.now is None and step.replaced is not None and self._may_fill(step.to):
            self._set(journal, step, target, self._revive(journal, step, step.replaced))
            return
        self._require_vouched(journal, target)
        if (moved := target.now) is None:
            raise _Left(CHANGED)
        if step.operation == "exchange":
            self._require_vouched(journal, source)
            if self._inodes.get(before.inode) is source.now:  # The call failed.
                return
            self._set(journal, step, target, source.now)
        else:
            self._set(journal, step, target, self._revive(journal, step, step.replaced))
        self._set(journal, step, source, moved)
        self._inodes[before.inode] = moved

    def _revive(self, journal: Journal, step: Step, state: State | None) -> Node | None:
        """What lost a name at `step`. If it lives on under another, the two are linked again."""
        if state is None:
            return None
        if state.links > 1 and not state.is_folder:
            known = self._inodes.get(state.inode)
            if known is not None and known.names and step.open:
                self._refill(journal, step, known, state)
            twin = known if known and known.names else self._model.by_inode(state.inode)
            if twin is not None and twin.names and self._is(twin, state):
                return twin
        node = self._inodes[state.inode] = Node(
            state, source=journal, vouched=journal, steps=[step]
        )
        return node
