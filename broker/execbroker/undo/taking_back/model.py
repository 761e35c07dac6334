"""A picture of the workspace that can be changed freely. It reads the disk only as it is needed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from ..content import Beneath, identify
from ..records import PERMISSIONS, State, Step
from ..store.journal import Journal


class Node(Struct, eq=False):
    """A file, a link or a folder, under any number of names."""

    state: State
    names: int = 0
    disk: State | None = None
    """How it is on disk, unless it is new."""
    origin: str = ""
    """A path at which it is on disk."""
    changed: int = 0
    """Its ctime on disk, which no program can set back."""
    source: Journal | None = None
    """The journal that has its content, if that is not the content on disk."""
    entries: dict[str, Entry] = {}
    vouched: Journal | None = None
    """For a new folder, the journal which shows that it was empty."""
    steps: list[Step] = []
    """Those that were taken back in place."""


class Entry(Struct, eq=False):
    """A name in a folder."""

    disk: Node | None
    now: Node | None
    vouched: Journal | None = None
    """The journal that accounts for what is here now. Only its steps may be taken back."""
    steps: list[Step] = []

    def put(self, node: Node | None) -> None:
        for each, change in ((self.now, -1), (node, 1)):
            if each is not None:
                each.names += change
        self.now = node


def is_rewritten(node: Node) -> bool:
    """Whether the file must be written afresh."""
    return node.source is not None and not node.state.is_folder


def is_dirty(entry: Entry) -> bool:
    return entry.now is not entry.disk or (entry.now is not None and is_rewritten(entry.now))


def mode_differs(node: Node) -> bool:
    return node.disk is not None and bool((node.disk.mode ^ node.state.mode) & PERMISSIONS)


def differs(entry: Entry) -> bool:
    return is_dirty(entry) or (entry.now is not None and mode_differs(entry.now))


def steps_of(entry: Entry) -> list[Step]:
    """The steps whose taking back made the entry differ from the disk."""
    nodes = {entry.now, entry.disk}
    return entry.steps + [step for node in nodes if node for step in node.steps]


class Model:
    def __init__(self, beneath: Beneath) -> None:
        self.beneath = beneath
        self._files: dict[tuple[int, int], Node] = {}
        self._read: dict[tuple[int, ...], State] = {}
        self.roots: dict[str, Entry] = {}
        self.unseen: set[str] = set()
        """The copies that a killed undo may have left. They are removed before the first change."""

    def reset(self) -> None:
        self._files.clear()
        self.roots.clear()

    def _load(self, path: str) -> Entry:
        if path in self.unseen or (status := self.beneath.status(path)) is None:
            return Entry(None, None)
        state = State.of(status)
        state = self._read.setdefault((*state.stamp, status.st_ctime_ns), state)
        node = self._files.setdefault(
            (status.st_dev, status.st_ino),
            Node(state, state.links, state, path, status.st_ctime_ns),
        )
        return Entry(node, node)

    def child(self, folder: Node, name: str) -> Entry:
        if name not in folder.entries:
            new = Entry(None, None, folder.vouched)
            folder.entries[name] = self._load(f"{folder.origin}/{name}") if folder.disk else new
        return folder.entries[name]

    def find(self, path: str, *, on_disk: bool = False) -> Entry | None:
        """None if no folder leads there."""
        root = self.beneath.root_of(path)
        if root not in self.roots:
            self.roots[root] = self._load(root)
        entry = self.roots[root]
        for name in path[len(root) :].split("/")[1:]:
            folder = entry.disk if on_disk else entry.now
            if folder is None or not folder.state.is_folder:
                return None
            entry = self.child(folder, name)
        return entry

    def state(self, node: Node | None, like: State | None) -> State | None:
        """The node's state, with its digests if a comparison with `like` needs them."""
        if node is None:
            return None
        state = node.state
        comparable = like and like.digest and (like.entries or like.size == state.size)
        if comparable and not state.digest and node.disk and node.source is None:
            with suppress(OSError):
                if not node.disk.digest and node.disk.has_content:
                    identify(node.origin, node.disk, self.beneath.read(node.origin, node.disk))
                node.state = replace(node.disk, mode=state.mode)
        return node.state

    def names(self, folder: Node) -> list[str]:
        """What the folder holds in the model."""
        names = self.beneath.names(folder.origin) if folder.disk else []
        return [name for name in {*names, *folder.entries} if self.child(folder, name).now]

    def content(self, node: Node) -> bytes:
        """What the file holds in the model."""
        if node.source is not None:
            return b"".join(node.source.read(node.state))
        assert node.disk is not None
        return b"".join(self.beneath.read(node.origin, node.disk))

    @cached_property
    def _names(self) -> dict[int, list[str]]:
        """The names of each file on disk. Only hard links make this walk necessary."""
        found: dict[int, list[str]] = {}
        for folder in self.beneath.folders:
            for path, state in self.beneath.walk(folder):
                if not state.is_folder:
                    found.setdefault(state.inode, []).append(path)
        return found

    def by_inode(self, inode: int) -> Node | None:
        """The file on disk that has this inode, whatever its name."""
        entry = self.find(self._names[inode][0], on_disk=True) if inode in self._names else None
        return entry.disk if entry else None

    def load_names(self, node: Node) -> int:
        """Read in every name that the file has in the workspace, and return how many there are."""
        assert node.disk is not None
        paths = self._names.get(node.disk.inode, []) if node.disk.links > 1 else [node.origin]
        entries = [self.find(path, on_disk=True) for path in paths]
        return sum(entry is not None and entry.disk is node for entry in entries)

    def walk(self, *, on_disk: bool = False) -> Iterator[tuple[str, Entry]]:
        """Each entry that has been read in or made. A folder comes before its contents."""
        pending = list(self.roots.items())
        while pending:
            path, entry = pending.pop()
            yield path, entry
            if folder := entry.disk if on_disk else entry.now:
                inside = sorted(folder.entries.items(), reverse=True)
                pending += ((f"{path}/{name}", each) for name, each in inside)
