"""Telling the desktop that a question waits. This has no bearing on the question's outcome."""

from __future__ import annotations

import html
import math
import os
import shutil
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import anyio

from ..base import locations
from ..base.outside import output_of, variables
from ..base.paths import touches
from ..base.programs import read_shebang
from ..base.tasks import Starter
from ..base.text import command_line, printable, quote
from ..base.threads import off_loop
from ..errors import BrokerError
from ..question import Question, masked, topic
from ..sandbox.cache_owners import EarlierWorkspaces
from ..traffic_text import shortened

BURST, WINDOW = 3, 60.0  # A session sends at most so many notifications in so many seconds.
_PATIENCE = 10.0  # seconds
_LONGEST = 200  # characters
_DESKTOP_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS")


def _as_plain_text(text: str) -> str:
    """notify-send expands backslashes in a body, and the desktop then reads it as markup."""
    return html.escape(shortened(printable(text), _LONGEST), quote=False).replace("\\", "\\\\")


def words(question: Question, others: int) -> tuple[str, str]:
    """The title and the line. Both start with our own words, so neither can pass for an option."""
    shown = masked(question)
    line = f"Waiting for your answer about {topic(shown)}"
    if others:
        line += f" (and {others} more)"
    if argv := (shown.sender or shown.request).argv:
        line += f": {command_line(argv)}"
    title = f"execbroker: a question in {os.path.basename(question.workspace)}"
    return _as_plain_text(title), _as_plain_text(line)


def _find(name: str, writable: tuple[str, ...]) -> tuple[str, dict[str, str]]:
    """The program and its variables. Raises `BrokerError` if the sandbox could change it."""
    # PATH often has the virtual environment of another workspace, where another agent works.
    unsafe = (*writable, *EarlierWorkspaces().paths())
    env = variables(dict(os.environ), unsafe)
    found = shutil.which(os.path.expanduser(name), path=env["PATH"])
    if found is None or not os.path.isabs(found):
        raise BrokerError("it is no program on your PATH, nor the full path of one")
    for path in (found, *(os.path.join("/", word) for word in read_shebang(found)[:1])):
        if touches(path, writable):
            raise BrokerError(f"the sandbox could change {quote(path)}")
    return found, env


class Notifier:
    """One session's notifications. Questions that come too fast share a later one.

    `named` is the setting `approvals.notify`, and `writable` gives the folders that the session's
    sandboxes can write now.
    """

    def __init__(
        self,
        named: str | None,
        writable: Callable[[], tuple[str, ...]],
        start: Starter,
        warn: Callable[[str], None],
    ) -> None:
        has_desktop = any(map(os.environ.get, _DESKTOP_VARIABLES))
        self._name = "notify-send" * has_desktop if named is None else named
        self._warn = warn if named else None  # Nobody has asked for the default.
        self._writable, self._start = writable, start
        self._untold: dict[str, Question] = {}
        self._sent = deque([-math.inf] * BURST, maxlen=BURST)
        self._working = False

    def opened(self, question: Question) -> None:
        if self._name:
            self._untold[question.id] = question
            if not self._working:
                self._working = True
                with suppress(BrokerError):  # The session is closing.
                    self._start(self._work)

    def closed(self, question: Question) -> None:
        self._untold.pop(question.id, None)

    async def _work(self) -> None:
        try:
            while self._untold:
                await anyio.sleep_until(self._sent[0] + WINDOW)
                if questions := list(self._untold.values()):
                    self._untold.clear()
                    self._sent.append(anyio.current_time())
                    await self._send(questions[0], len(questions) - 1)
        finally:
            self._working = False

    async def _send(self, question: Question, others: int) -> None:
        writable = (*self._writable(), os.path.realpath(locations.cache_dir()))
        try:
            program, env = await off_loop(_find, self._name, writable)
            with anyio.move_on_after(_PATIENCE):
                status, _ = await output_of([program, *words(question, others)], env, quiet=True)
                if status:
                    raise BrokerError(f"it ended with status {status}")
        except (BrokerError, OSError) as error:
            warn, self._warn = self._warn, None
            if warn is not None:
                warn(printable(f"approvals.notify: {quote(self._name)} told nobody: {error}"))
