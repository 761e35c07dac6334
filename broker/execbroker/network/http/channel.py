"""One side of an opened connection: a socket that never blocks, with or without TLS."""

from __future__ import annotations

import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Iterable
from contextlib import suppress

_MOST_AT_ONCE = 1 << 18
_RECORD = 1 << 14
_RESET_AT_CLOSE, _END_AT_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)


class Cut(Exception):
    """The connection is over, and nothing more can be sent on it."""


class Channel:
    """It owns `sock`."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.read = self.written = 0
        self.ended = False
        """Whether the peer has said that it will send no more."""
        self.abrupt = False
        """Whether it did that by closing its socket, without TLS's own last message."""
        self.broken = False
        """Whether a write has failed. What the peer sent before that can still be read."""
        self._unsent = memoryview(b"")
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # If the broker is killed, the peer must not take what it got for the whole.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)

    @property
    def blocked(self) -> bool:
        return bool(self._unsent)

    def start_tls(self, context: ssl.SSLContext, name: str | None, hello: bytes = b"") -> None:
        """With `name`, this side is the client. `hello` is what has been read already."""
        self._tls = context.wrap_bio(self._incoming, self._outgoing, name is None, name)
        self._incoming.write(hello)

    def shake_hands(self) -> bool:
        """Go as far as possible. Returns whether the handshake is complete."""
        assert self._tls is not None
        self._take_records()
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            if self.ended:
                raise ConnectionAbortedError("it closed the connection") from None
            return False
        finally:
            self._write(self._outgoing.read())
        return True

    def receive(self) -> bytes:
        """What has arrived, which may be nothing."""
        if (tls := self._tls) is None:
            data = self._read()
            self.ended |= data == b""
            return data or b""
        self._take_records()
        parts = []
        try:
            # A read takes a whole record, so nothing stays behind once the input is used up.
            while self._incoming.pending:
                if not (part := tls.read(_RECORD)):
                    raise ssl.SSLZeroReturnError
                parts.append(part)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.ended = True
        if self._outgoing.pending and not self.ended:
            self._write(self._outgoing.read())
        return b"".join(parts)

    def send(self, data: bytes) -> None:
        """What the socket cannot take now waits for `flush`."""
        if self._tls is not None and data and not self.broken:
            try:
                self._tls.write(data)
            except ssl.SSLError:
                self.broken = True
            data = self._outgoing.read()
        self._write(data)

    def flush(self) -> None:
        try:
            while self._unsent and not self.broken:
                count = self.sock.send(self._unsent, socket.MSG_NOSIGNAL)
                self._unsent = self._unsent[count:]
                self.written += count
        except BlockingIOError:
            return
        except OSError:
            self.broken = True
        self._unsent = memoryview(b"")

    def end(self, *, abruptly: bool = False) -> None:
        """Say that all has been sent. Call it only when nothing is waiting."""
        if self._tls is not None and not abruptly:
            with suppress(ssl.SSLError):
                self._tls.unwrap()
            self._write(self._outgoing.read())
        self.broken = True
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)

    def close(self, *, reset: bool) -> None:
        with self.sock, suppress(OSError):
            linger = _RESET_AT_CLOSE if reset else _END_AT_CLOSE
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    def _read(self) -> bytes | None:
        try:
            data = self.sock.recv(_MOST_AT_ONCE)
        except BlockingIOError:
            return None
        self.read += len(data)
        return data

    def _take_records(self) -> None:
        if data := self._read():
            self._incoming.write(data)
        elif data is not None and not self.ended:
            # Many peers just close, which OpenSSL would take for a fatal error. So it is not told,
            # and HTTP's own framing shows what was cut short.
            self.ended = self.abrupt = True

    def _write(self, data: bytes) -> None:
        if data:
            self._unsent = memoryview(bytes(self._unsent) + data if self._unsent else data)
            self.flush()


class Waiter:
    """Where a connection's thread sleeps. Any thread may `ring` or `cut`, until `close`."""

    def __init__(self) -> None:
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._is_cut = False

    def ring(self) -> None:
        os.eventfd_write(self._bell, 1)

    def cut(self) -> None:
        self._is_cut = True
        self.ring()

    def require_uncut(self) -> None:
        if self._is_cut:
            raise Cut

    def wait(
        self,
        reading: Iterable[Channel] = (),
        writing: Iterable[Channel] = (),
        *,
        hang_up: Channel | None = None,
        deadline: float | None = None,
    ) -> list[Channel]:
        """Sleep until the bell rings or a channel is ready, and return those that have news.

        Blocked channels are flushed. With `hang_up`, the end of that one's input is news too. At
        `deadline`, which is a monotonic time, this raises TimeoutError.
        """
        wanted = dict.fromkeys(reading, select.POLLIN)
        for channel in writing:
            if channel.blocked:
                wanted[channel] = wanted.get(channel, 0) | select.POLLOUT
        if hang_up is not None:
            wanted[hang_up] = wanted.get(hang_up, 0) | select.POLLRDHUP
        poll = select.poll()
        poll.register(self._bell, select.POLLIN)
        for channel, events in wanted.items():
            poll.register(channel.sock, events)
        left = None if deadline is None else max(0, deadline - time.monotonic()) * 1000
        if left == 0 or not (ready := dict(poll.poll(left))):
            raise TimeoutError
        if self._bell in ready:
            os.eventfd_read(self._bell)
        self.require_uncut()
        for channel in wanted:
            if channel.blocked and channel.sock.fileno() in ready:
                channel.flush()
        return [each for each in wanted if ready.get(each.sock.fileno(), 0) & ~select.POLLOUT]

    def close(self) -> None:
        os.close(self._bell)
