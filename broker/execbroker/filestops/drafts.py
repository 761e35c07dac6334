"""The copies that a job writes in the place of protected files, until they are settled."""

from __future__ import annotations

import os
from contextlib import suppress

from msgspec import Struct

from ..base import content
from ..base.content import MISSING, Content
from ..base.leases import is_held
from .change import Action, FileChange


class Draft(Struct, eq=False):
    path: str
    """The protected file."""
    file: str
    """Its stand-in, in the session's TMPDIR. While that is missing, so is the protected file."""
    change: FileChange
    """The latest call that concerned it."""
    removes: bool = False
    """Whether a missing stand-in means a removal, and not a call that failed to create it."""
    settled: Content | None = None

    def read(self) -> Content:
        return content.read(self.file)

    def write(self, new: Content) -> None:
        self.removes = new == MISSING
        with suppress(FileNotFoundError):
            content.write(self.file, new)

    def is_applied(self) -> bool:
        """Whether it holds nothing new."""
        with suppress(OSError):
            return self.read() in (self.settled, content.read(self.path))
        return False

    def intent(self) -> FileChange:
        """What it would do to the protected file, for when its content is not at hand."""
        before = 0
        with suppress(OSError), content.parent_of(self.path) as (folder, name):
            before = os.lstat(name, dir_fd=folder).st_mode
        action = Action.UNLINK if self.removes and not os.path.lexists(self.file) else Action.WRITE
        by = self.change
        return FileChange(action, self.path, before=before, pid=by.pid, ruling=by.ruling)

    def is_open(self) -> bool:
        """Whether any process can still write to it."""
        try:
            fd = os.open(self.file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            # With no leases here, it is settled when its writer exits.
            return is_held(fd) is not False
        finally:
            os.close(fd)


class Drafts:
    def __init__(self, tmpdir: str) -> None:
        self._tmpdir = tmpdir
        self.staged: dict[str, Draft] = {}
        self.lingering: list[Draft] = []
        """Those that were settled while a process still had them open."""

    def __bool__(self) -> bool:
        return bool(self.staged or self.lingering)

    def read(self, path: str) -> Content:
        """What the job would find at `path`."""
        return self.staged[path].read() if path in self.staged else content.read(path)

    def stage(self, path: str, change: FileChange, new: Content | None = None) -> Draft:
        """The draft of `path`, which begins as a copy of the file unless `new` is given."""
        draft = self.staged.get(path)
        if draft is None:
            draft = Draft(path, f"{self._tmpdir}/.staged-{os.urandom(6).hex()}", change)
            if new is None and (old := content.read(path)) != MISSING:
                draft.write(old)
        if new is not None:
            draft.write(new)
        draft.change = change
        self.staged[path] = draft
        return draft

    def retire(self, draft: Draft, settled: Content | None) -> None:
        """Drop it, or keep an eye on it if it is open and so may yet differ from `settled`."""
        if self.staged.get(draft.path) is draft:
            del self.staged[draft.path]
        draft.settled = settled
        if settled is not None and draft.is_open():
            self.lingering.append(draft)
        else:
            with suppress(OSError):
                os.unlink(draft.file)

    def revive(self, change: FileChange) -> None:
        """Stage again whatever was written after it had been settled."""
        lingering, self.lingering = self.lingering, []
        for draft in lingering:
            was_open = draft.is_open()
            if draft.read() != draft.settled and draft.path not in self.staged:
                draft.change = change
                self.staged[draft.path] = draft
            else:
                self.retire(draft, draft.settled if was_open else None)
