"""What one command was refused, and when the user hears of it. No I/O.

Programs try many things that they can do without, so a refusal is explained only if the command
fails. A shell that reads its commands from stdin may run for hours, and there each program that it
starts counts as a command.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, Protocol, TypeVar

from msgspec import Struct

from ..base.programs import is_shell
from ..base.text import printable
from ..decision.connections import ConnectRuling
from ..decision.requests import RequestRuling
from ..decision.routing import Ruling
from ..model import ExecRequest
from ..policy.called_as import is_own_interpreter

MOST_KEPT = 256
MOST_SHOWN = 8
_WHOLE = 0  # No process has this id.
_PROMPT_OPTION = r"-[eilsux]+|--(login|norc|noprofile|noediting|posix)"

T = TypeVar("T", ConnectRuling, RequestRuling)


class Offers(Protocol):
    """The `execbroker allow` that would lift a refusal. It is "" where none would."""

    def for_path(self, access: str, path: str) -> str: ...

    def for_port(self, port: int) -> str: ...

    def offering(self, ruling: T, *, lasts: bool) -> T: ...


class Refusal(Struct, frozen=True, kw_only=True):
    kind: Literal["exec", "connect", "request", "push", "write", "read"]
    program: str
    """The name of the program that was refused, or "" if that is not known."""
    target: str
    """A path, HOST:PORT, the METHOD and URL of a request, or the repository of a push."""
    reason: str
    remedy: str = ""
    """The narrowest rule or setting that would allow it, if there is one."""
    rule: str | None = None
    request: ExecRequest | None = None
    """The denied exec, or the exec that was refused something."""


class _Held(Struct, frozen=True):
    line: str
    by: ExecRequest | None


_TOLD = _Held("", None)


def program_name(request: ExecRequest | None) -> str:
    """A script goes by its own name, and not by its interpreter's."""
    if request is not None and is_own_interpreter(request):
        request = request.parent
    return os.path.basename(request.path) if request else ""


def reads_commands(argv: Sequence[str]) -> bool:
    """Whether this is a shell that was given no script."""
    if not argv or not is_shell(os.path.basename(argv[0]).removeprefix("-")):
        return False
    words = list(argv[1:])
    if words[:1] in (["--rcfile"], ["--init-file"]):
        del words[:2]
    return all(re.fullmatch(_PROMPT_OPTION, word) for word in words)


