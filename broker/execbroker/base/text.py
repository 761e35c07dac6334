"""Showing text that came from the sandbox, so that it stays text."""

from __future__ import annotations

import os
import select
import shlex
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress

_NAMED = {"\n": "\\n", "\r": "\\r", "\t": "\\t", "\x1b": "\\e"}


def _escape(char: str) -> str:
    if char.isprintable():
        return char
    code = ord(char)
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:  # the latter: a byte that is not UTF-8
        return _NAMED.get(char, f"\\x{code & 0xFF:02x}")
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def printable(text: str) -> str:
    """One line with no control, formatting or undecodable character left in it."""
    return text if text.isprintable() else "".join(map(_escape, text))


def quote(word: str) -> str:
    """A word as bash would read it back, in `$'…'` if it holds anything unprintable."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def pasteable(word: str) -> str:
    """Like `quote`, for a command that is shown between backticks and pasted into any shell.

    A backtick would end the command early, and fish reads a backslash between single quotes.
    """
    if word.isprintable() and "`" not in word and "\\" not in word:
        return shlex.quote(word)
    # Bytes mean the same in every locale.
    spelled = (
        c if c.isalnum() or c in " /._-" else "".join(f"\\x{b:02x}" for b in os.fsencode(c))
        for c in word
    )
    return f"$'{''.join(spelled)}'"


def ask_to_run(command: str) -> str:
    return f"ask the user to run `{command}` outside the sandbox"


def command_line(argv: Iterable[str]) -> str:
    """Arguments on one line, with their boundaries plain to see."""
    return " ".join(map(quote, argv))


def own_line(message: str) -> bytes:
    return f"execbroker: {message}\n".encode(sys.getfilesystemencoding(), "backslashreplace")


def say(message: str) -> None:
    """Write a message from execbroker itself to stderr."""
    with suppress(OSError):
        os.write(2, own_line(message))


def say_without_waiting(message: str) -> None:
    """Like `say`, for use on an event loop. If stderr is full, a thread waits for room."""
    with suppress(OSError):
        if select.select([], [2], [], 0)[1]:
            say(message)
        else:
            threading.Thread(target=say, args=[message], daemon=True).start()


def cells(text: str) -> int:
    """How many columns printable text takes on a terminal."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # Its tables are slow to load.

    return wcswidth(text)
