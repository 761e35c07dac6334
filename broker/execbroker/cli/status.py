"""`execbroker status`: each live session at a glance."""

from __future__ import annotations

import argparse
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from ..approval.inbox import Waiting, waiting
from ..approval.missed import Missed, missed
from ..audit.views.layout import Layout
from ..audit.views.wording import duration
from ..base.paths import within
from ..base.text import cells, printable
from ..live.sessions import Live, ask_all, live
from ..sandbox.gitfiles import git_dir_of, read_text
from ..sandbox.project import project_of
from .audit.logs import add_wide, layout

_PATIENCE = 1.0  # seconds for which a session may hold up the list
_MOST_QUESTIONS = 5  # for each session, unless it is JSON
_MOST_UNEXPOSED = 3  # likewise
_LABEL = 13  # columns
_LIST = "execbroker approvals list"
_COLOURS = {"waiting": "1;33", "missed": "1;31", "suspended": "1;33", "silent": "1;33"}
_STATES = {
    "idle": "no command is running",
    "stopping": "it is about to end",
    "suspended": "`fg` resumes it",
    "silent": "its process is not answering",
}

Summary = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list, for a program to read")
    add_wide(parser)


def main(args: argparse.Namespace) -> int:
    sessions = live()
    told = ask_all(sessions, "status", _PATIENCE)
    sessions = [each for each in sessions if each.session in told or each.is_alive()]
    asked, unanswered = waiting(), missed()
    summaries = [
        _summary(each, told.get(each.session, {}))
        | {"questions": list(_questions(each.session, asked, unanswered))}
        for each in sessions
    ]
    if args.json:
        print(json.dumps(summaries, indent=2))
        return 0
    fit, names = layout(args), {each.session for each in sessions}
    blocks = ["\n".join(_lines(each, fit)) for each in summaries] or ["No session is live."]
    if left := sum(names.isdisjoint(each.sessions) for each in unanswered):
        count = "1 missed question" if left == 1 else f"{left} missed questions"
        lines = fit.line("", f"Ended sessions left {count}:"), *_to_type(_LIST, fit, 2)
        blocks.append("\n".join(lines))
    print("\n\n".join(blocks))
    return 0


def _summary(of: Live, told: Summary) -> Summary:
    return {
        "session": of.session,
        "agent": of.agent,
        "program": of.program,
        "pid": of.pid or None,
        "workspace": of.workspace,
        "project": project_of(of.workspace).root,
        "branch": _branch(of.workspace),
        "labels": of.labels,
        "log": of.log,
        "started": datetime.fromtimestamp(of.started, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "age": round(max(time.time() - of.started, 0), 1),
        "state": "suspended" if of.is_suspended else "silent",
        "command": None,
        "command_age": None,
        "ports": [],
        "unexposed": [],
    } | told


def _branch(workspace: str) -> str | None:
    git = git_dir_of(workspace)
    found = git and re.fullmatch(r"ref: refs/heads/(.{1,255})\n?", read_text(f"{git}/HEAD"))
    return found[1] if found and found[1] != ".invalid" else None  # A reftable leaves that there.


def _questions(
    session: str, asked: Sequence[Waiting], unanswered: Sequence[Missed]
) -> Iterator[Summary]:
    for each in asked:
        if each.session == session:
            command = "execbroker approvals"
            yield {"id": each.id, "state": "waiting", "topic": each.topic, "answer_with": command}
    for item in reversed(unanswered):
        if count := item.sessions.get(session):
            found = {"id": item.id, "state": "missed", "topic": item.topic, "count": count}
            yield found | {"answer_with": item.command}


def _lines(of: Summary, fit: Layout) -> Iterator[str]:
    def row(label: str, text: str, note: str = "") -> str:
        head = "  " + fit.paint(f"{label:{_LABEL - 3}}", _COLOURS.get(label, "2")) + " "
        text = printable(text)
        if fit.width is not None and cells(text + note) > (room := fit.width - _LABEL):
            text = fit.cut(text, room - len(note))
        return fit.line(head, text + note)

    name = printable(of["agent"] or of["program"])
    yield fit.line(fit.paint(of["session"], "1"), f"  {name}  {_age(of['age'])}")
    yield row("project", _path(of["project"], fit))
    if of["workspace"] != of["project"]:
        yield row("worktree", _path(of["workspace"], fit))
    if of["branch"]:
        yield row("branch", of["branch"])
    if of["labels"]:
        yield row("labels", " ".join(f"{key}={value}" for key, value in of["labels"].items()))
    if of["command"] is not None:
        yield row(of["state"], of["command"].strip(), f" ({_age(of['command_age'])})")
    else:
        yield row(of["state"], _STATES[of["state"]])
    for port in of["ports"]:
        yield row("port", port["url"])
    for port in of["unexposed"][:_MOST_UNEXPOSED]:
        yield row("port", f"{port['port']} is not exposed")
        if port["expose_with"]:
            yield from _to_type(port["expose_with"], fit)
    for each in of["questions"][:_MOST_QUESTIONS]:
        count = each.get("count", 1)
        yield row(each["state"], each["topic"], f" ({count} times)" if count > 1 else "")
        yield from _to_type(each["answer_with"], fit)
    if rest := of["questions"][_MOST_QUESTIONS:]:
        yield row("", f"and {len(rest)} more:")
        yield from _to_type(_LIST, fit)


def _age(seconds: float) -> str:
    return f"{int(seconds)}s" if seconds < 60 else duration(seconds)


def _path(path: str, fit: Layout) -> str:
    """A long path loses its start, since worktrees differ at the end."""
    home = os.path.realpath(os.path.expanduser("~"))
    path = printable(f"~{path[len(home) :]}" if home != "/" and within(path, home) else path)
    if fit.ascii:
        path = path.encode("ascii", "backslashreplace").decode()
    return path if fit.width is None else fit.cut(path[::-1], fit.width - _LABEL)[::-1]


def _to_type(command: str, fit: Layout, indent: int = _LABEL) -> Iterator[str]:
    """A command is never cut. If it is too long, it goes on as it would in a shell."""
    if fit.width is None or indent + len(command) <= fit.width:
        yield " " * indent + printable(command)
        return
    line = "   "
    for word in printable(command).split():
        if line.strip() and len(f"{line} {word} \\") > fit.width:
            yield f"{line} \\"
            line = "     "
        line += f" {word}"
    yield line
