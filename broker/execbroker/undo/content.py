"""Reaching files beneath the workspace without following a link, and telling contents apart."""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ..base.paths import open_folder, within
from .reading import reading
from .records import State, escape

CHUNK = 16 << 10
_BLOCK = 64 * CHUNK
HOLE_BLOCK = bytes(_BLOCK)
"""A whole block of a sparse file's hole is always this very object."""
HOLE_KEY = hashlib.sha256(bytes(CHUNK)).digest()
_HOLE_CHUNKS = [(HOLE_KEY, memoryview(HOLE_BLOCK)[:CHUNK])] * (_BLOCK // CHUNK)
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_LARGEST_INDEX = 64 << 20
# The last two mean that a file or a link is where a folder was.
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class Beneath:
    """The folders of a workspace. Each path is walked one name at a time."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = tuple(folders)

    @property
    def git_elsewhere(self) -> str | None:
        """The repository of a linked worktree. In any other workspace, `--write` named that one."""
        root, *others = self.folders
        return others[0] if others and not os.path.isdir(f"{root}/.git") else None

    def root_of(self, path: str) -> str:
        for folder in self.folders:
            if within(path, folder) and "/../" not in f"{path}/":
                return folder
        raise OSError(errno.EXDEV, "it is outside the workspace")

    def open_folder(self, path: str) -> int:
        root = self.root_of(path)
        return open_folder(root, path[len(root) :].split("/")[1:])

    @contextmanager
    def parent(self, path: str) -> Iterator[tuple[int, str]]:
        """The folder that holds `path`, and its name there."""
        folder, _, name = (path, "", ".") if path in self.folders else path.rpartition("/")
        if name in ("", ".."):
            raise OSError(errno.EXDEV, "it is outside the workspace")
        fd = self.open_folder(folder)
        try:
            yield fd, name
        finally:
            os.close(fd)

    def status(self, path: str) -> os.stat_result | None:
        try:
            with self.parent(path) as (folder, name):
                return os.lstat(name, dir_fd=folder)
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise

    def state(self, path: str) -> State | None:
        status = self.status(path)
        return None if status is None else State.of(status)

    def names(self, path: str) -> list[str]:
        with self.parent(path) as (folder, name):
            fd = os.open(name, _READING | os.O_DIRECTORY, dir_fd=folder)
        try:
            return os.listdir(fd)
        finally:
            os.close(fd)

    def read(self, path: str, state: State) -> Iterator[bytes]:
        with self.parent(path) as (folder, name):
            yield from read_at(folder, name, state)

    @contextmanager
    def opened(self, path: str, state: State) -> Iterator[int]:
        """A descriptor for reading the file or folder that `state` describes."""
        with self.parent(path) as (folder, name), _opened(folder, name, state) as fd:
            yield fd

    def walk(self, top: str) -> Iterator[tuple[str, State]]:
        """All that can be seen below `top`. A folder comes before its contents."""
        pending = [top]
        while pending:
            path = pending.pop()
            with suppress(OSError):
                for name in self.names(path):
                    if state := self.state(f"{path}/{name}"):
                        yield f"{path}/{name}", state
                        if state.is_folder:
                            pending.append(f"{path}/{name}")


def read_at(folder: int, name: str, state: State) -> Iterator[bytes]:
    """A file's content or a link's text, in blocks that are whole chunks but for the last."""
    if stat.S_ISLNK(state.mode):
        yield os.readlink(os.fsencode(name), dir_fd=folder)
        return
    with _opened(folder, name, state) as fd:
        yield from blocks_of(fd, state)


@contextmanager
def _opened(folder: int, name: str, state: State) -> Iterator[int]:
    with reading(folder, name) as fd:
        if State.of(os.fstat(fd)).inode != state.inode:
            raise OSError(errno.ESTALE, "it has just been replaced")
        yield fd


def blocks_of(fd: int, state: State) -> Iterator[bytes]:
    data = 0  # No data lies between the last block and this.
    for at in range(0, state.size, _BLOCK):
        if state.size - at >= _BLOCK and data <= at:
            try:
                data = os.lseek(fd, at, os.SEEK_DATA)
            except OSError as error:
                data = os.fstat(fd).st_size if error.errno == errno.ENXIO else at
        is_hole = at + _BLOCK <= min(data, state.size)
        yield HOLE_BLOCK if is_hole else os.pread(fd, min(_BLOCK, state.size - at), at)


def has_holes(fd: int, status: os.stat_result) -> bool:
    with suppress(OSError):
        size = status.st_size
        return status.st_blocks * 512 < size and os.lseek(fd, 0, os.SEEK_HOLE) < size
    return False


def attributes_of(fd: int) -> dict[str, bytes] | None:
    found = {}
    with suppress(OSError):
        for name in os.listxattr(fd):
            if name.startswith("user."):
                found[escape(name)] = os.getxattr(fd, name)
    return found or None


def chunks(block: bytes) -> list[tuple[bytes, memoryview]]:
    """Each chunk's hash, and the chunk."""
    if block is HOLE_BLOCK:
        return _HOLE_CHUNKS
    whole = memoryview(block)
    if 0 < len(block) <= CHUNK:
        return [(hashlib.sha256(block).digest(), whole)]
    pieces = [whole[at : at + CHUNK] for at in range(0, len(block), CHUNK)]
    return [(hashlib.sha256(piece).digest(), piece) for piece in pieces]


def digest_of(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]


def is_index(path: str) -> bool:
    """The lock counts too, since git renames it to be the index."""
    return path.endswith(("/index", "/index.lock")) and ".git/" in path


def identify(path: str, state: State, blocks: Iterable[bytes]) -> None:
    """Fill in the digests of `state`."""
    blocks = noting_index(path, state, blocks)
    state.digest = digest_of([key for block in blocks for key, _ in chunks(block)])


def noting_index(path: str, state: State, blocks: Iterable[bytes]) -> Iterable[bytes]:
    """The same blocks. If they are git's index, this fills in `state.entries`."""
    if is_index(path) and state.size <= _LARGEST_INDEX:
        blocks = list(blocks)
        data = b"".join(blocks)
        state.entries = _index_entries(data, "sha1") or _index_entries(data, "sha256")
    return blocks


def _index_entries(data: bytes, algorithm: str) -> str:
    """A digest of what is staged, without the times that `git status` refreshes.

    It is empty unless `data` is an index with this kind of hash. See gitformat-index(5).
    """
    check, found = hashlib.new(algorithm, usedforsecurity=False), hashlib.sha256()
    width = check.digest_size
    check.update(data[:-width])
    if data[:4] != b"DIRC" or data[-width:] not in (check.digest(), bytes(width)):
        return ""
    try:
        version, count = struct.unpack_from(">II", data, 4)
        at = 12
        for _ in range(count):
            name = at + 42 + width + (2 if data[at + 40 + width] & 0x40 else 0)
            while version == 4 and data[name] & 0x80:  # A number comes before the name.
                name += 1
            end = data.index(0, name + (version == 4)) + 1
            found.update(data[at + 24 : at + 28] + data[at + 40 : end])
            at = end if version == 4 else at + (end - at + 7) // 8 * 8
    except (struct.error, IndexError, ValueError):
        return ""
    if data[at : at + 4] == b"link":  # A split index keeps most of its entries in another file.
        found.update(data[at : at + 8 + int.from_bytes(data[at + 4 : at + 8])])
    return found.hexdigest()[:32]
