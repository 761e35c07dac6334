"""One port of the machine's loopback, and the sockets in a sandbox for which it is held."""

from __future__ import annotations

import errno
import os
import socket
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ..base.tasks import Starter
from ..wire.budget import Budget, OverLimit, Share
from .accepting import Listener

_LOOPBACK = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_MOST_HOLDERS = 8


class MachinePort:
    """Binds both addresses of `localhost`, since a browser may try either. Raises `OSError`."""

    def __init__(self, number: int, budget: Budget) -> None:
        self._sockets: list[socket.socket] = []
        self._listeners: list[Listener] = []
        self._holders: dict[int, tuple[int, str]] = {}  # by inode: a handle and an address
        self._share = Share(budget, len(_LOOPBACK), 0)
        try:
            for family, address in _LOOPBACK:
                try:
                    self._sockets.append(_bound(family, address, number))
                except OSError as error:
                    if family != socket.AF_INET6 or error.errno not in _NO_IPV6:
                        raise
        except BaseException:
            self.close()
            raise

    @property
    def listens(self) -> bool:
        return bool(self._listeners)

    def listen(self, take: Callable[[socket.socket], None], start: Starter) -> None:
        """Raises `OSError` if another socket shared the port, and has begun to listen first."""
        for sock in self._sockets:
            sock.listen()
        while self._sockets:
            self._listeners.append(Listener(self._sockets.pop(), None, 0, take, start))

    def add_holder(self, inode: int, handle: int, address: str) -> bool:
        """Follow a socket by a copy of an O_PATH descriptor. False if that cannot be done."""
        if inode not in self._holders and len(self._holders) < _MOST_HOLDERS:
            with suppress(OSError, OverLimit):
                if stat.S_ISSOCK(os.fstat(handle).st_mode) and _is_open(handle):
                    self._share.resize(len(_LOOPBACK) + len(self._holders) + 1, 0)
                    self._holders[inode] = os.dup(handle), address
        return inode in self._holders

    def drop_holder(self, inode: int) -> None:
        if holder := self._holders.pop(inode, None):
            os.close(holder[0])

    def addresses(self) -> list[str]:
        """Those of the holders that are still open."""
        for inode in [inode for inode, (fd, _) in self._holders.items() if not _is_open(fd)]:
            self.drop_holder(inode)
        return [address for _, address in self._holders.values()]

    def close(self) -> None:
        for sock in self._sockets:
            sock.close()
        for listener in self._listeners:
            listener.close()
        for inode in list(self._holders):
            self.drop_holder(inode)
        self._share.release()


def _bound(family: int, address: str, port: int) -> socket.socket:
    """Without SO_REUSEADDR, nobody else can bind the port from now on. With it, connections that
    linger from an earlier server are no obstacle, and the first to listen wins."""
    with ExitStack() as undo:
        sock = undo.enter_context(socket.socket(family))
        try:
            sock.bind((address, port))
        except OSError:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((address, port))
        undo.pop_all()
    return sock


def _is_open(handle: int) -> bool:
    """Linux refuses to set the owner of a socket that has closed: see its `sockfs_setattr`.

    Its tables would not do, as they are slow to read and leave out a socket that is only bound.
    """
    try:
        os.chown(f"/proc/self/fd/{handle}", os.fstat(handle).st_uid, -1)
    except OSError:
        return False
    return True
