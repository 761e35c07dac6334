"""The questions that nobody answered, and the answers that a person gives them later.

Each is a JSON file under `missed/` in the state folder. What a question shows never changes under
its id, so the sandbox cannot swap it between a person's reading and their answer. The functions
here block, so a session calls them off the event loop.
"""

from __future__ import annotations

import dataclasses
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..base import atomic, locations
from ..base.locks import locked_folder
from ..base.text import printable
from ..errors import BrokerError
from ..question import Answer, AnswerRecord
from ..sandbox.project import Project
from .prompt import Prompt
from .store import Remembered, now

MOST_FILES = 200
MOST_BYTES = 16 << 20
_QUESTION, _ANSWER = ".question", ".answer"
_LIFETIMES = {_QUESTION: 7 * 86400, _ANSWER: 86400}  # seconds
_MOST_NAMES = 50  # of a question's further ids, and of its sessions
_LOCK_TIMEOUT = 2.0  # seconds


class Missed(Struct, frozen=True, kw_only=True):
    """One question, with its repeats in the same workspace. Its secrets are masked."""

    question: dict[str, Any]
    """As `Question.to_json` gave it the first time."""
    prompt: Prompt
    topic: str
    """What it is about, in a few printable words."""
    fingerprint: str
    """A slow hash of all that the question showed, secrets included."""
    workspace: str
    belongs_to: Project
    sessions: dict[str, int]
    """How often each session has asked it, with the latest session last."""
    seq: int
    """That of its first `question` record."""
    count: int = 1
    time: str = msgspec.field(default_factory=now)
    """When it was last asked or, once it has an `answer`, when that was given."""
    aliases: tuple[str, ...] = ()
    """The ids under which the repeats were asked."""
    exact: Remembered | None = None
    by_prefix: Remembered | None = None
    """What an answer would remember, without and with `prefix`."""
    answer: Answer | None = None
    record: AnswerRecord | None = None

    @property
    def id(self) -> str:
        return self.prompt.id

    @property
    def project(self) -> str:
        return self.belongs_to.root

    @property
    def session(self) -> str:
        return next(reversed(self.sessions))

    @property
    def command(self) -> str:
        """What the user types to let the next try succeed."""
        choice = "always" if "always" in self.prompt.choices else "once"
        return f"execbroker approvals answer {self.id} {choice}"

    @property
    def entry(self) -> Remembered | None:
        """What its answer remembers, if anything."""
        if self.answer is None or self.answer.choice not in ("session", "always"):
            return None
        entry = self.by_prefix if self.answer.prefix else self.exact
        return entry and dataclasses.replace(entry, answer=self.record, time=self.time)

    @property
    def is_for_one_try(self) -> bool:
        """Whether its answer decides the next try. A plain `deny` only dismisses the question."""
        answer = self.answer
        return bool(
            answer and (answer.choice == "once" or (answer.choice == "deny" and answer.note))
        )

    def settles(self, other: Missed) -> bool:
        """Whether this one's answer leaves nothing of the other to ask."""
        entry, offered = self.entry, other.by_prefix
        if not (entry and self.answer and other.exact) or other.belongs_to != self.belongs_to:
            return False
        if self.answer.choice == "session" and not other.sessions.keys() <= self.sessions.keys():
            return False
        if entry.prefix and (offered is None or len(entry.args) < len(offered.args)):
            return False
        return entry.covers(other.exact)

    def to_json(self) -> dict[str, Any]:
        own = ("project", "session", "sessions", "count", "time")
        return self.question | {name: getattr(self, name) for name in own}


def _folder() -> Path:
    return locations.state_dir() / "missed"


def _group(workspace: str) -> str:
    return locations.path_key(workspace, 16)


def _path(item: Missed) -> Path:
    name = item.fingerprint + _QUESTION if item.answer is None else item.id + _ANSWER
    return _folder() / f"{_group(item.workspace)}-{name}"


@contextmanager
def _locked() -> Iterator[None]:
    try:
        with locked_folder(locations.private_state("missed"), _LOCK_TIMEOUT):
            yield
    except OSError as error:
        raise BrokerError(printable(f"cannot write to {_folder()}: {error.strerror}")) from None


