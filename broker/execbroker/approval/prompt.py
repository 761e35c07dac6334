"""Asking on the user's own terminal.

An answer is a whole line, ended by Enter. The sandbox can make a terminal send text by querying it,
but such a reply is an escape sequence. A line that contains one is never a valid answer.
"""

from __future__ import annotations

import fcntl
import math
import os
import signal
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
from msgspec import Struct

from ..base.text import command_line, printable
from ..errors import BrokerError
from ..question import Answer, Choice, Question, as_text, subject
from .own_terminal import open_terminal

_SETTLE = 0.3  # seconds: keys that come this soon after a question were not meant for it
_LINGER = 2.0  # seconds: keys that come this soon after a question has gone were meant for it
_INTERRUPT = b"\x03"
_WITHDRAWN = "this question was withdrawn, or its time ran out"
_ANSWERED = "this question was answered elsewhere"

LATER = Answer("deny")
"""What `ask` returns, as this very object, if the person leaves a missed question for later."""

_PLAIN = (
    "\x18\x1b\\"  # end a sequence or string that was left open
    "\x1b[4i\x1b[?2026l"  # output goes to the screen, and at once
    "\x1b[?69l"  # no left or right margin
    "\x1b%G\x0f\x1b(B"  # the ordinary character set
    "\x1b[0m\x1b]8;;\x1b\\"  # no colours or link
    "\x1b[4l\x1b[?7h\x1b[?25h"  # overwrite, wrap, and show the cursor
)
_BELOW = "\x1b7\x1b[r\x1b8\r\n\x1b[J"  # no margins, with the cursor kept where it is
_ON_TOP = "\x1b[r\x1b[H\x1b[J"  # This leaves the saved cursor alone, for the screen's owner.
_PALETTE = "\x1b]104\x1b\\\x1b]110\x1b\\\x1b]111\x1b\\"


class Prompt(Struct, frozen=True):
    """The text and choices of a question, in a form that can be sent to another process."""

    id: str
    text: str
    choices: tuple[Choice, ...]
    prefix: str | None
    subject: str = "this run"
    can_wait: bool = False

    @classmethod
    def of(cls, question: Question) -> Prompt:
        prefix = None
        if question.prefix is not None:
            prefix = command_line([question.request.program, *question.prefix])
        return cls(question.id, as_text(question), question.choices, prefix, subject(question))

    def keys(self) -> dict[str, Answer]:
        keys = {"y": Answer("once"), "yes": Answer("once"), "once": Answer("once")}
        for choice in self.choices:
            if choice in ("session", "always"):
                keys[choice] = keys[choice[0]] = Answer(choice)
                if self.prefix is not None:
                    keys[f"{choice[0]}p"] = Answer(choice, prefix=True)
        return keys | ({"l": LATER, "later": LATER} if self.can_wait else {})

    def screen(self, columns: int, rows: int) -> str:
        """The question and its keys, shortened to fit."""
        keys = self.keys()
        labels = {"y": "once", "s": "this session", "a": "always", "l": "later", "n": "no"}
        offered = [f"[{key}] {label}" for key, label in labels.items() if key in (*keys, "n")]
        menu = ["  ".join([*offered, "[n NOTE] no, and say why"])]
        if wide := [f"[{key}] {labels[key[0]]}" for key in ("sp", "ap") if key in keys]:
            menu.append(f"{'  '.join(wide)}, for all under this rule that starts: {self.prefix}")
        title = printable(f"execbroker: may {self.subject}? (question {self.id})")
        lines = [title, *map(printable, self.text.split("\n")), "", *map(printable, menu)]
        fitted = _fit(lines, columns, rows - 2)
        if fitted != lines:
            fitted.append("[v] view it all: part of this question is left out")
        return "\n".join(fitted) + "\n"


def _width(text: str) -> int:
    """An upper bound on the text's width, since terminals disagree on which characters are wide."""
    return 2 * len(text) - len(text.encode("ascii", "ignore"))


def _shorten(line: str, cells: int) -> str:
    if _width(line) <= cells:
        return line
    keep = max(cells - 28, 12) // (1 if line.isascii() else 2)
    head, tail = keep - keep // 3, keep // 3
    return f"{line[:head]} [{len(line) - keep} characters cut] {line[-tail:]}"


def _spare(lines: list[str]) -> list[int]:
    """The lines that may be left out, least needed first.

    Those are far ancestors, then the end of a script or of a push's refs. The refs that can do
    most harm come first, and the push's own line counts each kind.
    """
    ancestors, refs, label = [], [], ""
    for index, line in enumerate(lines):
        if not line.startswith(" "):
            label = line
        elif label.startswith("Started by:"):
            ancestors.append(index)
        elif label.startswith("Refs:"):
            refs.append(index)
    script = [index for index, line in enumerate(lines) if line.startswith("  | ")]
    return [*reversed(ancestors), *reversed(script[1:]), *reversed(refs)]