class Refusals:
    """A command's tree shares this with the trees that are moved out of it."""

    def __init__(self, tell: Callable[[str], None] | None = None) -> None:
        self.tell = tell
        """Gets the lines about a command within a long-lived shell. With None, they wait."""
        self.at_once = False
        """Set for a long-lived shell whose commands' ends cannot be seen."""
        self.last_word: Callable[[Callable[[str], None]], None] | None = None
        """May add a line of its own to any failure."""
        self.read_output: Callable[[bytes], None] | None = None
        """May find further refusals in the last output of a command that has failed."""
        self.offers: Callable[[], Offers] | None = None
        self.ends_session = False
        """Set if the session ends with the whole command, before anyone reads why that failed."""
        self.culprit: ExecRequest | None = None
        """The program with which the latest failure began."""
        self.busy_port: tuple[int, int] | None = None
        """The latest process that could not have an exposed port, and that port."""
        self._kept: dict[tuple[str, str, str], Refusal] = {}
        self._waiting: dict[int, dict[Hashable, _Held]] = {}  # by the pid of the shell's child

    @property
    def all(self) -> tuple[Refusal, ...]:
        """Each different refusal at any depth, in order, whether or not the command failed."""
        return tuple(self._kept.values())

    def keep(self, refusal: Refusal) -> None:
        if len(self._kept) < MOST_KEPT:
            self._kept.setdefault((refusal.kind, refusal.program, refusal.target), refusal)

    def _session_lasts(self, by: ExecRequest | None) -> bool:
        """Whether the session will still be live when a line about `by` is shown."""
        shell, command = self._command_of(by)
        told_sooner = self.tell is not None and (shell or self.at_once or command != _WHOLE)
        return told_sooner or not self.ends_session

    def offer_path(self, access: str, path: str, by: ExecRequest | None) -> str:
        """The command that opens `path`, if it will work when a line about `by` is read."""
        if self.offers is None or not self._session_lasts(by):
            return ""
        return self.offers().for_path(access, path)

    def _notice(self, ruling: T, by: ExecRequest | None) -> str:
        if self.offers is not None:
            ruling = self.offers().offering(ruling, lasts=self._session_lasts(by))
        return ruling.notice

    def program_failed(self, request: ExecRequest) -> None:
        above = self.culprit
        while above is not None and above is not request:
            above = above.parent
        if above is None:
            self.culprit = request

    def denied_exec(self, ruling: Ruling) -> None:
        """The wrapper prints this one itself, in the program's place."""
        request, verdict = ruling.request, ruling.route.verdict
        self.keep(
            Refusal(
                kind="exec",
                program=os.path.basename(request.path),
                target=request.path,
                reason=verdict.reason,
                rule=verdict.rule,
                request=request,
            )
        )

    def denied_connection(self, ruling: ConnectRuling | RequestRuling) -> None:
        """A connection was refused, or a request on one."""
        if isinstance(ruling, RequestRuling):
            self._denied_request(ruling)
            return
        request, verdict = ruling.connection.request, ruling.verdict
        refusal = Refusal(
            kind="connect",
            program=program_name(request),
            target=ruling.target,
            reason=verdict.reason,
            rule=verdict.rule,
            request=request,
        )
        self.keep(refusal)
        self.hold(self._notice(ruling, request), request, cause=ruling.target)

    def _denied_request(self, ruling: RequestRuling) -> None:
        from ..traffic_text import push_of

        sent, verdict = ruling.request, ruling.verdict
        request = sent.connection.request
        refusal = Refusal(
            kind="push" if push_of(sent) else "request",
            program=program_name(request),
            target=ruling.target,
            reason=ruling.reason,
            remedy=ruling.remedy,
            rule=verdict.rule,
            request=request,
        )
        self.keep(refusal)
        # A thousand downloads that are refused for one reason get one line.
        reads = (sent.connection.host, sent.connection.port, verdict.rule, verdict.reason)
        self.hold(self._notice(ruling, request), request, cause=reads if sent.reads else None)

    def hold(self, line: str, by: ExecRequest | None = None, cause: Hashable = None) -> None:
        """Show `line` if the command that `by` belongs to fails. The first for a cause wins."""
        shell, command = self._command_of(by)
        lines = self._waiting.setdefault(command, {})
        if len(lines) < MOST_KEPT and (cause := cause or line) not in lines:
            lines[cause] = _Held(line, by)
            # A shell itself is refused in a redirection, which has no status to wait for.
            if (shell or self.at_once) and self.tell:
                self.tell(printable(line))
                lines[cause] = _TOLD

    def hold_alone(self, line: str, by: ExecRequest) -> None:
        """Like `hold`, for the cause of all else that this program was refused."""
        lines = self._waiting.get(self._command_of(by)[1], {})
        for cause in [cause for cause, held in lines.items() if held.by is by]:
            del lines[cause]
        self.hold(line, by)

    def _command_of(self, request: ExecRequest | None) -> tuple[bool, int]:
        """Whether `request` is itself a long-lived shell, and which command it belongs to."""
        chain = []
        while request is not None and self.tell is not None:
            chain.append(request)
            request = request.parent
        is_prompt, command = False, _WHOLE
        for each in reversed(chain):
            if each.gate != "trace" or each.where != "sandbox":  # Its end will not be seen.
                return False, command
            if is_prompt:
                command = each.pid
            # The shell in `curl … | sh` is only a part of some command.
            is_prompt = each.pid in (chain[-1].pid, command) and reads_commands(each.argv)
        return is_prompt, command

    def process_ended(self, pid: int, failed: bool) -> None:
        if pid in self._waiting:
            if failed and self.tell:
                for line in self._take(pid):
                    self.tell(line)
            self._waiting.pop(pid, None)

    def explain(self) -> list[str]:
        """The whole command has failed. Each line is given out only once."""
        return self._take(_WHOLE)

    def _take(self, command: int) -> list[str]:
        lines = [held.line for held in self._waiting.pop(command, {}).values() if held.line]
        if (more := len(lines) - MOST_SHOWN) > 0:
            # The last ones are the likeliest to have ended the command.
            lines[:more] = [f"{more} earlier refusals are left out: see `execbroker audit show`"]
        if self.last_word is not None:
            self.last_word(lines.append)
        return list(map(printable, lines))
