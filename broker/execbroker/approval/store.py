"""The answers of "always": one JSON file per workspace, in the state folder."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..base import atomic, locations
from ..base.locks import locked_folder
from ..base.text import printable
from ..errors import BrokerError
from ..model import DecidedBy, Grant, Where, stored_form
from ..question import AnswerRecord
from ..traffic import Scheme

_VERSION = 1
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


def _now() -> str:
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
    time: str = field(default_factory=_now, compare=False)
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

    def covers(self, other: Remembered) -> bool:
        """Whether this approves everything that `other` would. `other` must not be masked."""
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


class Store:
    """One workspace's approvals file. Its methods block, so call them off the event loop.

    The file is read afresh each time, so that a revocation reaches running sessions.
    """

    def __init__(self, workspace: str | os.PathLike[str], mask: Mask | None = None) -> None:
        self._workspace = os.fspath(workspace)
        self._mask = mask
        name = locations.path_key(workspace, 32)
        self.path: Path = locations.state_dir() / "approvals" / f"{name}.json"

    def entries(self) -> list[Remembered]:
        """Oldest first, but with requests last. Raises `StoreError` if the file is damaged."""
        try:
            # msgspec's parser would refuse the surrogates that stand for bytes outside UTF-8.
            document = json.loads(self.path.read_bytes())
            if document["version"] != _VERSION:
                raise ValueError(f"version {document['version']!r} needs a newer execbroker")
            lists = {"approvals": document["approvals"], "requests": document.get("requests", [])}
            for name, given in lists.items():
                if not isinstance(given, list):
                    raise ValueError(f"{name} is not a list")
            answers = msgspec.convert(document.get("answers", {}), dict[str, AnswerRecord])
            return [_entry(each, answers) for given in lists.values() for each in given]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._error("read", error) from None
        except (ValueError, TypeError, KeyError, RecursionError, msgspec.MsgspecError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            problem = f"{self.path} is damaged ({cause}), and approves nothing: mend or delete it"
            raise StoreError(printable(problem)) from None

    def add(self, entry: Remembered) -> None:
        """Store the entry with its secrets masked, unless another covers it already."""
        with self._locked():
            entries = self.entries()
            if not any(old.covers(entry) for old in entries):
                self._write([*entries, self._masked(entry)])

    def revoke(self, id: str) -> bool:
        """Remove the entry with this id, and return whether there was one."""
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
            with locked_folder(self.path.parent, _LOCK_TIMEOUT) as folder:
                yield
                os.fsync(folder)
        except OSError as error:
            raise self._error("write", error) from None

    def _write(self, entries: list[Remembered]) -> None:
        approvals = [entry.to_json() for entry in entries if not entry.traffic]
        document = {"version": _VERSION, "workspace": self._workspace, "approvals": approvals}
        # An earlier release ignores this list, so it cannot take a request for a connection.
        if requests := [entry.to_json() for entry in entries if entry.traffic]:
            document["requests"] = requests
        # These stand beside the entries, since the first release refuses an entry with a new key.
        if answers := {entry.id: entry.answer for entry in entries if entry.answer}:
            document["answers"] = answers
        atomic.write(self.path, f"{json.dumps(document, indent=2)}\n".encode(), sync=True)

    def _error(self, verb: str, error: OSError) -> StoreError:
        return StoreError(printable(f"cannot {verb} {self.path}: {error.strerror}"))
