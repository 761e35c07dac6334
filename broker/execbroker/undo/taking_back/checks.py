"""What can be foreseen to go wrong with each file of a plan."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence

from ..content import HOLE_BLOCK
from ..holders import Holders
from ..obstacle import CHANGED, Kind, Reason, unkept
from ..records import UNSAVED, Seen, State
from ..store.journal import Event
from ..store.layout import store_dir
from ..store.recreate import original_on
from ..store.room import ballast_to_free, room_for_undo
from .model import Entry, Node, differs, is_dirty, is_rewritten, mode_differs, steps_of
from .plan import Obstacle, Plan
from .restore import PREFIX

_CALL = 100_000_000  # A call is made within this many nanoseconds of the line that announces it.
_BLOCK = 4096
_UNWRITABLE = Reason("its folder cannot be written", Kind.PASSING)


class Checks:
    """`largest` is the size of the largest file that can be kept."""

    def __init__(self, events: Sequence[Event], holders: Holders, largest: int) -> None:
        self._holders, self._largest = holders, largest
        self._sound: set[tuple[str, ...]] = set()
        self._hashed: set[str] = set()
        self._known_until: dict[int, int] = {}
        """For each inode, when a journal last accounted for it."""
        for journal, event in events:
            states = [event.state] if isinstance(event, Seen) else [event.before, event.replaced]
            is_result = isinstance(event, Seen) and not journal.header.undoes
            for state in filter(None, states):
                self._known_until[state.inode] = event.time + (0 if is_result else _CALL)
                if isinstance(event, Seen) and state.digest:
                    self._hashed.add(state.entries or state.digest)

    def account_for(self, files: Sequence[os.stat_result]) -> None:
        """Their ctimes come from this undo, which has tried to keep them."""
        self._known_until.update((State.of(each).inode, each.st_ctime_ns) for each in files)

    def files(self, plan: Plan) -> Iterator[Obstacle]:
        model, moved = plan.model, plan.moved()
        for path, entry in list(model.walk()):
            if entry.now and differs(entry) and (why := self._to_restore(plan, entry, entry.now)):
                yield path, steps_of(entry), why
            elif entry.now and is_dirty(entry) and path.rpartition("/")[2].startswith(PREFIX):
                own = [step for step in steps_of(entry) if not step.seq]
                yield "", own, Reason("it could be moved only half of the way", follows=True)
        for path, entry in list(model.walk(on_disk=True)):
            if (folder := entry.disk) is None:
                continue
            if folder in moved and is_dirty(entry) and (why := self._held(path)):
                yield path, steps_of(entry), why
            inside = [(name, each) for name, each in folder.entries.items() if is_dirty(each)]
            if inside and not _is_writable(plan, path):
                yield from ((f"{path}/{name}", steps_of(x), _UNWRITABLE) for name, x in inside)
            elif folder in moved and is_dirty(entry):
                # It is set aside in the root, and a folder that moves has its `..` rewritten.
                needed = [model.beneath.root_of(path), *[path] * folder.state.is_folder]
                if not all(_is_writable(plan, each) for each in needed):
                    yield path, steps_of(entry), Reason("it cannot be moved", Kind.PASSING)
        for path, entry, node in plan.losses():
            if why := self._to_lose(plan, path, node):
                yield path, steps_of(entry), why

    def _to_restore(self, plan: Plan, entry: Entry, node: Node) -> Reason | None:
        if is_rewritten(node):
            if node.state.extents is None and not stat.S_ISFIFO(node.state.mode):
                keys = (step.unsaved for step in steps_of(entry) if step.unsaved)
                key = next(keys, "full")
                # A deleted build folder that gave way must not hold back the files that stayed.
                kind = Kind.NAMED if key == "ignored" and entry.disk is None else Kind.LASTING
                lead = "its old content was not saved, as " * (key == "full")
                return Reason(lead + UNSAVED.get(key, "it was not saved"), kind)
            return self._damage(node)
        if node.disk and mode_differs(node):
            if not node.state.is_folder and plan.model.load_names(node) < node.disk.links:
                return Reason("it has another name outside the workspace")
            if (status := plan.model.beneath.status(node.origin)) and not _is_mine(status):
                return Reason("it belongs to another user", Kind.PASSING)
        return None

    def _damage(self, node: Node) -> Reason | None:
        assert node.source is not None
        key = node.source.session, node.state.digest, str(node.state.extents)
        if node.state.has_content and key not in self._sound:
            try:
                for _ in node.source.read(node.state):
                    pass
            except FileNotFoundError:
                return Reason("its copy is no longer in the undo store")
            except OSError as error:
                return Reason(str(error.strerror))
            self._sound.add(key)
        return None

    def _held(self, path: str) -> Reason | None:
        who = self._holders.of(path)
        return Reason(f"{who} has it open for writing", Kind.PASSING) if who else None

    def _to_lose(self, plan: Plan, path: str, node: Node) -> Reason | None:
        disk = node.disk
        assert disk is not None
        if why := self._held(path):
            return why
        found = plan.model.beneath.status(path) if disk.size > self._largest else None
        if found and found.st_blocks * 512 > self._largest:
            return Reason("what is there now is too large to keep", Kind.PASSING)
        if not stat.S_ISREG(disk.mode):
            return None
        # A file that is known only by its size and time may have been edited so as to keep both.
        until = self._known_until.get(disk.inode, node.changed)
        if (disk.entries or disk.digest) not in self._hashed and node.changed > until:
            return CHANGED
        with plan.model.beneath.parent(path) as (folder, name):
            if not os.access(name, os.R_OK, dir_fd=folder):
                return Reason("what is there now cannot be read to be kept", Kind.PASSING)
            status, above = os.lstat(name, dir_fd=folder), os.fstat(folder)
            is_guarded = above.st_mode & stat.S_ISVTX and not (_is_mine(status) or _is_mine(above))
            should_write = _is_mine(status) and status.st_mode & stat.S_IWUSR
            if is_guarded or (should_write and not os.access(name, os.W_OK, dir_fd=folder)):
                return Reason("it cannot be replaced or removed", Kind.PASSING)
        return None

    def room(self, plan: Plan) -> Iterator[Obstacle]:
        """The smallest files go first, and those for which no room remains are in the way."""
        beneath, wanted = plan.model.beneath, {}
        for path, entry in plan.model.walk():
            if entry.now and is_rewritten(entry.now):
                wanted[entry.now] = path, entry
        free: dict[int, int] = {}
        devices = {}
        for root in (*beneath.folders, str(store_dir())):
            if os.path.isdir(root):
                devices[root], disk = os.stat(root).st_dev, os.statvfs(root)
                blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
                free[devices[root]] = blocks * disk.f_frsize if disk.f_blocks else 1 << 62
        if gained := ballast_to_free():
            free[devices[str(store_dir())]] += gained
        for node, (path, entry) in sorted(wanted.items(), key=lambda pair: pair[0].state.size):
            device = devices[beneath.root_of(path)]
            if node.source and original_on(device, node.source, node.state):
                continue
            free[device] -= _size_on_disk(node)
            if free[device] < 0:
                yield path, steps_of(entry), Reason("the disk has no room for it", Kind.PASSING)

    def store(self, plan: Plan) -> Iterator[Obstacle]:
        """The files that the store has no room to keep. A real undo finds that out by trying."""
        beneath, device = plan.model.beneath, store_dir().stat().st_dev
        in_store, on_disk = room_for_undo(beneath.folders[0], self._largest)
        for path, entry, node in plan.losses():
            if not node.state.has_content or (status := beneath.status(path)) is None:
                continue
            size = min(status.st_size, status.st_blocks * 512)
            written = 0 if status.st_dev == device else size  # A link takes no room on the disk.
            if size > in_store or written > on_disk:
                yield path, steps_of(entry), unkept(UNSAVED["full"])
            else:
                in_store, on_disk = in_store - size, on_disk - written


def _size_on_disk(node: Node) -> int:
    assert node.source is not None
    if not node.state.sparse:
        return -(-node.state.size // _BLOCK) * _BLOCK
    blocks = (block for block in node.source.read(node.state) if block is not HOLE_BLOCK)
    pages = (x[at : at + _BLOCK] for x in blocks for at in range(0, len(x), _BLOCK))
    return _BLOCK * sum(page != bytes(_BLOCK) for page in pages)


def _is_mine(status: os.stat_result) -> bool:
    return os.geteuid() in (0, status.st_uid)


def _is_writable(plan: Plan, path: str) -> bool:
    """A folder that only its owner's permissions close is opened for the time of the undo."""
    with plan.model.beneath.parent(path) as (folder, name):
        status = os.lstat(name, dir_fd=folder)
        if os.access(name, os.W_OK | os.X_OK, dir_fd=folder):
            return True
        is_read_only = os.fstatvfs(folder).f_flag & os.ST_RDONLY
    return _is_mine(status) and bool(~status.st_mode & stat.S_IRWXU) and not is_read_only