def _fit(lines: list[str], columns: int, rows: int) -> list[str]:
    """Fit the lines on the screen.

    The longest are shortened first, so that one long line cannot push the others out of view.
    """
    dropped = set(_spare(lines)[: max(len(lines) + 2 - rows, 0)])
    lines = [line for index, line in enumerate(lines) if index not in dropped]
    heights = [-(-_width(line) // columns) or 1 for line in lines]
    fitting = (n for n in range(rows, 0, -1) if sum(min(n, each) for each in heights) <= rows)
    most = next(fitting, 1)
    return [_shorten(line, most * columns) for line in lines]


@contextmanager
def _line_mode(fd: int) -> Iterator[None]:
    saved, modes = termios.tcgetattr(fd), termios.tcgetattr(fd)
    modes[0] = modes[0] & ~(termios.INLCR | termios.IGNCR) | termios.ICRNL
    modes[1] |= termios.OPOST | termios.ONLCR
    modes[3] = modes[3] & ~termios.ISIG | termios.ICANON | termios.ECHO | termios.ECHOCTL
    modes[6][termios.VEOL], modes[6][termios.VEOF] = _INTERRUPT, b"\x04"
    termios.tcsetattr(fd, termios.TCSANOW, modes)
    try:
        yield
    finally:
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
        with suppress(termios.error):
            termios.tcflush(fd, termios.TCIFLUSH)  # a half-typed answer must not reach the command
            termios.tcsetattr(fd, termios.TCSANOW, saved)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


async def _write(fd: int, text: str) -> None:
    rest = memoryview(text.encode(os.device_encoding(fd) or "ascii", "backslashreplace"))
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            await anyio.wait_writable(fd)


async def _read_line(fd: int) -> str | None:
    """Read one line. Returns None after Ctrl-C or the end of input."""
    while True:
        await anyio.wait_readable(fd)
        with suppress(BlockingIOError):
            line = os.read(fd, 4096)
            if line.endswith(b"\n"):
                return line.decode(errors="replace").strip()
            await _write(fd, "\n")
            return None


async def _page(fd: int, lines: list[str], columns: int, rows: int) -> bool:
    """Show the lines a screenful at a time. Returns False after Ctrl-C or the end of input."""
    pieces = []
    for line in lines:
        step = max(columns // (1 if line.isascii() else 2), 1)
        pieces += [line[start : start + step] for start in range(0, len(line) or 1, step)]
    height = max(rows - 1, 1)
    for start in range(0, len(pieces), height):
        await _write(fd, "\n".join([*pieces[start : start + height], "Enter goes on: "]))
        if await _read_line(fd) is None:
            return False
    return True


class _Keyboard:
    """There is one terminal, so all questions share this."""

    stale_until = -math.inf
    """Until then, keys may be meant for a question that has gone."""


def _is_half_typed(fd: int) -> bool:
    modes = termios.tcgetattr(fd)
    modes[3] &= ~termios.ICANON  # Linux counts an unfinished line only outside of line mode.
    termios.tcsetattr(fd, termios.TCSANOW, modes)
    return any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))


async def _take_away(fd: int, why: str, own_screen: bool, deadline: float) -> None:
    """An answer that is being typed must reach neither the command nor the next question."""
    _Keyboard.stale_until = time.monotonic() + _LINGER
    deadline = min(deadline, anyio.current_time() + _LINGER)
    with anyio.CancelScope(deadline=deadline, shield=True), suppress(OSError, termios.error):
        await _write(fd, f"\nexecbroker: {why}\n")
        if own_screen or _is_half_typed(fd):
            await anyio.sleep_forever()


async def _converse(fd: int, prompt: Prompt, own_screen: bool) -> Answer | None:
    size = os.get_terminal_size(fd)
    columns, rows = size.columns or 80, size.lines or 24
    screen = prompt.screen(columns, rows)
    await _write(fd, screen)
    await anyio.sleep(max(_SETTLE, _Keyboard.stale_until - time.monotonic()))
    termios.tcflush(fd, termios.TCIFLUSH)
    while True:
        await _write(fd, "Answer, then Enter: ")
        if (line := await _read_line(fd)) is None:
            return None
        word, _, note = line.partition(" ")
        if word.lower() in ("n", "no", "deny"):
            return Answer("deny", note.strip())
        if answer := prompt.keys().get(line.lower()):
            return answer
        if line.lower() == "v":
            lines = list(map(printable, prompt.text.split("\n")))
            if not own_screen:
                await _write(fd, "\n".join([*lines, ""]))
            elif not await _page(fd, lines, columns, rows):  # That screen cannot scroll back.
                return None
            await _write(fd, f"\n{screen}")
        else:
            await _write(fd, "That is none of the keys in brackets.\n")


async def ask(
    prompt: Prompt,
    *,
    recoloured: bool = False,
    own_screen: bool = False,
    is_answered: Callable[[], bool] = lambda: False,
) -> Answer | None:
    """Ask on the terminal. Returns None after Ctrl-C or the end of input.

    The colour palette is reset only if `recoloured` is true, because a reset may undo the user's
    theme. `own_screen` says that the caller has lent the whole screen, and will erase it. If this
    is cancelled, `is_answered` says whether an answer has come by another way.
    """
    escapes = os.environ.get("TERM") != "dumb"
    # If the command turned on the kitty keyboard protocol, suspend it so that keys arrive as text.
    reset = _PLAIN + (_ON_TOP if own_screen else _BELOW) + _PALETTE * recoloured + "\x1b[>0u"
    before = reset + "\a" if escapes else "\a\n"
    after = "\x1b[<u" * escapes
    timeout = anyio.current_effective_deadline()
    try:
        with open_terminal() as fd, _line_mode(fd):
            try:
                await _write(fd, before)
                return await _converse(fd, prompt, own_screen)
            except anyio.get_cancelled_exc_class():
                if is_answered():  # That answer must not be made late.
                    await _take_away(fd, _ANSWERED, own_screen, timeout - 1)
                else:
                    await _take_away(fd, _WITHDRAWN, own_screen, math.inf)
                raise
            finally:
                with anyio.move_on_after(1, shield=True), suppress(OSError):
                    await _write(fd, after)
    except (OSError, termios.error) as error:
        raise BrokerError(f"the terminal failed: {error.args[-1]}") from None
