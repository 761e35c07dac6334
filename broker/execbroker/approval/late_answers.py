"""A person's answer to a question that was missed."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime

from ..audit.writer import user_name
from ..base.text import printable, quote
from ..errors import BrokerError
from ..live.sessions import live
from ..question import Answer, AnswerRecord, Choice
from ..sandbox.project import Project, project_of
from ..secrets.masking import mask_prose
from . import missed
from .missed import Missed
from .open_questions import LONGEST_NOTE
from .presence import note_answer
from .store import Store


def choices_now(item: Missed) -> tuple[Choice, ...]:
    """`session` means nothing once every session that asked has ended."""
    try:
        is_running = any(each.session in item.sessions for each in live())
    except BrokerError:  # Questions can be listed and answered even if sessions cannot be listed.
        is_running = True
    return tuple(each for each in item.prompt.choices if each != "session" or is_running)


def _project_now(item: Missed) -> Project:
    """The project that asked. Its worktree may be gone, but no other project may inherit."""
    then = item.belongs_to
    now = project_of(then.root)
    asked = int(datetime.fromisoformat(item.time).timestamp() + 1) * 10**9
    if now == then or (then.git is None and now.could_have_stored(then.root, asked)):
        return now
    raise BrokerError(f"the project that asked is no longer at {quote(then.root)}: answer deny")


def give(item: Missed, answer: Answer) -> str:
    """Answer the question, and return a line that says what follows. Raises `BrokerError`."""
    name, asked_for = printable(item.id), answer.choice
    if answer.prefix and (item.by_prefix is None or answer.choice in ("once", "deny")):
        raise BrokerError(f"question {name} offers no prefix with {answer.choice}")
    if answer.choice not in item.prompt.choices:
        answer = replace(answer, choice="once", prefix=False)
    answer = replace(answer, note=mask_prose(answer.note[:LONGEST_NOTE], ()))
    if answer.choice not in choices_now(item):
        raise BrokerError(f"the session that asked {name} has ended: answer once or always")
    project = item.belongs_to if answer.choice == "deny" else _project_now(item)
    session = item.question["session"]
    record = AnswerRecord(session=session, seq=item.seq, user=user_name(), via="inbox")
    with missed.answering(item, answer, record, project) as answered:
        if answer.choice == "always" and (entry := answered.entry):
            Store(project).add(entry)
    note_answer()
    missed.drop(answered.settles)
    if answer.choice == "deny":
        return f"dismissed {item.topic}"
    if answer.choice == "once":
        why = "" if asked_for == "once" else ", since it cannot be remembered"
        return f"approved {item.topic} for its next try within a day{why}"
    scope = f"for {quote(project.root)}" if answer.choice == "always" else "until its session ends"
    return f"approved {item.topic} {scope}"
