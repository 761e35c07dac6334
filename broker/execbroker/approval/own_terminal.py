"""This process's controlling terminal, on which questions are asked."""

from __future__ import annotations

import fcntl
import os
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..errors import BrokerError


@contextmanager
def open_terminal() -> Iterator[int]:
    try:
        fd = os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
    except OSError as error:
        raise BrokerError(f"there is no terminal to ask on: {error.strerror}") from None
    try:
        yield fd
    finally:
        os.close(fd)


def has_terminal() -> bool:
    with suppress(BrokerError), open_terminal():
        return True
    return False


def ring() -> None:
    """Ring the terminal's bell, if there is a terminal."""
    with suppress(BrokerError, OSError), open_terminal() as fd:
        os.write(fd, b"\a")


def unread_lines() -> bytes:
    """A value that changes when a line is typed that nobody reads. No terminal sends one itself."""
    with suppress(BrokerError, OSError, termios.error), open_terminal() as fd:
        if os.tcgetpgrp(fd) == os.getpgrp() and termios.tcgetattr(fd)[3] & termios.ICANON:
            return fcntl.ioctl(fd, termios.FIONREAD, bytes(4))
    return bytes(4)


def in_foreground() -> bool:
    with open_terminal() as fd:
        return os.tcgetpgrp(fd) == os.getpgrp()
