"""Relaying between the user's terminal and the command's own pty.

Keystrokes cannot be put back once they are read, and another process in the pipeline may want them.
So unless the command clearly has the terminal to itself, it starts in the background of its pty. It
gets the keyboard when it stops with SIGTTIN or SIGTTOU. csrc/standin/terminal.c does the same for
an escalated command.
"""

from __future__ import annotations

import fcntl
import math
import os
import select
import signal
import struct
import termios
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from io import FileIO
from typing import NoReturn

import anyio

from ...base.ending import Ending
from ...base.tasks import race
from ...keeper.job import Job
from ...runtime.launch import Pty
from ...sandbox.hints import TAIL
from .keys import Keys
from .screen import Screen
from .tty import CHARACTERS, LOCAL, Tty, may_recolour

_FOREGROUND_POLL = 0.1  # seconds; `fg` sends no signal to a job that is running
_LAST_CHUNKS = 64  # bounds a drain, since something in the background may never stop writing
_CHUNK = 1 << 16
_LONGEST_BACKLOG = 32 << 20
_REDRAW_PATIENCE = 3.0  # seconds for which a program may ignore a change of size
_REDRAW = 0.5  # seconds; some programs wait for the size to settle before they draw
_KEYS = {signal.SIGINT: termios.VINTR, signal.SIGQUIT: termios.VQUIT, signal.SIGTSTP: termios.VSUSP}


