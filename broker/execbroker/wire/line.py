"""A line: one stream socket that carries frames between the broker and a native program."""

from __future__ import annotations

import array
import errno
import fcntl
import os
import socket
import termios
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn, Self

import anyio

from ..base.tasks import Starter, whenever_readable
from . import protocol
from .budget import Budget, OverLimit, Share, require_reserve
from .protocol import Frame, Kind, ProtocolError

_CONTROL_SIZE = socket.CMSG_SPACE(protocol.MAX_FDS * 4)
_CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)
# This flag is passed on every call, since a peer with a copy of the socket can make it blocking.
_NO_WAIT = int(socket.MSG_DONTWAIT)
_SENDING = int(socket.MSG_NOSIGNAL) | _NO_WAIT
_PIDFD = (socket.SOL_SOCKET, 4)  # SCM_PIDFD, which such a peer can also turn on
_CUT_SHORT = int(socket.MSG_CTRUNC)
_MAX_BACKLOG = 65536  # frames; only a peer that never reads gets there
_MAX_WRAPPER_BACKLOG = 256
_CROWDED_PAUSE = 0.01  # seconds
_CROWDED_TRIES = 1000

Takers = Mapping[Kind, Callable[[Frame], object]]


class LineClosed(Exception):
    """The peer has hung up."""


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def receive_with_fds(sock: socket.socket, size: int) -> tuple[bytes, Sequence[int], bool]:
    """One `recvmsg`: its bytes, its descriptors, and whether any descriptor was lost."""
    data, control, flags, _ = sock.recvmsg(size, _CONTROL_SIZE, _CLOEXEC | _NO_WAIT)
    fds: list[int] = []
    for level, kind, payload in control:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds += array.array("i", payload)
        elif (level, kind) == _PIDFD:
            close_all(fd for fd in array.array("i", payload) if fd >= 0)  # else an errno
    return data, fds, bool(flags & _CUT_SHORT)


def _send_some(sock: socket.socket, data: bytes, fds: Sequence[int]) -> int:
    """Send without waiting. Returns the number of bytes sent, which is 0 if there is no room."""
    try:
        if not fds:
            return sock.send(data, _SENDING)
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
        return sock.sendmsg([data], [rights], _SENDING)
    except BlockingIOError:
        return 0
    except OSError as error:
        # Linux limits the descriptors in flight per user, so other processes may be the cause.
        if error.errno == errno.ETOOMANYREFS:
            return 0
        raise


class Line:
    """A connection that owns its socket.

    One task reads and closes it. Any task may send or hang up.
    """

    def __init__(self, sock: socket.socket, start: Starter) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._start = start
        self._streak = 0
        self._decoder = protocol.Decoder()
        self._backlog: deque[tuple[bytes, list[int]]] = deque()
        self._share: Share | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def charge(self, budget: Budget) -> None:
        """Count this line and its unfinished frame against `budget` until the line closes.

        From then on, a read may raise `OverLimit`.
        """
        if self._share is None:
            require_reserve(self.socket.fileno())
            self._share = Share(budget, 1 + len(self._decoder.fds), self._decoder.size)

    def _settle(self) -> None:
        if self._share is not None:
            self._share.resize(1 + len(self._decoder.fds), self._decoder.size)

    def poll(self, *kinds: Kind) -> Frame | None:
        """The next frame, or None if it has not arrived yet.

        It must be one of `kinds`. The caller owns its descriptors.
        """
        while (frame := self._decoder.next()) is None:
            try:
                data, fds, lost = receive_with_fds(self.socket, 65536)
            except BlockingIOError:
                self._settle()
                return None
            except OSError as error:
                raise LineClosed from error
            self._decoder.feed(data, fds)
            if lost:
                raise ProtocolError("more descriptors than the broker can take")
            if not data:
                self._decoder.end()
                raise LineClosed
        try:
            self._settle()
        except OverLimit:
            close_all(frame.fds)
            raise
        return self._accept(frame, kinds)

    @staticmethod
    def _accept(frame: Frame | None, kinds: Sequence[Kind]) -> Frame | None:
        if frame is None or (frame.kind in kinds and protocol.well_formed(frame)):
            return frame
        close_all(frame.fds)
        fault = "a malformed" if frame.kind in kinds else "an unexpected"
        raise ProtocolError(f"{fault} {frame.kind.name} frame")

    async def receive(self, *kinds: Kind) -> Frame:
        self._streak += 1
        if self._streak % 16 == 0:  # a peer that floods must not starve the others
            await anyio.lowlevel.checkpoint()
        while (frame := self.poll(*kinds)) is None:
            await anyio.wait_readable(self.socket)
        return frame

    async def pump(self, takers: Takers) -> NoReturn:
        """Hand every frame to the function for its kind, until the line closes or faults."""
        kinds = tuple(takers)

        def take_ready() -> None:
            frame = self.poll(*kinds)
            while frame is not None:
                takers[frame.kind](frame)
                frame = self._accept(self._decoder.next(), kinds)

        take_ready()
        await whenever_readable(self.socket, take_ready)

    def send(
        self,
        kind: Kind,
        numbers: Sequence[int] = (),
        strings: Sequence[str] = (),
        fds: Sequence[int] = (),
    ) -> None:
        """Send a frame without waiting, so that two ends that both write cannot deadlock.

        The caller keeps ownership of `fds`. If the frame cannot be delivered, the line is shut
        down, and its reader finds that out.
        """
        data = protocol.encode(kind, numbers, strings, len(fds))
        try:
            sent = 0 if self._backlog else _send_some(self.socket, data, fds)
            if sent < len(data):
                self._postpone(data[sent:], () if sent else fds)
        except OSError:
            self.hang_up()

    def _postpone(self, data: bytes, fds: Sequence[int]) -> None:
        if len(self._backlog) >= (_MAX_WRAPPER_BACKLOG if self._share else _MAX_BACKLOG):
            raise BrokenPipeError
        copies: list[int] = []
        self._backlog.append((data, copies))
        if len(self._backlog) == 1:
            self._start(self._flush)
        copies.extend(os.dup(fd) for fd in fds)

    async def _flush(self) -> None:
        try:
            with self.socket.dup() as sock:  # the reader may close the original meanwhile
                tries = 0
                while self._backlog:
                    if tries > _CROWDED_TRIES:
                        raise BrokenPipeError
                    # The socket was writable but took nothing, and no event says when it will.
                    if tries:
                        await anyio.sleep(_CROWDED_PAUSE)
                    await anyio.wait_writable(sock)
                    tries += 1
                    while self._backlog and (sent := _send_some(sock, *self._backlog[0])):
                        tries = 0
                        data, fds = self._backlog.popleft()
                        close_all(fds)
                        if sent < len(data):
                            self._backlog.appendleft((data[sent:], []))
        except OSError:
            self.hang_up()

    @property
    def has_unread(self) -> bool:
        """Whether the peer has yet to read something that was sent."""
        with suppress(OSError, ValueError):  # The line is closed.
            return bool(self._backlog) or any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))
        return False

    def hang_up(self) -> None:
        """Stop sending. Unlike a close, this works even if a fork of the application has a copy."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with suppress(OSError):
            # Shut down both directions, to wake a `_flush` that waits on a peer that never reads.
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        close_all(self._decoder.fds)
        self._decoder.fds.clear()
        if self._share is not None:
            self._share.release()
            self._share = None
        while self._backlog:
            close_all(self._backlog.pop()[1])
