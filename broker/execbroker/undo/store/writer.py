"""Writing a journal, and saving the contents that its steps destroy.

In a full store, a journal may take one more stride, or 1 MiB if that is more, and then ends.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain

import msgspec

from ...base.identity import identity_of
from ...base.leases import is_held
from ..content import (
    Beneath,
    attributes_of,
    blocks_of,
    chunks,
    digest_of,
    has_holes,
    noting_index,
)
from ..reading import reading
from ..records import End, Header, Line, State, Unchanged
from .layout import PART_SHIFT, store_dir, workspace_key
from .parts import Full, Part, Parts, extend
from .room import FLOOR, LAST_LINES, Room, disk_space, drop_ballast, fill_ballast, lend_ballast
from .trials import Trial, Trials

SMALL = 256 << 10  # A larger file gets a part of its own.
_LONGEST_SPARSE = 1 << 36  # Even holes take time to hash.
_SETTLING = 0.02  # After this many seconds, a write gives a file another ctime.
_CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | os.O_NOFOLLOW
_ENCODER = msgspec.json.Encoder()


def largest_file(megabytes: float) -> int:
    return int(megabytes * 1e6)


class JournalWriter:
    """The journal and the parts of one session, or of one undo. Threads may share it.

    `spared` names the journals that must not be removed to make room. Each method that saves
    fills in the state, and returns a key of `UNSAVED`, or "" for success.
    """

    def __init__(
        self, root: str, header: Header, megabytes: float, spared: Iterable[str] = ()
    ) -> None:
        self._largest, is_undo = largest_file(megabytes), bool(header.undoes)
        self._overdrawn, self._floor = 0, 0 if is_undo else FLOOR // 2
        self._is_undo = is_undo
        self._copied: set[int] = set()
        store_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_undo:
            drop_ballast()
        elif disk_space()[0] > FLOOR:
            fill_ballast(self._largest)
        name = f"{time.time_ns():020}-{workspace_key(root)}-{header.session}.jsonl"
        self.path = store_dir() / name
        self._room = Room(store_dir() / name, self._largest, spared, is_undo=is_undo)
        self.parts = Parts(store_dir() / name, self._room)
        self.trials = Trials(self.parts)
        self._journal = os.open(store_dir() / name, _CREATING, 0o600)
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX)  # It tells others that this one is live.
            header.identity = identity_of(root)
            self._append(_ENCODER.encode_lines([header]))
        except BaseException:
            (store_dir() / name).unlink(missing_ok=True)
            self.close()
            raise

    def write(self, *lines: Line) -> None:
        """Raises `OSError` if the lines are not all in the journal. It must then be closed."""
        if lines and isinstance(lines[-1], End):
            lines = (*map(Unchanged, self.trials.review(None, over=True)), *lines)
        data = _ENCODER.encode_lines(lines)
        with self.parts.lock:
            has_room = self._room.take(len(data), lines=True)
        if not has_room:  # A full store still takes some, since they say what cannot be undone.
            self._overdrawn += len(data)
            is_low = disk_space()[0] < self._floor
            if self._overdrawn > (LAST_LINES if is_low else max(self._room.stride, 1 << 20)):
                self._append(_ENCODER.encode_lines([End(cut=True)]))
                raise OSError(errno.ENOSPC, "the undo store or its disk is full")
        self._append(data)

    def _append(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._journal, data) :]
            except OSError as error:
                if error.errno != errno.ENOSPC or not lend_ballast():
                    raise

    def save(
        self,
        path: str,
        state: State,
        blocks: Iterable[bytes],
        *,
        ignored: bool = False,
        trial: Trial | None = None,
    ) -> str:
        """Copy the content from `blocks`."""
        if state.size > self._largest and not state.sparse:
            return "large"
        is_shared = trial is None and state.size <= SMALL
        if is_shared:
            part = self.parts.shared(ignored=ignored)
        else:
            part = self.parts.new("trial" if trial else "data", ignored=ignored)
        try:
            if not (is_shared or trial or state.sparse):
                self.parts.pay(part, state.size)
            self.parts.copy(part, state, noting_index(path, state, blocks))
        except (Full, OSError) as error:
            if not is_shared:
                self.parts.remove(part.number)
            return _why(error, ignored)
        if not is_shared:
            part.close()
        self.trials.note(state, trial)
        return ""

    def save_all(self, files: Sequence[tuple[State, bytes]], *, ignored: bool) -> bool:
        """As `save` with one write, for small contents that are not git's index. All or none."""
        pieces = [chunks(content) for _, content in files]
        try:
            part = self.parts.shared(ignored=ignored)
            places = self.parts.add(part, dict(chain.from_iterable(pieces)))
        except (Full, OSError):
            return False
        for (state, _), own in zip(files, pieces, strict=True):
            state.digest = digest_of([key for key, _ in own])
            state.extents = [places[own[0][0]], len(own[0][1])]
            for key, data in own[1:]:
                extend(state.extents, places[key], len(data))
            self.trials.note(state)
        return True

    def keep(
        self,
        beneath: Beneath,
        path: str,
        state: State,
        *,
        leaves: bool = True,
        ignored: bool = False,
        job: object = None,
    ) -> str:
        """Save what is at `path`. If it `leaves`, it is about to lose its name for good.

        A `job` is one that is about to open or remove it, and may yet leave it as it is.
        """
        if stat.S_ISLNK(state.mode):
            return self.save(path, state, beneath.read(path, state), ignored=ignored)
        try:
            with beneath.opened(path, state) as fd:
                state.attributes = attributes_of(fd)
                if state.is_folder:
                    return ""
                trial = Trial(job, beneath, path, state)
                return self._keep_file(fd, trial, leaves, ignored)
        except (Full, OSError) as error:
            state.extents = None
            return _why(error, ignored)

    def _keep_file(self, fd: int, trial: Trial, leaves: bool, ignored: bool) -> str:
        state, status = trial.state, os.fstat(fd)
        state.sparse = has_holes(fd, status)
        size = min(state.size, status.st_blocks * 512) if state.sparse else state.size
        if size > self._largest or state.size > max(self._largest, _LONGEST_SPARSE):
            return "ignored" if ignored else "large"
        # A link is a true snapshot only if nothing else can write to the file. A reader could open
        # it again through /proc, and would also see that it still has a name.
        is_alone = leaves and status.st_nlink == 1 and size > SMALL
        if is_alone and is_held(fd, readers=True) is False and self._link(fd, trial, size, ignored):
            return ""
        on_trial = trial if trial.job is not None and not leaves else None
        if on_trial and size > SMALL:
            trial.ctime = _settled_ctime(status)
        # After the first time, only the chunks that differ are written.
        if size > SMALL and state.inode not in self._copied:
            self._copied.add(state.inode)
            if self._clone(fd, trial, on_trial, size, ignored):
                return ""
        why = self.save(trial.path, state, blocks_of(fd, state), ignored=ignored, trial=on_trial)
        # A link is still better than nothing, since the digest will show if it has changed.
        return "" if why and leaves and self._link(fd, trial, size, ignored) else why

    def _link(self, fd: int, file: Trial, size: int, ignored: bool) -> bool:
        part = self.parts.new("trial", ignored=ignored)
        part.size = size
        with suppress(OSError):
            # Given a descriptor, Python asks for the link in /proc to be followed.
            os.link(f"/proc/self/fd/{fd}", part.path, src_dir_fd=fd)
            if self.parts.confirm(part.number):
                _describe_whole(part, file)
                file.is_link = True
                self.trials.note(file.state, file)
                return True
        self.parts.remove(part.number)
        return False

    def _clone(self, fd: int, file: Trial, trial: Trial | None, size: int, ignored: bool) -> bool:
        part = self.parts.new("trial", ignored=ignored)
        with suppress(OSError):
            if self.parts.clone(part, fd, size) and (trial or self.parts.confirm(part.number)):
                self.parts.adopt(part, _describe_whole(part, file))
                self.trials.note(file.state, trial)
                return True
        self.parts.remove(part.number)
        return False

    def sync(self) -> None:
        self.parts.sync()
        os.fsync(self._journal)

    def close(self) -> None:
        with self.parts.lock:
            if self._journal >= 0:
                self.trials.review(None, over=True, links_only=True)
                self.parts.close()
                os.close(self._journal)
                if self._is_undo:
                    fill_ballast(self._largest)
            self._journal = -1


def _describe_whole(part: Part, file: Trial) -> list[bytes]:
    """Fill in the state of a file from its link or its clone. Returns the hashes of its chunks."""
    state = file.state
    with reading(None, str(part.path)) as whole:
        if os.fstat(whole).st_size != state.size:
            raise OSError(errno.ESTALE, "it has just changed")
        blocks = noting_index(file.path, state, blocks_of(whole, state))
        keys = [key for block in blocks for key, _ in chunks(block)]
    state.digest, state.extents = digest_of(keys), [part.number << PART_SHIFT, state.size]
    return keys


def _why(error: Exception, ignored: bool) -> str:
    return "unreadable" if isinstance(error, OSError) else "ignored" if ignored else "full"


def _settled_ctime(status: os.stat_result) -> int:
    """The file's ctime, once any write would change it. It is 0 where the clock is too coarse."""
    age = time.time() - status.st_ctime
    if age < 2 and not status.st_ctime_ns % 1_000_000:
        return 0
    time.sleep(max(0, min(_SETTLING, _SETTLING - age)))
    return status.st_ctime_ns