class Relay:
    """Relays the standard streams `numbers`, which are all on one terminal."""

    SIGNALS = (signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT)
    """The signals that must be passed to `on_signal`."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.tail = b""
        self.recoloured = False
        self.keys = Keys()
        self._numbers = numbers
        self._tty = Tty(numbers[0])
        self._master: FileIO | None = None
        self._job: Job | None = None
        self._wanted = False  # the command is in the foreground of its pty
        self._keys = self._output = b""  # read, and not yet written
        self._typed: set[int] = set()  # the signals that the latest keys stand for
        self._received: set[int] = set()
        self._continues = 0
        self._timed = False
        self._pauses = 0
        self._put_off: tuple[int, int] | None = None  # a stop that came during a pause
        self._dry = False
        self._turn: anyio.CancelScope | None = None
        self._screen = Screen()
        self._lent = False  # a question has the whole screen
        self._backlog = bytearray()  # what the command wrote meanwhile
        self._narrow_until = math.inf

    def pty(self) -> Pty:
        self._wanted = {0, 1} <= set(self._numbers) and self._tty.in_foreground()
        return Pty(self._numbers, self._wanted, self._begin)

    def _begin(self, master: FileIO) -> None:
        self._master = master
        self._copy_modes()
        self._resize()
        self._settle()

    def follow(self, job: Job, timed: bool) -> None:
        self._job, self._timed = job, timed
        job.on_stop = self._on_stop

    def close(self) -> None:
        """Show the remaining output, and restore the terminal's modes."""
        try:
            self.drain()
        finally:
            self._close_master()
            self._tty.close()

    def reset_screen(self) -> None:
        """In the background this does nothing, since another program may have the screen."""
        if self._tty.in_foreground() and os.environ.get("TERM") != "dumb":
            self._write_all(self._screen.undo())

    def _close_master(self) -> None:
        if self._master is not None:
            self._master.close()
            self._master = None

    @property
    def draws(self) -> bool:
        """Whether the command manages the screen itself, so that other text would spoil it."""
        if self._master is not None and self._tty.taken:
            with suppress(termios.error):
                by_lines = termios.tcgetattr(self._master)[LOCAL] & termios.ICANON
                return self._screen.alternate or not by_lines
        return self._lent

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[bool]:
        """Stop relaying and restore the user's terminal modes, so that a question can be asked.

        Yields whether the question has a screen of its own, which is erased afterwards.
        """
        self.drain()
        escapes = os.environ.get("TERM") != "dumb"
        self._lent = escapes and self.draws
        self._pauses += 1
        if escapes:
            self._write_all(self._screen.suspend(self._lent))
        self._tty.release()
        self._settle()
        try:
            yield self._lent
        finally:
            self._pauses -= 1
            if self._lent and self._screen.alternate:
                # Programs draw everything again only for a real change of size, so the command
                # gets one column less until it has done that.
                self._narrow_until = time.monotonic() + _REDRAW_PATIENCE
            self._settle()
            if escapes:
                self._write_all(self._screen.resume(self._lent))
            self._lent = False
            stop, self._put_off = self._put_off, None
            if stop is not None:
                self._on_stop(*stop)

    # Keeping the two terminals alike.

    def _copy_modes(self) -> None:
        if self._master is not None:
            with suppress(termios.error):
                termios.tcsetattr(self._master, termios.TCSANOW, termios.tcgetattr(self._tty.fd))

    def _resize(self) -> None:
        if self._master is not None:
            with suppress(OSError):  # copy the whole struct, which includes the size in pixels
                size = fcntl.ioctl(self._tty.fd, termios.TIOCGWINSZ, bytes(8))
                rows, columns, *pixels = struct.unpack("4H", size)
                columns -= columns > 1 and self._narrow_until < math.inf
                size = struct.pack("4H", rows, columns, *pixels)
                fcntl.ioctl(self._master, termios.TIOCSWINSZ, size)

    def _settle(self) -> None:
        """Make the terminal raw if the command should have the keyboard now, and wake `run`."""
        if self._wanted and self._master and not self._pauses and self._tty.in_foreground():
            self._tty.take()
            self._resize()
        if self._turn is not None:
            self._turn.cancel()

    # Moving bytes.

    async def run(self) -> NoReturn:
        with suppress(OSError):
            while True:
                self._move()
                with anyio.move_on_after(self._narrow_until - time.monotonic()) as self._turn:
                    await self._wait()
                if time.monotonic() >= self._narrow_until:
                    self._narrow_until = math.inf
                    self._resize()
        self._close_master()  # the user's terminal has hung up
        self._signal(signal.SIGHUP)
        await anyio.sleep_forever()
        raise AssertionError

    async def _wait(self) -> None:
        master, outer = self._master, self._tty.fd
        unwritten = bool(self._output or self._backlog)
        if master is not None and self._keeps_backlog():
            await anyio.wait_readable(master)
            return
        if master is None or self._pauses or (self._dry and not unwritten):
            await anyio.sleep_forever()
            return
        waits = [lambda: anyio.wait_writable(outer) if unwritten else anyio.wait_readable(master)]
        if self._keys:
            waits.append(lambda: anyio.wait_writable(master))
        elif self._tty.taken:
            waits.append(lambda: anyio.wait_readable(outer))
        polling = self._wanted and not self._tty.taken
        with anyio.move_on_after(_FOREGROUND_POLL if polling else None):
            await race(*waits)
        if polling:
            self._settle()

    def _keeps_backlog(self) -> bool:
        """An agent that was blocked in a write would wake to find its timeout long past, and would
        then kill the command that has just been approved."""
        return self._lent and not self._dry and len(self._backlog) < _LONGEST_BACKLOG

    def _move(self) -> None:
        if self._keeps_backlog():
            self._backlog += self._read()
        if self._master is None or self._pauses:
            return
        if self._tty.taken and not self._keys and select.select([self._tty.fd], [], [], 0)[0]:
            self._keys = self._tty.read()
            self.keys.follow(self._keys)
            self._note_signal_keys()
        if self._keys:
            with suppress(OSError):
                self._keys = self._keys[self._master.write(self._keys) or 0 :]
        for _ in range(_LAST_CHUNKS):
            if not self._show() or self._output:
                break

    def _note_signal_keys(self) -> None:
        if self._keys:
            # Use the control characters of the user's terminal. The sandbox can change those of the
            # pty, and could then choose which keys signal our process group.
            with suppress(termios.error):
                special = termios.tcgetattr(self._tty.fd)[CHARACTERS]
                self._typed = {n for n, key in _KEYS.items() if special[key] in self._keys}

    def _read(self) -> bytes:
        if self._master is None:
            return b""
        try:
            output = self._master.read(_CHUNK) or b""
        except OSError:  # EIO: every holder of the slave is gone
            self._dry = True  # not closed here, since `run` may be waiting on it
            return b""
        if output.endswith(b"\r"):  # a read may end inside a line's ending
            with suppress(OSError):
                output += self._master.read(1) or b""
        return output

    def _show(self) -> bool:
        """Returns whether there was anything to show."""
        if not self._output:
            if self._backlog:
                self._output = bytes(self._backlog[:_CHUNK])
                del self._backlog[:_CHUNK]
            else:
                self._output = self._read()
                if self._output and self._narrow_until < math.inf:
                    self._narrow_until = min(self._narrow_until, time.monotonic() + _REDRAW)
            self._screen.follow(self._output)
            self.tail = (self.tail + self._output)[-TAIL:]
            self.recoloured = self.recoloured or may_recolour(self._output)
        if not self._output:
            return False
        self._output = self._tty.write(self._output)
        return True

    def drain(self) -> None:
        with suppress(OSError):
            for _ in range(_LAST_CHUNKS):
                if self._pauses or not self._show():
                    return
                while self._output or self._backlog:
                    select.select([], [self._tty.fd], [])
                    self._show()

    def _write_all(self, data: bytes) -> None:
        with suppress(OSError):
            while data := self._tty.write(data):
                select.select([], [self._tty.fd], [])

    # Signals and job control.

    def _signal(self, number: int) -> None:
        if self._job is not None:
            self._continues += number == signal.SIGCONT
            self._job.signal(number, True)

    def on_signal(self, number: int) -> None:
        """Pass on a signal that this process got."""
        self._received.add(number)
        if number == signal.SIGCONT:
            self._settle()  # after a SIGSTOP, the user's shell has put its own modes back
            return
        if number == signal.SIGWINCH:
            self._screen.margins = b""  # as the terminal does
            self._resize()
            if self._wanted:
                return  # the pty sends its own
        self._signal(number)

    def _on_stop(self, number: int, continues_seen: int) -> None:
        if continues_seen != self._continues:
            return  # a SIGCONT is already on its way
        # A stop now would hand the terminal to the user's shell in the middle of a question.
        if self._pauses:
            self._put_off = number, continues_seen
            return
        for_keys = number in (signal.SIGTTIN, signal.SIGTTOU) and not self._wanted
        typed = signal.SIGTSTP in self._typed
        if for_keys:
            if not self._tty.in_foreground():
                self._stop(number, whole_group=True)
            if self._tty.in_foreground():
                self._give_keys()
        elif typed or signal.SIGTSTP in self._received or not self._timed:
            # Under a timeout, this process stops only at the user's request. Otherwise a command
            # could stop itself to suspend its own timeout.
            self._stop(number, whole_group=typed)
        self._settle()
        self._signal(signal.SIGCONT)

    def _give_keys(self) -> None:
        assert self._job is not None
        self._copy_modes()  # the modes at start-up may have been those of a line editor
        self._wanted = True
        self._job.bring_to_foreground()

    def _stop(self, number: int, whole_group: bool) -> None:
        """Stop this process as the command stopped. Returns when this process is continued."""
        self.drain()
        self._tty.release()
        self._typed.clear()
        self._received.discard(signal.SIGTSTP)
        if number == signal.SIGSTOP:
            number = signal.SIGTSTP  # which the kernel discards if no shell is there to resume us
        handler = signal.signal(number, signal.SIG_DFL)
        os.kill(0 if whole_group and self._tty.controlling else os.getpid(), number)
        signal.signal(number, handler)
        self._resize()

    def end_likewise(self) -> None:
        """If Ctrl-C ended the command, end this process the same way. Call this after `close`.

        A shell script stops on Ctrl-C only if it gets SIGINT itself and its child dies of SIGINT.
        """
        ending = (self._job and self._job.ending) or Ending()
        number = ending.status - 128
        if number not in (signal.SIGINT, signal.SIGQUIT):
            return
        if number in self._typed and self._tty.controlling:
            handler = signal.signal(number, signal.SIG_IGN)
            os.kill(0, number)  # the terminal was raw, so it sent no signal itself
            signal.signal(number, handler)
        if ending.signal == signal.SIGINT and number in self._typed | self._received:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
