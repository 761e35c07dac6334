"""What an undo is to change: the difference between the rewound model and the disk."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from ..obstacle import Kind, Reason
from ..records import State, Step, same, same_content
from ..store.journal import Event
from .model import Entry, Model, Node, differs, is_dirty, is_rewritten, mode_differs
from .rewind import Rewind

Obstacle = tuple[str, Iterable[Step], Reason]
"""A path, the steps that must stay because of it, and why."""
Check = Callable[["Plan"], Iterable[Obstacle]]


class Plan:
    """The model, rewound until no check finds anything in it that cannot or may not be done.

    `named` and `may_fill` are as for `Rewind`.
    """

    def __init__(
        self,
        model: Model,
        events: Sequence[Event],
        chosen: Sequence[Step],
        named: Mapping[str, Reason],
        *,
        may_fill: Callable[[str], bool],
    ) -> None:
        self.model, self._events, self._named, self._may_fill = model, events, named, may_fill
        self._chosen = {step.time for step in chosen}
        self._causes = dict(named)
        self._blocked = {
            step.time: why for step in chosen if (why := named.get(step.path) or named.get(step.to))
        }
        self._rewind()

    def _rewind(self) -> None:
        self.model.reset()
        rewind = Rewind(
            self.model, self._chosen, self._blocked, self._named, may_fill=self._may_fill
        )
        rewind.run(self._events)
        self._simplify()
        self.taken = rewind.taken
        self.stuck = rewind.stuck
        """The chosen steps that stay, by path."""

    @property
    def left(self) -> dict[str, Reason]:
        """The paths that stay as they are, and those that are in the way."""
        return {path: steps[0][1] for path, steps in self.stuck.items()} | self._causes

    def settle(self, *checks: Check) -> None:
        """Leave out what the checks object to. Each is asked again after every change."""
        while any(self.block(check(self)) for check in checks):
            pass

    def block(self, obstacles: Iterable[Obstacle]) -> bool:
        """Returns whether the plan has changed."""
        count = len(self._blocked)
        for path, steps, reason in list(obstacles):
            if path and (path not in self._causes or self._causes[path].kind is Kind.NAMED):
                self._causes[path] = reason
            for step in steps:
                self._blocked.setdefault(step.time, reason)
        if len(self._blocked) > count:
            self._rewind()
        return len(self._blocked) > count

    def _simplify(self) -> None:
        """Leave alone what is as it should be already, and find all the names of the rest."""
        for _, entry in list(self.model.walk()):
            old, new = entry.disk, entry.now
            # A file that loses this name may keep another, which no step mentions.
            for node in {old, new}:
                if node and node.disk and node.names and not node.state.is_folder:
                    if node.source and same_content(self._on_disk(node, node), node.state):
                        node.source = None
                    if node.source or mode_differs(node):
                        self.model.load_names(node)
            if old and new and old.disk and not new.disk and (old.names, new.names) == (0, 1):
                alone = old.disk.links == 1 and old.disk.has_content
                if alone and same(self._on_disk(old, new), new.state):
                    old.state, old.source = old.disk, None
                    entry.put(old)

    def _on_disk(self, node: Node, like: Node) -> State:
        assert node.disk is not None
        return self.model.state(Node(node.disk, 1, node.disk, node.origin), like.state) or node.disk

    def losses(self) -> list[tuple[str, Entry, Node]]:
        """The files that are to be removed or overwritten, by their paths on disk."""
        moved, found = self.moved(), []
        for path, entry in self.model.walk(on_disk=True):
            node = entry.disk
            if node is None or node.state.is_folder or not is_dirty(entry):
                continue
            if node in moved:
                moved.remove(node)  # One of its old names is enough to move it by.
            else:
                found.append((path, entry, node))
        return found

    def moved(self) -> set[Node]:
        """What is on disk, and is to get another name with its content unchanged."""
        wanted = (entry.now for _, entry in self.model.walk() if entry.now is not entry.disk)
        return {node for node in wanted if node and node.disk and not is_rewritten(node)}

    def changes(self) -> list[tuple[str, Entry]]:
        """Each entry that differs from the disk, by its path on disk and by its path to be."""
        walks = (*self.model.walk(on_disk=True), *self.model.walk())
        return [(path, entry) for path, entry in dict.fromkeys(walks) if differs(entry)]

    def actions(self) -> list[tuple[str, str]]:
        """What is to be done, as a verb and a path."""
        moved, found = self.moved(), []
        for path, entry in self.model.walk(on_disk=True):
            if entry.disk is not None and entry.now is None and entry.disk not in moved:
                found.append(("remove", path))
        for path, entry in self.model.walk():
            if entry.now is not None and differs(entry):
                found.append(("restore", path))
        return found
