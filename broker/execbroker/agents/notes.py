"""What the model is told: where it is, and why one of the agent's own tools was refused.

A command's refusals are in its output. A file tool or a fetch runs inside the agent, which reports
only an error number, so the lines about those wait here for the hook that follows the tool call.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from ..base.text import printable, quote
from ..filestops.change import Action, FileChange
from ..filestops.refused import RefusedFiles
from ..keeper.refusals import MOST_SHOWN
from ..keeper.tree import Tree
from ..runtime.owner import Owner
from ..sandbox.table import Access
from .documents import Document
from .profile import Turns

_MOST_PATHS = 64
_PATCHED = re.compile(r"(?m)^\*\*\* (?:\w+ File|Move to): (.+)")
_AHEAD = ("PreToolUse", "BeforeTool")


class Notes:
    """`tree` is the agent's own. Nothing is allowed or refused on what a hook says."""

    def __init__(self, turns: Turns, owner: Owner, tree: Tree) -> None:
        self._turns, self._owner, self._tree = turns, owner, tree
        self._introduced: set[str] = set()
        self._refusals: dict[Hashable, str] = {}
        self._notices: dict[Hashable, str] = {}
        self._told: list[tuple[str, Hashable]] = []  # ahead of the latest call
        self._writes = RefusedFiles(owner.places, owner.recorder)
        self._notify, tree.notify = tree.notify, self._hear_notice

    def _hear_notice(self, line: str) -> None:
        self._notify(line)
        _keep(self._notices, line, line)

    def _hear_refusal(self, line: str, cause: Hashable) -> None:
        _keep(self._refusals, line, cause)

    def prompted(self) -> None:
        """What the agent was refused before a prompt was not the model's doing."""
        self._refusals.clear()
        if "{explain}" in repr(self._turns):
            self._tree.refusals.listener = self._hear_refusal

    def introduction(self, event: Document) -> str:
        if once := self._turns.intro_once:
            if (conversation := str(event.get(once))) in self._introduced:
                return ""
            self._introduced.add(conversation)
        workspace = quote(self._owner.setup.workspace.root)
        text = (
            f"You are running in execbroker's sandbox. You can write in {workspace} and $TMPDIR."
            " Most other folders are read-only or hidden, and so are the user's secrets. Some"
            " commands, hosts and files wait for the user's approval. When something is refused,"
            ' a line that starts with "execbroker:" says why. If a file tool gives no reason, `ls`'
            " on its path does. Do not work around a refusal."
        )
        if allow := self._owner.openings().allow:
            text += (
                f" If you need more, ask the user to run `{allow} --read PATH` (or `--write PATH`,"
                " `--host HOST`, `--expose PORT`) in another terminal. You cannot run it yourself."
            )
        return text

    def explanation(self, event: Document) -> str:
        """The lines about tool calls that have just ended, or that are about to begin."""
        calls = [call for call in _calls(event) if not _is_among(call, self._turns.command_tools)]
        for line, cause in self._told:
            if self._refusals.get(cause) == line:
                del self._refusals[cause]
        cwd = event["cwd"] if isinstance(event.get("cwd"), str) else self._tree.env["PWD"]
        for call in calls:
            for named in islice(self._paths(call.get("tool_input")), _MOST_PATHS):
                self._look_up(os.path.join(cwd, os.path.expanduser(named)), call)
        is_ahead = event.get("hook_event_name") in _AHEAD
        self._told = [(line, cause) for cause, line in self._refusals.items() if is_ahead]
        agent, said = self._owner.setup.agent, json.dumps([c.get("tool_input") for c in calls])
        aside = [host for host in (agent.never_ask if agent else ()) if host not in said]
        lines = [line for line in self._refusals.values() if calls]
        lines = [line for line in lines if not any(host in line for host in aside)]
        lines += self._notices.values()
        self._refusals.clear()
        self._notices.clear()
        return "\n".join(f"execbroker: {printable(line)}" for line in lines)

    def _look_up(self, path: str, call: Document) -> None:
        """The keeper does not see a read, nor a write that was given up after a look."""
        if not _is_among(call, self._turns.write_tools):
            self._owner.refused_reads.in_tool_call(self._tree, path)
        elif not any(os.path.realpath(path) in line for line in self._refusals.values()):
            self._look_up_write(os.path.realpath(path))

    def _look_up_write(self, path: str) -> None:
        tree, before = self._tree, 0
        profile = tree.place.granted or self._owner.places.profile
        status, dots = profile.paths.latest.lookup(path), profile.dot_folders
        with suppress(OSError):
            before = os.lstat(path).st_mode
        # A person may approve a protected file, and a tool may get a dot folder of its own.
        may_work = status.protected_by or (dots and not before and f"{dots.home}/." in path)
        if status.access in (Access.READ, Access.HIDDEN) and not may_work:
            change = FileChange(Action.WRITE, path, before=before, refused=True, ruling=tree.root)
            self._writes.hear(change, tree)

    def _paths(self, given: Any) -> Iterator[str]:
        for field, value in given.items() if isinstance(given, dict) else ():
            if isinstance(value, str) and "\0" not in value:
                if field in self._turns.paths:
                    yield value
                elif field == self._turns.patch:
                    yield from _PATCHED.findall(value)


def _is_among(call: Document, tools: Iterable[str]) -> bool:
    return any(fnmatchcase(str(call.get("tool_name")), each) for each in tools)


def _keep(lines: dict[Hashable, str], line: str, cause: Hashable) -> None:
    """The last line wins, since a tool that cannot make its draft goes on to the file itself."""
    lines.pop(cause, None)
    lines[cause] = line
    if len(lines) > MOST_SHOWN:
        del lines[next(iter(lines))]


def _calls(event: Document) -> list[Document]:
    batch = event.get("tool_calls")
    return [call for call in (batch if isinstance(batch, list) else [event]) if type(call) is dict]
