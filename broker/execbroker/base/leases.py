"""Asking the kernel whether a file is in use, by taking a lease on it for a moment."""

from __future__ import annotations

import errno
import fcntl
import signal


def is_held(fd: int, *, readers: bool = False) -> bool | None:
    """Whether the file is open or mapped for writing, or with `readers` at all, apart from `fd`.

    None if the kernel will not say.
    """
    try:
        # An open in the next moment sends a signal, and SIGIO would end this process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK if readers else fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN or None
    return False
