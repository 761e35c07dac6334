"""The answers of "always": one JSON file per workspace, in the state folder."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from ..base import locations
from ..base.text import printable
from ..errors import BrokerError
from ..model import DecidedBy, Grant, Where

_VERSION = 1

Mask = Callable[[Sequence[str]], tuple[list[str], list[int]]]
"""From an `argv`: the same with its secrets masked, and the indexes of the words that changed."""


class StoreError(BrokerError):
    """The remembered approvals cannot be read or written."""


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _digest(args: Sequence[str], salt: str) -> str:
    # Stretched, since a password may be short.
    words = json.dumps(list(args)).encode()
    return f"{salt}:{hashlib.pbkdf2_hmac('sha256', words, salt.encode(), 20_000).hex()}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Remembered:
    rule: str | None
    program: str
    args: tuple[str, ...]
    """Without `argv[0]`. Compare them with `matches`, since they may be masked."""
    prefix: bool = False
    workspace: str
    where: Where
    grant: Grant | None = None
    env: tuple[str, ...] = ()
    children: tuple[str, ...] | None = None
    watch: bool = True
    digest: str | None = None
    """If `args` are masked, a salted hash of the real ones."""
    decided_by: DecidedBy = field(default="person", compare=False)
    """Who answered. It approves nothing, so an entry may lack it."""
    time: str = field(default_factory=_now, compare=False)
    id: str = field(default_factory=lambda: os.urandom(4).hex(), compare=False)

    def matches(self, args: Sequence[str]) -> bool:
        """Whether these are the approved arguments or, for a prefix, start with them."""
        given = tuple(args[: len(self.args)] if self.prefix else args)
        if self.digest is None or len(given) != len(self.args):
            return given == self.args
        return _digest(given, self.digest.partition(":")[0]) == self.digest

    def covers(self, other: Remembered) -> bool:
        """Whether this approves all that `other`, which is not masked, would."""
        alike = replace(other, args=self.args, prefix=self.prefix, digest=self.digest) == self
        return alike and (self.prefix or not other.prefix) and self.matches(other.args)


_KEYS = frozenset(Remembered.__dataclass_fields__)


def _entry(given: dict[str, object]) -> Remembered:
    # A default in place of a lost key, or a key ignored, could approve more than was meant.
    if odd := _KEYS ^ {*given, "decided_by"}:
        raise ValueError(f"an entry lacks, or should not have, {', '.join(sorted(odd))}")
    return msgspec.convert(given, Remembered)


class Store:
    """Reads the file afresh each time, so that a revocation reaches running sessions."""

    def __init__(self, workspace: str | os.PathLike[str], mask: Mask | None = None) -> None:
        self._workspace = os.fspath(workspace)
        self._mask = mask
        name = hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]
        self.path: Path = locations.state_dir() / "approvals" / f"{name}.json"

    def entries(self) -> list[Remembered]:
        """Oldest first. Raises `StoreError` if the file is damaged."""
        try:
            # Not msgspec's parser, which refuses the surrogates that stand for stray bytes.
            document = json.loads(self.path.read_bytes())
            if document["version"] != _VERSION:
                raise ValueError(f"version {document['version']!r} needs a newer execbroker")
            if not isinstance(document["approvals"], list):
                raise ValueError("approvals is not a list")
            return [_entry(each) for each in document["approvals"]]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._error("read", error) from None
        except (ValueError, TypeError, KeyError, RecursionError, msgspec.MsgspecError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            problem = f"{self.path} is damaged ({cause}), and approves nothing: mend or delete it"
            raise StoreError(printable(problem)) from None

    def add(self, entry: Remembered) -> None:
        """Does nothing if an entry covers it already."""
        with self._locked():
            entries = self.entries()
            if not any(old.covers(entry) for old in entries):
                self._write([*entries, self._masked(entry)])

    def revoke(self, id: str) -> bool:
        """Returns whether there was such an entry."""
        with self._locked():
            entries = self.entries()
            kept = [entry for entry in entries if entry.id != id]
            if found := len(kept) < len(entries):
                self._write(kept)
            return found

    def _masked(self, entry: Remembered) -> Remembered:
        if self._mask is not None:
            argv, changed = self._mask([entry.program, *entry.args])
            if changed:
                digest = _digest(entry.args, os.urandom(16).hex())
                return replace(entry, args=tuple(argv[1:]), digest=digest)
        return entry

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            locations.state_dir().mkdir(0o700, parents=True, exist_ok=True)
            self.path.parent.mkdir(0o700, exist_ok=True)
            folder = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                yield
                os.fsync(folder)
            finally:
                fcntl.flock(folder, fcntl.LOCK_UN)  # a fork may hold a copy
                os.close(folder)
        except OSError as error:
            raise self._error("write", error) from None

    def _write(self, entries: list[Remembered]) -> None:
        approvals = [asdict(entry) for entry in entries]
        document = {"version": _VERSION, "workspace": self._workspace, "approvals": approvals}
        draft = self.path.with_suffix(".new")
        try:
            with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(json.dumps(document, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _error(self, verb: str, error: OSError) -> StoreError:
        return StoreError(printable(f"cannot {verb} {self.path}: {error.strerror}"))
