"""The answers of "always": one JSON file per project, in the state folder."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..base import atomic, locations
from ..base.locks import locked_folder
from ..base.text import printable, say
from ..errors import BrokerError
from ..model import DecidedBy, Grant, Where, stored_form
from ..question import AnswerRecord
from ..sandbox.project import Project, project_of
from ..traffic import Scheme

_VERSION = 2  # Version 1 had a file for each workspace, and no list of what was revoked.
_LOCK_TIMEOUT = 10.0  # seconds

# Every entry is written with these keys, in this order. Do not add to the list: a new field needs
# a default, and is written only when it differs from that, so files from before it still open.
_ALWAYS_WRITTEN = (
    "rule",
    "program",
    "args",
    "prefix",
    "workspace",
    "where",
    "grant",
    "env",
    "children",
    "watch",
    "digest",
    "decided_by",
    "time",
    "id",
)

Mask = Callable[[Sequence[str]], tuple[list[str], list[int]]]
"""Takes an `argv`. Returns it with secrets masked, and the indexes of the words that changed."""


class StoreError(BrokerError):
    """The remembered approvals cannot be read or written."""


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _digest(args: Sequence[str], salt: str) -> str:
    # The hash is slow on purpose, because the arguments may hold a short password.
    words = json.dumps(list(args)).encode()
    return f"{salt}:{hashlib.pbkdf2_hmac('sha256', words, salt.encode(), 20_000).hex()}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Remembered:
    """One approval: what was asked about, the rules that asked, and the access that it gave."""

    rule: str | None
    """The key of the rules that asked, from `policy/rule_key.py`."""
    program: str
    args: tuple[str, ...]
    """The arguments after `argv[0]`. Compare them with `matches`, since they may be masked."""
    prefix: bool = False
    workspace: str
    """The worktree in which it was asked."""
    where: Where
    grant: Grant | None = None
    env: tuple[str, ...] = ()
    children: tuple[str, ...] | None = None
    watch: bool = True
    host: str | None = None
    """With `port`, what a connection may reach. Such an entry has no `program`, and no `args`."""
    port: int | None = None
    traffic: Literal["read", "write", "push"] | None = None
    """What may be sent to that host and port, if this is about requests and not a connection."""
    scheme: Scheme | None = None
    method: str | None = None
    path: str | None = None
    """The path of a write, or the repository of a push or of a read over SSH."""
    branches: tuple[str, ...] = ()
    credentials: tuple[str, ...] = ()
    """The names of those that such a request may spend."""
    digest: str | None = None
    """If `args` are masked, a salted hash of the real ones."""
    decided_by: DecidedBy = field(default="person", compare=False)
    """Who answered. This has no effect on what is approved, so a stored entry may lack it."""
    answer: AnswerRecord | None = field(default=None, compare=False)
    """The answer that made this, if it is known."""
    time: str = field(default_factory=now, compare=False)
    id: str = field(default_factory=lambda: os.urandom(4).hex(), compare=False)

    def to_json(self) -> dict[str, Any]:
        """The entry as the approvals file holds it."""
        return stored_form(replace(self, answer=None), _ALWAYS_WRITTEN)

    def matches(self, args: Sequence[str]) -> bool:
        """Whether these are the approved arguments or, for a prefix, start with them."""
        given = tuple(args[: len(self.args)] if self.prefix else args)
        if self.digest is None or len(given) != len(self.args):
            return given == self.args
        return _digest(given, self.digest.partition(":")[0]) == self.digest

    def asked_in(self, worktree: str) -> Remembered | None:
        """The same request from another worktree, with that one's paths in place of its own.

        None if it names that worktree already: nobody was shown one reaching into another.
        """
        own = re.compile(rf"\A([\w.-]+=)?{re.escape(self.workspace)}(?=[/:]|\Z)")
        theirs = re.compile(rf"{re.escape(worktree)}(?![\w.-])")
        words = []
        for word in (self.program, *self.args):
            start = own.match(word)
            rest = word[start.end() :] if start else word
            if theirs.search(rest) or (start and ".." in rest):
                return None
            words.append(f"{start[1] or ''}{worktree}{rest}" if start else word)
        return replace(self, program=words[0], args=tuple(words[1:]), workspace=worktree)

    def terms(self) -> str:
        """A hash of what it approves, which is the same whichever worktree asked."""
        plain = replace(self.asked_in("\0") or self, decided_by="person", time="", id="")
        return hashlib.sha256(json.dumps(plain.to_json()).encode()).hexdigest()[:32]

    def covers(self, other: Remembered) -> bool:
        """Whether this approves everything that `other` would. `other` must not be masked."""
        if other.workspace != self.workspace:
            moved = other.asked_in(self.workspace)
            return moved is not None and self.covers(moved)
        if self.traffic is not None:
            within = {*other.branches} <= {*self.branches}
            within &= {*other.credentials} <= {*self.credentials}
            same = replace(other, branches=self.branches, credentials=self.credentials) == self
            return within and same
        alike = replace(other, args=self.args, prefix=self.prefix, digest=self.digest) == self
        return alike and (self.prefix or not other.prefix) and self.matches(other.args)


def _unknown_keys(given: dict[str, Any], kind: type[Remembered | Grant]) -> set[str]:
    return set(given) - {each.name for each in fields(kind)}


def _entry(given: dict[str, Any], answers: dict[str, AnswerRecord]) -> Remembered:
    # Filling in a missing key, or ignoring an unknown one, could approve more than was meant.
    odd = (set(_ALWAYS_WRITTEN) - {*given, "decided_by"}) | _unknown_keys(given, Remembered)
    if not odd and isinstance(given["grant"], dict):
        odd = {f"grant.{key}" for key in _unknown_keys(given["grant"], Grant)}
    if odd:
        raise ValueError(f"an entry lacks, or should not have, {', '.join(sorted(odd))}")
    entry = msgspec.convert(given, Remembered)
    return replace(entry, answer=answers.get(entry.id))


@dataclass(slots=True)
class _Contents:
    entries: list[Remembered] = field(default_factory=list)
    revoked: list[str] = field(default_factory=list)
    """The `terms` of each revoked entry, so that no earlier file can bring it back."""

    def merge(self, entries: list[Remembered]) -> None:
        known = {*self.revoked, *(entry.terms() for entry in self.entries)}
        for entry in entries:
            if entry.terms() not in known:
                is_taken = any(entry.id == other.id for other in self.entries)
                self.entries.append(replace(entry, id=entry.terms()[:8]) if is_taken else entry)


def _read(path: Path) -> _Contents:
    try:
        # msgspec's parser would refuse the surrogates that stand for bytes outside UTF-8.
        document = json.loads(path.read_bytes())
        if document["version"] not in (1, _VERSION):
            raise ValueError(f"version {document['version']!r} needs a newer execbroker")
        lists = {"approvals": document["approvals"], "requests": document.get("requests", [])}
        for name, given in lists.items():
            if not isinstance(given, list):
                raise ValueError(f"{name} is not a list")
        answers = msgspec.convert(document.get("answers", {}), dict[str, AnswerRecord])
        entries = [_entry(each, answers) for given in lists.values() for each in given]
        return _Contents(entries, msgspec.convert(document.get("revoked", []), list[str]))
    except FileNotFoundError:
        return _Contents()
    except OSError as error:
        raise StoreError(printable(f"cannot read {path}: {error.strerror}")) from None
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.MsgspecError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        problem = f"{path} is damaged ({cause}), and approves nothing: mend or delete it"
        raise StoreError(printable(problem)) from None


def _file(name: str) -> Path:
    return locations.state_dir() / "approvals" / f"{name}.json"


def _earlier_files(project: Project) -> Iterator[Path]:
    """Those of version 1, and that of the project's folder from before `git init`."""
    names = {locations.path_key(tree, 32): tree for tree in project.worktrees()}
    if project.root in names.values() and (key := Project.at(project.root).key) != project.key:
        names[key] = project.root
    for name, tree in names.items():
        with suppress(OSError):
            if project.could_have_stored(tree, _file(name).stat().st_ctime_ns):
                yield _file(name)


