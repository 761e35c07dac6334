"""`audit summary`: a paragraph for each recent session, from its log and its undo journal."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from ...audit import keys
from ...audit.reader import Record
from ...audit.views import selection
from ...audit.views.course import Course
from ...audit.views.recap import recap
from ...audit.views.summary import Overview, Summary
from ...base.paths import short
from ...base.text import printable
from ...errors import BrokerError
from . import logs as audit_logs

if TYPE_CHECKING:
    from ...undo.store.journal import Journal

_RECENT = "24h"
_MOST_FILES = 8
_LONGEST = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    audit_logs.add_choice(parser, default="your sessions of the last 24 hours")
    audit_logs.add_key(parser)
    parser.add_argument("--since", metavar="TIME", help="an age (12h, 3d), or an ISO 8601 time")


def main(args: argparse.Namespace) -> int:
    from ...undo.store.journal import journals  # The other commands start sooner without it.

    if args.key:
        keys.read_key(args.key)
    is_chosen = args.logs or args.session or args.all or args.last
    since = args.since or (None if is_chosen else _RECENT)
    args.all = True
    logs = audit_logs.chosen(args)
    if since:
        moment = datetime.fromisoformat(selection.parse_time(since, datetime.now(UTC)))
        logs = [log for log in logs if _last_written(log) >= moment.timestamp()]
    if not logs:
        audit_logs.warn(f"no session has been active since {since}; --since goes further back")
    overview, every = Overview(args.key or keys.key_path()), journals(None)
    audit_logs.print_lines(
        line
        for number, log in enumerate(logs)
        for line in (*[""] * bool(number), *_paragraph(log, overview, every))
    )
    return 0


def _last_written(log: Path) -> float:
    """A log that is gone counts by the last change to its folder, which may be its removal."""
    return next((each.stat().st_mtime for each in (log, log.parent) if each.exists()), 0)


def _paragraph(log: Path, overview: Overview, every: Sequence[Journal]) -> Iterator[str]:
    course, lines = Course(), list[str]()

    def consume(records: Iterator[Record]) -> None:
        lines.extend(recap(course.follow(records), always=()))

    summary = overview.read(log, consume)
    agent, workspace = summary.facts.get("agent"), summary.facts.get("workspace")
    what = agent or _cut(summary.command) or "a session"
    place = f" in {short(workspace)}" if workspace else ""
    yield f"{summary.session[:8] or summary.log}  {what}{place}: {course.ending(summary)}"
    if course.last_time:
        first, last = (time[:16].replace("T", " ") for time in (summary.started, course.last_time))
        yield f"  time: {first} to {last.removeprefix(first[:11])} UTC"
    try:
        lines[:0] = _from_journal(summary, every)
    except (BrokerError, OSError) as error:
        lines.insert(0, f"changed: not known, since {printable(str(error))}")
    yield from (f"  {line}" for line in lines)


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."


def _from_journal(summary: Summary, every: Sequence[Journal]) -> list[str]:
    """The first prompt and the changed files. The log has no prompts, and no net result."""
    from ...settings import Settings
    from ...undo.history.commands import History
    from ...undo.history.summary import turns
    from ..reviews import review_of

    journal = next((each for each in every if each.session == summary.session), None)
    if journal is None or not journal.header.folders:
        elsewhere = "changed: the undo store has no record, but `audit show` lists the changes"
        return [elsewhere] if summary.counts["files"] else []
    history = History([each for each in every if each.family == summary.session])
    settings = Settings.load_user().for_surface("cli")
    names = review_of(journal, history, settings, whole=False).names()
    if more := names[_MOST_FILES:]:
        names[_MOST_FILES:] = [f"and {len(more)} more"]
    prompts = [printable(turn.label) for turn in turns(journal).values() if turn.label]
    lines = [f"first prompt: {_cut(text)}" for text in prompts[:1]]
    return lines + [f"changed: {', '.join(names)}"] * bool(names)
