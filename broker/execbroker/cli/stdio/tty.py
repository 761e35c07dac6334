"""The user's terminal. It is put in raw mode, and restored however this process ends."""

from __future__ import annotations

import errno
import marshal
import os
import re
import signal
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

Modes = list[Any]
_INPUT, _OUTPUT, LOCAL, CHARACTERS = 0, 1, 3, 6
_NEWLINES = termios.OPOST | termios.ONLCR
# This matches any OSC escape sequence except those for titles, folders, links and prompt marks. It
# allows control characters inside the sequence, because terminals skip them.
_RECOLOURING = rb"\x1b[\x00-\x1a\x1c-\x1f\x7f]*(?:\](?!(?:[01278]|133);)|\Z)|\xc2\x9d"


@contextmanager
def _unstoppable() -> Iterator[None]:
    """Block SIGTTIN and SIGTTOU, so that a call on the terminal cannot stop this process."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN, signal.SIGTTOU})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_controlling(fd: int) -> bool:
    try:
        os.tcgetpgrp(fd)
    except OSError:
        return False
    return True


def streams_on_terminal() -> list[int]:
    """The standard streams that are on the controlling terminal.

    If none is, those that are on the same terminal as the first stream that has one.
    """
    found = [fd for fd in (0, 1, 2) if os.isatty(fd)]
    controlling = [fd for fd in found if _is_controlling(fd)]
    return controlling or [fd for fd in found if os.path.sameopenfile(fd, found[0])]


def may_recolour(output: bytes) -> bool:
    """Whether the output may change the palette. A sequence that is cut off at the end counts."""
    return (b"\x1b" in output or b"\x9d" in output) and re.search(_RECOLOURING, output) is not None


def _raw(modes: Modes) -> Modes:
    """Raw input modes. The output modes are kept, since other processes may be writing too."""
    raw: Modes = [*modes[:CHARACTERS], list(modes[CHARACTERS])]
    raw[_INPUT] &= ~(termios.BRKINT | termios.ISTRIP | termios.IXON | termios.PARMRK)
    raw[_INPUT] &= ~(termios.ICRNL | termios.IGNCR | termios.INLCR)
    raw[LOCAL] &= ~(termios.ECHO | termios.ECHONL | termios.ICANON | termios.ISIG | termios.IEXTEN)
    raw[CHARACTERS][termios.VMIN], raw[CHARACTERS][termios.VTIME] = 1, 0
    return raw


def _watch(terminal: int, news: int) -> NoReturn:
    """Run in a forked child: wait for the parent to end, then restore the last modes it saved."""
    try:
        os.setsid()  # out of reach of job control, and of a signal to the group
        low, high = sorted((terminal, news))
        for first, last in ((0, low), (low + 1, high), (high + 1, os.sysconf("SC_OPEN_MAX"))):
            os.closerange(first, last)
        saved = None
        with open(news, "rb") as pipe, suppress(EOFError):
            while True:
                saved = marshal.load(pipe)
        # The user's shell may have been quicker, and have set its line editor's modes.
        if saved and termios.tcgetattr(terminal)[LOCAL] == _raw(saved)[LOCAL]:
            termios.tcsetattr(terminal, termios.TCSANOW, saved)
    finally:
        os._exit(0)


class Tty:
    """The user's terminal. This forks a watcher process, so create it before any thread starts."""

    def __init__(self, stream: int) -> None:
        self.controlling = _is_controlling(stream)
        try:  # open it again, since O_NONBLOCK on the stream would also affect the user's shell
            name = "/dev/tty" if self.controlling else os.ttyname(stream)
            self.fd = os.open(name, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        except OSError:
            self.fd = os.dup(stream)
        self._saved: Modes | None = None
        news, self._news = os.pipe()
        self._watcher = os.fork()
        if self._watcher == 0:
            _watch(self.fd, news)
        os.close(news)

    def close(self) -> None:
        self.release()
        os.close(self._news)
        with suppress(ChildProcessError):  # SIGCHLD was inherited as ignored
            os.waitpid(self._watcher, 0)
        os.close(self.fd)

    @property
    def taken(self) -> bool:
        return self._saved is not None

    def in_foreground(self) -> bool:
        try:
            return not self.controlling or os.tcgetpgrp(self.fd) == os.getpgrp()
        except OSError:
            return False

    def _set(self, modes: Modes) -> None:
        with _unstoppable(), suppress(termios.error):
            if self.in_foreground():
                termios.tcsetattr(self.fd, termios.TCSANOW, modes)

    def _remember(self, modes: Modes | None) -> None:
        self._saved = modes
        with suppress(OSError):
            os.write(self._news, marshal.dumps(modes))

    def take(self) -> None:
        with suppress(termios.error):
            modes = self._saved or termios.tcgetattr(self.fd)
            self._remember(modes)
            self._set(_raw(modes))

    def release(self) -> None:
        if self._saved is not None:
            self._set(self._saved)
            self._remember(None)

    def read(self) -> bytes:
        """The keys that are waiting, if any. Raises `OSError` after a hang-up."""
        try:
            with _unstoppable():
                if keys := os.read(self.fd, 4096):
                    return keys
        except BlockingIOError:
            return b""
        except OSError:
            os.tcgetpgrp(self.fd)  # fails after a hang-up; else we are in the background
            self.release()
            return b""
        raise OSError(errno.EIO, "the terminal has hung up")

    def write(self, data: bytes) -> bytes:
        """Write a pty's output, whose newlines are already CRLF. Returns what was not written."""
        try:
            modes = termios.tcgetattr(self.fd)
        except termios.error as error:
            raise OSError(*error.args) from None
        if modes[_OUTPUT] & _NEWLINES != _NEWLINES:
            return data[self._write(data) :]
        if self.taken and data.count(b"\n") != data.count(b"\r\n"):  # from a raw-mode program
            self._set([modes[_INPUT], modes[_OUTPUT] & ~termios.OPOST, *modes[_OUTPUT + 1 :]])
            try:
                return data[self._write(data) :]
            finally:
                self._set(modes)
        plain = data.replace(b"\r\n", b"\n")
        return plain[self._write(plain) :].replace(b"\n", b"\r\n")

    def _write(self, data: bytes) -> int:
        with _unstoppable(), suppress(BlockingIOError):
            return os.write(self.fd, data)
        return 0
