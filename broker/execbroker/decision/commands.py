"""The answers that stand for the rest of one command, so that a clone is one question."""

from __future__ import annotations

import os
from collections.abc import Hashable

from ..approval.outcome import Outcome
from ..base.programs import is_interpreter, is_shell
from ..model import ExecRequest
from ..policy.called_as import is_own_interpreter
from ..question import Question
from ..traffic import HostRequest
from ..traffic_text import lfs_upload_to, push_of

MOST_ANSWERS = 1024
"""Past this the oldest is forgotten, and its command would ask again."""


def _names(request: ExecRequest) -> set[str]:
    return {
        os.path.basename(name) for name in (request.path, request.program, *request.shebang[:1])
    }


def _is_git_lfs(request: ExecRequest) -> bool:
    names = _names(request)
    return "git-lfs" in names or ("git" in names and request.argv[1:2] == ("lfs",))


def command_of(request: ExecRequest, *, under_agent: bool) -> ExecRequest:
    """The exec that began the command of which `request` is a part.

    That is its furthest ancestor short of a shell or the agent. Code that a tool runs for others,
    such as a package's build script, is a command of its own even if no shell starts it.
    """
    while (parent := request.parent) is not None and request.gate == "trace":
        if not is_own_interpreter(request):
            if any(map(is_shell, _names(parent))):
                # git starts its LFS filter and hooks through a shell.
                parent = parent.parent
                if parent is None or not _is_git_lfs(request) or "git" not in _names(parent):
                    break
            is_agents_child = under_agent and request.where != "sandbox"
            if is_agents_child or any(map(is_interpreter, _names(request))) or request.writable:
                break
        request = parent
    return request


class _Same:
    """An exec as a key. Two runs of one command line are equal as values, but not as these."""

    def __init__(self, request: ExecRequest) -> None:
        self._request = request

    def __hash__(self) -> int:
        return id(self._request)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._request is self._request


class CommandAnswers:
    def __init__(self, *, under_agent: bool) -> None:
        self._under_agent = under_agent
        self._commands: dict[_Same, _Same] = {}  # `command_of` looks at files, so it is cached.
        self._answers: dict[Hashable, tuple[frozenset[str], Outcome]] = {}

    def key(self, request: HostRequest, connect: int | None) -> Hashable:
        """It is the same for all the requests that one answer covers."""
        connection = request.connection
        what: Hashable
        if push := push_of(request):
            what = request.path, push.repository, frozenset(push.refs), push.options
        elif request.reads:
            what = request.path if request.scheme == "ssh" else None
        else:
            what = lfs_upload_to(request) or (request.method, request.path)
        command = self._command(connection.request, connect)
        return command, request.scheme, connection.host, connection.port, what

    def _command(self, sender: ExecRequest | None, connect: int | None) -> Hashable:
        """If the program is not known, only the requests on one connection are surely its own."""
        if sender is None:
            return object() if connect is None else connect
        if (command := self._commands.get(key := _Same(sender))) is None:
            if len(self._commands) >= MOST_ANSWERS:
                self._commands.clear()
            command = _Same(command_of(sender, under_agent=self._under_agent))
            self._commands[key] = command
        return command

    def recall(self, key: Hashable, request: HostRequest) -> Outcome | None:
        """A yes covers only the credentials that its question named."""
        credentials, outcome = self._answers.get(key, (frozenset(), None))
        if outcome and outcome.allowed and not credentials.issuperset(request.credentials):
            return None
        return outcome

    def keep(self, key: Hashable, question: Question, outcome: Outcome) -> None:
        """Keep a yes, or a no to a read, since clients try a failed read again."""
        assert question.traffic is not None
        is_read = question.traffic.reads and not question.push
        if outcome.answer is None or not (outcome.allowed or is_read):
            return
        if len(self._answers) >= MOST_ANSWERS:
            del self._answers[next(iter(self._answers))]
        approval = "remembered" if outcome.allowed else outcome.approval
        standing = Outcome(approval, outcome.decided_by, outcome.reason, record=outcome.record)
        self._answers[key] = frozenset(question.credentials), standing
