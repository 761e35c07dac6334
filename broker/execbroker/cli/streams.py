"""`run`'s standard streams: passed through, with an eye on the end of stderr for the hint."""

from __future__ import annotations

import os
import select
import stat
import threading
from contextlib import suppress
from typing import Self

from ..runtime.hints import TAIL
from .relay import Relay
from .tty import streams_on_terminal


def write_fully(fd: int, data: bytes) -> None:
    """Whoever shares `fd` may have made it non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


class Streams:
    """A file is handed over as it is, and read afterwards. A pipe is relayed through another, and
    a terminal through a pty."""

    def __init__(self) -> None:
        self.fds: dict[int, int] = {}
        self.terminal: Relay | None = None
        self._tail = b""
        self._start: int | None = None
        self._relayed: int | None = None
        self._relay: threading.Thread | None = None

    def __enter__(self) -> Self:
        for fd in (0, 1, 2):
            try:
                os.fstat(fd)
                self.fds[fd] = fd
            except OSError:
                os.open(os.devnull, os.O_RDWR)  # closed for the command, and not the log's number
        if numbers := streams_on_terminal():
            self.terminal = Relay(numbers)
            self.fds = {fd: fd for fd in self.fds if fd not in numbers}
        if 2 in self.fds:
            status = os.fstat(2)
            if stat.S_ISREG(status.st_mode):
                self._start = status.st_size
            elif stat.S_ISFIFO(status.st_mode):
                self._start_relay()
        return self

    def _start_relay(self) -> None:
        source, self._relayed = os.pipe()
        self.fds[2] = self._relayed
        if 1 in self.fds and os.path.sameopenfile(1, 2):
            self.fds[1] = self._relayed  # one pipe, so that their order holds
        self._relay = threading.Thread(target=self._copy, args=[source], daemon=True)
        self._relay.start()

    def _copy(self, source: int) -> None:
        # If stderr fails, closing the pipe passes that on to the command.
        with open(source, "rb", buffering=0) as pipe, suppress(OSError):
            while data := pipe.read(1 << 16):
                self._tail = (self._tail + data)[-TAIL:]
                write_fully(2, data)

    def handed_over(self) -> None:
        if self._relayed is not None:
            os.close(self._relayed)
            self._relayed = None

    def __exit__(self, *_: object) -> None:
        self.handed_over()
        if self.terminal is not None:
            self.terminal.close()
        if self._relay is not None:
            self._relay.join()

    def errors(self) -> bytes:
        """The end of what the command wrote to stderr, as far as that can be seen."""
        if self._start is not None:
            with suppress(OSError), open("/dev/stderr", "rb") as file:
                file.seek(max(self._start, os.fstat(2).st_size - TAIL))
                return file.read(TAIL)
        if self.terminal is not None and 2 not in self.fds:
            return self.terminal.tail
        return self._tail
