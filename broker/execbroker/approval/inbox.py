"""The inbox: open questions wait in the state folder for `execbroker approvals`.

Each question is a folder that its broker keeps locked, so an unlocked folder means that the broker
has died. An answer is a regular file, because the sandbox could write to a socket or a FIFO even
through a read-only mount.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import anyio
import msgspec
from msgspec import Struct

from ..base import atomic, locations
from ..base.text import printable, say_without_waiting
from ..errors import BrokerError
from ..question import Answer, Question, came_by, masked, topic, way_of
from .open_questions import Unanswered
from .presence import NOT_EXPECTED, Presence, in_ci, note_answer
from .prompt import Prompt

POLL = 0.1  # seconds


def _folder() -> Path:
    return locations.private_state("inbox")


@contextmanager
def posted(question: Question) -> Iterator[Waiting]:
    """Keep the question in the inbox during the block."""
    prompt, about = Prompt.of(masked(question)), question.to_json()
    letter = {"question": about, "prompt": msgspec.structs.asdict(prompt), "topic": topic(question)}
    with ExitStack() as stack:
        # The folder has a hidden name until it is locked and complete.
        place = _folder() / os.urandom(16).hex()
        draft = place.with_name(f".{place.name}")
        draft.mkdir(0o700)
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        lock = os.open(draft, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        (draft / "question").write_text(json.dumps(letter))
        draft.rename(place)
        stack.callback(shutil.rmtree, place, ignore_errors=True)
        yield Waiting(place, about, prompt, topic(question))


class Inbox:
    """An approver. `on_first` is called when the first question is waiting."""

    decided_by = "person"
    presence = Presence()

    def __init__(self, on_first: Callable[[], None] | None = None) -> None:
        self._on_first = on_first

    async def __call__(self, question: Question) -> Answer:
        if not self.presence.expected:
            raise Unanswered(NOT_EXPECTED)
        with posted(question) as letter:
            self._announce(question)
            return await letter.reply()

    def _announce(self, question: Question) -> None:
        announce, self._on_first = self._on_first, None
        if announce is not None:
            announce()


class TellingInbox(Inbox):
    """Says on stderr what each question is about, or the command would seem to hang."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._timeout = timeout
        self.presence = Presence(expected=not in_ci())

    def _announce(self, question: Question) -> None:
        say_where_to_answer(question, self._timeout)


def say_where_to_answer(question: Question, timeout: float) -> None:
    say_without_waiting(
        f"a question is waiting about {topic(question)}: answer it with `execbroker approvals`"
        f" in another terminal, or it is denied in {timeout:g} s"
    )


def _is_open(place: Path) -> bool:
    """Whether the question still awaits an answer. It is deleted if its broker has died."""
    try:
        lock = os.open(place, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return not (place / "answer").exists()
    finally:
        os.close(lock)
    shutil.rmtree(place, ignore_errors=True)
    return False


class Waiting(Struct, frozen=True):
    """A question in the inbox, as any process sees it."""

    place: Path
    question: dict[str, Any]
    prompt: Prompt
    topic: str
    """What it is about, in a few printable words."""

    @property
    def id(self) -> str:
        return self.prompt.id

    @property
    def session(self) -> str:
        return str(self.question["session"])

    def is_open(self) -> bool:
        return _is_open(self.place)

    @property
    def is_answered(self) -> bool:
        return (self.place / "answer").exists()

    async def reply(self) -> Answer:
        """Wait for the first answer. This is for the broker that posted the question."""
        while not self.is_answered:
            if not self.place.exists():
                raise BrokerError("the question was deleted from the inbox")
            await anyio.sleep(POLL)
        given = json.loads((self.place / "answer").read_bytes())
        answer = msgspec.convert(given, Answer)
        return answer if way_of(answer) == "terminal" else came_by("inbox", answer)

    def answer(self, answer: Answer) -> None:
        """Answer the question. Raises `BrokerError` if it has been answered or withdrawn."""
        name, choices = printable(self.prompt.id), self.prompt.choices
        if answer.choice not in choices:
            raise BrokerError(f"question {name} takes only {', '.join(choices)}")
        if answer.prefix and (self.prompt.prefix is None or answer.choice in ("once", "deny")):
            raise BrokerError(f"question {name} offers no prefix with {answer.choice}")
        if self.is_open():
            with suppress(FileNotFoundError, FileExistsError):
                data = json.dumps(asdict(answer)).encode()
                atomic.write(self.place / "answer", data, replace=False, drafts=self.place.parent)
                note_answer()
                return
        raise BrokerError(f"question {name} is no longer open")


def waiting(session: str | None = None) -> list[Waiting]:
    """This user's open questions, or one session's, oldest first."""
    found = []
    for place in _folder().glob("[!.]*"):
        if _is_open(place):
            try:
                since = (place / "question").stat().st_mtime_ns
                letter = json.loads((place / "question").read_bytes())
                prompt = msgspec.convert(letter["prompt"], Prompt)
                each = Waiting(place, letter["question"], prompt, letter.get("topic", "a command"))
                if session in (None, each.session):
                    found.append((since, each))
            except FileNotFoundError:
                continue  # withdrawn just now
            except (ValueError, KeyError, TypeError, msgspec.MsgspecError):
                raise BrokerError(printable(f"{place} holds a damaged question")) from None
    return [each for _, each in sorted(found, key=lambda pair: pair[0])]
