"""One direction of a relayed connection, moved without ever being kept in the broker's memory."""

from __future__ import annotations

import errno
import fcntl
import os
import socket
from contextlib import suppress

MOST_PIPES = 8
_PIPE_SIZE = 1 << 20
_COPY_SIZE = 1 << 16
_STEPS_IN_A_TURN = 8


class Pipes:
    """The few pipes that all flows share for splice. A flow that gets none copies instead."""

    def __init__(self) -> None:
        self._idle: list[tuple[int, int]] = []
        self._open: set[tuple[int, int]] = set()

    def borrow(self) -> tuple[int, int] | None:
        if self._idle:
            return self._idle.pop()
        if len(self._open) >= MOST_PIPES:
            return None
        try:
            pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError:
            return None
        with suppress(OSError):  # A user's pipes have a quota. A small one is only slower.
            fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        self._open.add(pipe)
        return pipe

    def give_back(self, pipe: tuple[int, int]) -> None:
        self._idle.append(pipe)

    def discard(self, pipe: tuple[int, int]) -> None:
        self._open.remove(pipe)
        os.close(pipe[0])
        os.close(pipe[1])

    def close(self) -> None:
        while self._idle:
            self.discard(self._idle.pop())


class Flow:
    """Moves bytes between two non-blocking sockets. What the sink has no room for stays unread."""

    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self.source = source
        self.sink = sink
        self.count = 0
        self.ahead = b""
        """Bytes that were read already, and must be sent first."""
        self.blocked = False
        self.watched = False
        """The relay is told whenever the sink has room again."""
        self.ended = False
        self.source_lost = False
        """The source was reset, so the end of its data must not be passed on as an orderly one."""
        self.sink_error = 0
        self._bulk = False
        self._pipe: tuple[int, int] | None = None
        self._in_pipe = 0

    def pump(self, pipes: Pipes) -> bool:
        """Move what can be moved now. True means that the turn ended with more to move."""
        try:
            for _ in range(_STEPS_IN_A_TURN):
                if self.ended or not self.flush():
                    return False
                if not (self._bulk and self._splice(pipes)) and not self._copy():
                    return False
            return True
        finally:
            if self._pipe and not self._in_pipe:
                pipes.give_back(self._pipe)
                self._pipe = None

    def flush(self) -> bool:
        """Send what has left the source already, and say whether all of it went."""
        try:
            while self.ahead:
                sent = self.sink.send(self.ahead, socket.MSG_NOSIGNAL)
                self.ahead = self.ahead[sent:]
                self.count += sent
            while self._pipe and self._in_pipe:
                sent = os.splice(self._pipe[0], self.sink.fileno(), self._in_pipe)
                self._in_pipe -= sent
                self.count += sent
        except OSError as error:
            return self._cannot_send(error)
        self.blocked = False
        return True

    def read(self, flags: int = 0) -> bytes | None:
        """Some bytes from the source, or None if there are none yet. Its end is passed on."""
        try:
            data = self.source.recv(_COPY_SIZE, flags)
        except BlockingIOError:
            return None
        except OSError:
            self.source_lost, data = True, b""
        if not data:
            self.ended = True
            if not self.source_lost:
                with suppress(OSError):
                    self.sink.shutdown(socket.SHUT_WR)
        return data

    def release(self, pipes: Pipes) -> None:
        if self._pipe:
            pipes.discard(self._pipe)
            self._pipe = None

    def _splice(self, pipes: Pipes) -> bool:
        """Fill a pipe. If nothing comes, `_copy` finds out why: splice stalls at urgent data."""
        self._pipe = self._pipe or pipes.borrow()
        if not self._pipe:
            return False
        try:
            self._in_pipe = os.splice(self.source.fileno(), self._pipe[1], _PIPE_SIZE)
        except OSError as error:
            self.source_lost |= error.errno in (errno.ECONNRESET, errno.ETIMEDOUT)
        return self._in_pipe > 0

    def _copy(self) -> bool:
        if not (data := self.read(socket.MSG_PEEK)):
            return False
        try:
            sent = self.sink.send(data, socket.MSG_NOSIGNAL)
        except OSError as error:
            return self._cannot_send(error)
        self.count += sent
        self._bulk = self.count >= _COPY_SIZE
        self.source.recv(sent, socket.MSG_TRUNC)
        return True

    def _cannot_send(self, error: OSError) -> bool:
        if isinstance(error, BlockingIOError):
            self.blocked = True
        else:
            self.ended, self.sink_error = True, error.errno or errno.EIO
        return False
