"""What an undo is to change: the difference between the rewound model and the disk."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping, Sequence

from .journal import Event
from .model import Entry, Model, Node
from .records import PERMISSIONS, UNSAVED, State, Step, same, same_content
from .rewind import Rewind

_NEEDED = "the repository has changed since, and may need it"


def is_rewritten(node: Node) -> bool:
    """Whether the file must be written afresh."""
    return node.source is not None and not node.state.is_folder


def is_dirty(entry: Entry) -> bool:
    return entry.now is not entry.disk or (entry.now is not None and is_rewritten(entry.now))


def mode_differs(node: Node) -> bool:
    return node.disk is not None and bool((node.disk.mode ^ node.state.mode) & PERMISSIONS)


class Plan:
    """Rewinds `model` until nothing is left in it that cannot or may not be carried out.

    `refused` has the paths that must stay as they are, each with the reason. `largest` is the
    size of the largest file that can be kept.
    """

    def __init__(
        self,
        model: Model,
        events: Sequence[Event],
        chosen: Sequence[Step],
        refused: Mapping[str, str],
        largest: int,
    ) -> None:
        self.model = model
        self._refused, self._largest = refused, largest
        self._since = min(step.time for step in chosen)
        self._repositories: dict[str, bool] = {}
        ids, blocked = set(map(id, chosen)), dict[int, str]()
        while True:
            model.reset()
            self.left = Rewind(model, ids, blocked).run(events).left
            """The paths that stay as they are, each with the reason."""
            self._simplify()
            self._repositories.clear()
            found = {id(step): why for steps, why in self._obstacles() for step in steps}
            if not found.keys() - blocked.keys():
                break
            blocked |= found

    def _simplify(self) -> None:
        """Leave alone what is as it should be already, and find all the names of the rest."""
        for _, entry in list(self.model.walk()):
            old, new = entry.disk, entry.now
            if new is not None and new.disk is not None and not new.state.is_folder:
                if new.source and same_content(self._on_disk(new, new), new.state):
                    new.source = None
                if new.source or mode_differs(new):
                    self.model.load_names(new)
            elif old and new and old.disk and not new.disk and (old.names, new.names) == (0, 1):
                alone = old.disk.links == 1 and old.disk.has_content
                if alone and same(self._on_disk(old, new), new.state):
                    old.state, old.source = old.disk, None
                    entry.put(old)

    def _on_disk(self, node: Node, like: Node) -> State:
        assert node.disk is not None
        return self.model.state(Node(node.disk, 1, node.disk, node.origin), like.state) or node.disk

    def _obstacles(self) -> Iterator[tuple[list[Step], str]]:
        for path, entry in list(self.model.walk()):
            node = entry.now
            if node is None or not (is_dirty(entry) or mode_differs(node)):
                continue
            steps = entry.steps + node.steps
            if is_rewritten(node) and not _is_saved(node):
                yield steps, UNSAVED[next((s.unsaved for s in steps if s.unsaved), "full")]
            elif why := self._refused.get(path):
                yield steps, why
            elif node.disk and mode_differs(node) and not node.source and self._reaches_out(node):
                yield steps, "it has another name outside the workspace"
        for path, entry, node in self.losses():
            assert node.disk is not None
            steps = entry.steps + node.steps
            if why := self._refused.get(path):
                yield steps, why
            elif node.disk.size > self._largest:
                yield steps, "what is there now is too large to keep"
            elif node.disk.has_content and not self._is_readable(path, node):
                yield steps, "what is there now cannot be read, and so cannot be kept"
            elif entry.now is None and self._may_be_needed(path):
                yield steps, _NEEDED

    def _is_readable(self, path: str, node: Node) -> bool:
        with self.model.beneath.parent(path) as (folder, name):
            return stat.S_ISLNK(node.state.mode) or os.access(name, os.R_OK, dir_fd=folder)

    def _reaches_out(self, node: Node) -> bool:
        assert node.disk is not None
        return not node.state.is_folder and self.model.load_names(node) < node.disk.links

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

    def _may_be_needed(self, path: str) -> bool:
        """Whether this is an object of git's, to which a later commit or branch could refer."""
        git, found, _ = path.partition("/objects/")
        if not found or not (git.endswith(".git") or "/.git/" in git):
            return False
        if git not in self._repositories:
            self._repositories[git] = any(map(self._is_newer, self._references(git)))
        return self._repositories[git]

    def _references(self, git: str) -> Iterator[tuple[str, State]]:
        beneath = self.model.beneath
        for name in beneath.names(git):
            if name in ("refs", "logs", "worktrees", "reftable"):
                yield from beneath.walk(f"{git}/{name}")
            elif name in ("index", "packed-refs") or name.endswith("HEAD"):
                state = beneath.state(f"{git}/{name}")
                yield from [(f"{git}/{name}", state)] if state else []

    def _is_newer(self, found: tuple[str, State]) -> bool:
        path, state = found
        if state.is_folder or state.mtime < self._since:
            return False
        entry = self.model.find(path, on_disk=True)
        return not (entry and (entry.steps or (entry.disk and entry.disk.steps)))

    def actions(self) -> list[tuple[str, str]]:
        """What is to be done, as a verb and a path."""
        moved, found = self.moved(), []
        for path, entry in self.model.walk(on_disk=True):
            if entry.disk is not None and entry.now is None and entry.disk not in moved:
                found.append(("remove", path))
        for path, entry in self.model.walk():
            if entry.now is not None and (is_dirty(entry) or mode_differs(entry.now)):
                found.append(("restore", path))
        return found


def _is_saved(node: Node) -> bool:
    return node.state.extents is not None or stat.S_ISFIFO(node.state.mode)
