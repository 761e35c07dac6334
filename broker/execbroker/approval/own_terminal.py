"""This process's controlling terminal, on which questions are asked."""

from __future__ import annotations

import os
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


def in_foreground() -> bool:
    with open_terminal() as fd:
        return os.tcgetpgrp(fd) == os.getpgrp()
