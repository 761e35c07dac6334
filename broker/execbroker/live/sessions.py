"""Finding this user's live sessions from another process, and sending them requests."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from ..base import atomic, linux
from ..base.text import printable, quote
from ..errors import BrokerError
from . import entry

PATIENCE = 10.0  # seconds for which a session may leave a request untaken
POLL = 0.01  # seconds


class Live(Struct, frozen=True):
    """A session that was alive a moment ago."""

    place: Path
    pid: int
    """The broker's, or 0 if that is in another pid namespace."""
    workspace: str
    agent: str | None
    program: str
    """`run`, `serve`, `mcp`, `agent`, or the name of the application."""
    log: str
    labels: dict[str, str]
    started: float

    @property
    def session(self) -> str:
        return self.place.name

    @property
    def is_suspended(self) -> bool:
        return bool(self.pid) and linux.is_stopped(self.pid)

    def is_alive(self) -> bool:
        with entry.bell_of(self.place) as bell:
            return bell is not None

    def ask(self, kind: str, /, **arguments: object) -> Any:
        """The result of the session's handler for `kind`. Raises `BrokerError` with the cause.

        A request that the session does not take in time is withdrawn, so it never takes effect.
        """
        with sent(self, kind, arguments) as request:
            deadline = time.monotonic() + PATIENCE
            while (reply := request.reply()) is None:
                if not self.is_alive():
                    raise BrokerError(f"session {self.session} has ended")
                if self.is_suspended and request.withdraw():
                    raise BrokerError(f"session {self.session} is suspended: resume it with `fg`")
                if time.monotonic() > deadline and request.withdraw():
                    raise BrokerError(f"session {self.session} does not answer")
                time.sleep(POLL)
        if "error" in reply:
            raise BrokerError(printable(reply["error"]))
        return reply["result"]


class Request(Struct, frozen=True):
    path: Path
    reply_path: Path

    def reply(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self.reply_path.read_bytes()))
        except FileNotFoundError:
            return None

    def withdraw(self) -> bool:
        """Returns False if the session has already taken the request."""
        try:
            self.path.unlink()
        except FileNotFoundError:
            return False
        return True


@contextmanager
def sent(to: Live, kind: str, arguments: Mapping[str, object]) -> Iterator[Request]:
    """Send a request without waiting. It is withdrawn at the end, unless it has been taken."""
    number = os.urandom(8).hex()
    request = Request(to.place / f"{entry.REQUEST}{number}", to.place / f"{entry.REPLY}{number}")
    letter = {"kind": kind, "arguments": arguments, "until": time.time() + PATIENCE}
    try:
        with suppress(FileNotFoundError), entry.bell_of(to.place) as bell:
            if bell is not None:
                atomic.write(request.path, json.dumps(letter).encode())
                bell.ring()
        yield request
    finally:
        request.withdraw()
        request.reply_path.unlink(missing_ok=True)


def ask_all(sessions: Sequence[Live], kind: str, patience: float) -> dict[str, Any]:
    """The results by session, of those that answer before all are silent for `patience` seconds."""
    results = {}
    with ExitStack() as stack:
        waiting = {
            each.session: (each, stack.enter_context(sent(each, kind, {})))
            for each in sessions
            if not each.is_suspended
        }
        deadline = time.monotonic() + patience
        while waiting and time.monotonic() < deadline:
            time.sleep(POLL)
            for name, (each, request) in list(waiting.items()):
                reply = request.reply()
                if reply is not None or not each.place.exists():
                    del waiting[name]
                    deadline = time.monotonic() + patience
                if reply is not None and "result" in reply:
                    results[name] = reply["result"]
    return results


def live() -> list[Live]:
    """This user's live sessions on this machine, oldest first."""
    try:
        entries = entry.alive(entry.folder())
    except OSError as error:
        cause = printable(f"{error.filename}: {error.strerror}")
        raise BrokerError(f"cannot list the live sessions: {cause}") from None
    found = []
    for place, pid in entries.items():
        try:
            about = json.loads((place / entry.ABOUT).read_bytes())
            fields = {name: about[name] for name in Live.__struct_fields__[2:]}
        except FileNotFoundError:
            continue  # It ended just now.
        except (ValueError, KeyError, TypeError):
            raise BrokerError(printable(f"{place} holds a damaged entry")) from None
        found.append(Live(place, pid, **fields))
    return sorted(found, key=lambda each: each.started)


def find(prefix: str) -> Live:
    """The one live session whose id starts with `prefix`. Otherwise raises `BrokerError`."""
    matches = [each for each in live() if prefix and each.session.startswith(prefix)]
    if not matches:
        raise BrokerError(f"no live session is {quote(prefix)}: `execbroker status` lists them")
    if len(matches) > 1:
        raise BrokerError(f"{quote(prefix)} matches several live sessions:{listed(matches)}")
    return matches[0]


def listed(sessions: Sequence[Live]) -> str:
    """Lines to put after an error's colon, one for each session."""
    return "".join(
        "\n" + printable(f"  {each.session}  {each.agent or each.program}  {each.workspace}")
        for each in sessions
    )