def masked(entry: Remembered, mask: Mask | None) -> Remembered:
    """The entry with a hash in place of its secrets."""
    if mask is not None and entry.digest is None:
        argv, changed = mask([entry.program, *entry.args])
        if changed:
            digest = _digest(entry.args, os.urandom(16).hex())
            return replace(entry, args=tuple(argv[1:]), digest=digest)
    return entry


class Store:
    """The approvals of a workspace's project. Its methods block, so call them off the event loop.

    The file is read afresh each time, so that answers and revocations reach running sessions.
    `warn` hears of a damaged file of an earlier release, which is left as it is.
    """

    def __init__(
        self,
        workspace: str | os.PathLike[str] | Project,
        mask: Mask | None = None,
        warn: Callable[[str], object] = say,
    ) -> None:
        self._workspace, self._mask, self._warn = workspace, mask, warn
        self._warned: set[Path] = set()

    @property
    def project(self) -> Project:
        given = self._workspace
        return given if isinstance(given, Project) else project_of(os.fspath(given))

    @property
    def path(self) -> Path:
        return _file(self.project.key)

    def entries(self) -> list[Remembered]:
        """In the order of their arrival. Raises `StoreError` if the project's file is damaged."""
        contents, merged = self._load(self.project)
        if merged:  # Migrate now, since a worktree's file cannot be found once that is removed.
            with suppress(StoreError), self._changing():
                pass
        return contents.entries

    def add(self, entry: Remembered) -> None:
        """Store the entry with its secrets masked, unless another covers it already."""
        with self._changing() as contents:
            if not any(old == entry or old.covers(entry) for old in contents.entries):
                contents.entries.append(masked(entry, self._mask))

    def revoke(self, id: str) -> bool:
        """Remove the entry with this id, and return whether there was one."""
        with self._changing() as contents:
            gone = {entry.terms() for entry in contents.entries if entry.id == id}
            contents.entries = [entry for entry in contents.entries if entry.terms() not in gone]
            contents.revoked = sorted({*contents.revoked, *gone})
        return bool(gone)

    def _load(self, project: Project) -> tuple[_Contents, list[Path]]:
        """The project's file with the earlier ones merged in, and their paths."""
        earlier = {}
        for path in _earlier_files(project):  # These come first, in case a writer is moving them.
            try:
                earlier[path] = _read(path).entries
            except StoreError as error:
                if path not in self._warned:
                    self._warned.add(path)
                    self._warn(str(error))
        contents = _read(_file(project.key))
        for entries in earlier.values():
            contents.merge(entries)
        return contents, list(earlier)

    @contextmanager
    def _changing(self) -> Iterator[_Contents]:
        """Write what the block changes. Earlier files go only once their entries are on disk."""
        project = self.project
        path = _file(project.key)
        try:
            locations.state_dir().mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            with locked_folder(path.parent, _LOCK_TIMEOUT) as folder:
                contents, merged = self._load(project)
                before = list(contents.entries)
                yield contents
                if merged or contents.entries != before:
                    atomic.write(path, _document(project, contents), sync=True)
                    os.fsync(folder)
                for earlier in merged:
                    earlier.unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(printable(f"cannot write {path}: {error.strerror}")) from None


def _document(project: Project, contents: _Contents) -> bytes:
    document = {
        "version": _VERSION,
        "project": project.root,
        "approvals": [entry.to_json() for entry in contents.entries],
        "answers": {entry.id: entry.answer for entry in contents.entries if entry.answer},
        "revoked": contents.revoked,
    }
    return f"{json.dumps(document, indent=2)}\n".encode()