def _has_expired(path: Path, status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > _LIFETIMES[path.suffix]


def _read(path: Path) -> Missed | None:
    """A damaged file counts as none, so it approves nothing."""
    with suppress(OSError, ValueError, RecursionError, msgspec.MsgspecError):
        if not _has_expired(path, path.stat()):
            # msgspec's parser would refuse the surrogates that stand for bytes outside UTF-8.
            item = msgspec.convert(json.loads(path.read_bytes()), Missed)
            return item if item.sessions else None
    return None


def _write(item: Missed) -> None:
    atomic.write(_path(item), json.dumps(msgspec.to_builtins(item)).encode())


def _files(suffixes: str | tuple[str, ...], group: str = "") -> list[Path]:
    try:
        names = os.listdir(_folder())
    except OSError:
        return []
    return [_folder() / n for n in names if n.startswith(group) and n.endswith(suffixes)]


def _prune() -> None:
    """The workspace with the most questions loses its oldest, so a flood spares the others."""
    kept = {}
    for path in _files((_QUESTION, _ANSWER)):
        if _has_expired(path, status := path.stat()):
            path.unlink()
        elif path.suffix == _QUESTION:
            kept[path] = status
    while len(kept) > MOST_FILES or sum(each.st_size for each in kept.values()) > MOST_BYTES:
        weights = Counter[str]()
        for path, status in kept.items():
            weights[path.name.partition("-")[0]] += max(status.st_size, MOST_BYTES // MOST_FILES)
        ((group, _),) = weights.most_common(1)
        theirs = (path for path in kept if path.name.startswith(group))
        oldest = min(theirs, key=lambda path: kept[path].st_mtime_ns)
        oldest.unlink()
        del kept[oldest]


def missed(session: str | None = None) -> list[Missed]:
    """This user's missed questions, or one session's, with the latest last."""
    found = filter(None, map(_read, _files(_QUESTION)))
    wanted = (each for each in found if session is None or session in each.sessions)
    return sorted(wanted, key=lambda each: (each.time, each.question["session"], each.seq))


def keep(item: Missed) -> Missed:
    """Store a missed question, or fold it into an earlier one, and return what is stored."""
    with _locked():
        old = _read(_path(item))
        if old and old.belongs_to == item.belongs_to:
            sessions = dict(old.sessions)
            sessions[item.session] = sessions.pop(item.session, 0) + 1
            item = replace(
                old,
                count=old.count + 1,
                time=item.time,
                sessions=dict(list(sessions.items())[-_MOST_NAMES:]),
                aliases=(*old.aliases, item.id)[-_MOST_NAMES:],
            )
        _write(item)
        if old is None:
            _prune()
    return item


def drop(is_settled: Callable[[Missed], bool]) -> None:
    """Forget the missed questions that need no answer any more."""
    if settled := list(filter(is_settled, missed())):
        with _locked():
            for item in settled:
                _path(item).unlink(missing_ok=True)


@contextmanager
def answering(
    item: Missed, answer: Answer, record: AnswerRecord, project: Project
) -> Iterator[Missed]:
    """Give the answer, unless the block raises. Raises `BrokerError` if another came first."""
    with _locked():
        if (current := _read(_path(item))) is None or current.id != item.id:
            raise BrokerError(f"question {printable(item.id)} is no longer open")
        answered = replace(current, answer=answer, record=record, time=now(), belongs_to=project)
        yield answered
        _write(answered)
        _path(current).unlink()
        _prune()


def last_change() -> int:
    """A value that changes when a question is missed, or a missed one is answered."""
    try:
        return _folder().stat().st_mtime_ns
    except OSError:
        return 0


def take_answers(
    workspace: str, project: Project, session: str, is_asked: Callable[[str], bool]
) -> list[Missed]:
    """Remove and return the answers that this session is to act on, and to log.

    `session` and `deny` are for each session that missed the question, and the others are for the
    first to come. `is_asked` says whether a fingerprint is that of the try at hand.
    """

    def is_due(item: Missed) -> bool:
        if item.answer is None or item.belongs_to != project:
            return False
        if item.answer.choice in ("session", "deny") and session not in item.sessions:
            return False
        return not item.is_for_one_try or is_asked(item.fingerprint)

    taken = []
    for path in _files(_ANSWER, _group(workspace)):
        if (item := _read(path)) is None or not is_due(item):
            continue
        with _locked():
            if (item := _read(path)) is None or item.answer is None:
                continue  # Another session was quicker.
            others = {name: n for name, n in item.sessions.items() if name != session}
            if others and item.answer.choice in ("session", "deny"):
                _write(replace(item, sessions=others))
            else:
                path.unlink()
        taken.append(item)
    return taken
