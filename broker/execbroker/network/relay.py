"""Carrying connections between the sandbox and the outside, all in one thread.

A connection costs its two sockets and nothing else. The application's loop hears of it again only
when it ends, or when its greeting names another host.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import signal
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import anyio

from ..base.hostnames import canonical
from ..base.tasks import Starter
from ..base.threads import loop_scheduler
from ..errors import BrokerError
from .flow import Flow, Pipes
from .greeting import BadGreeting, Greeting

GREETING_SECONDS = 30.0
"""How long a client may take over a TLS hello or an HTTP head, once it has begun one."""
_DRAIN_SECONDS = 2.0  # for the last bytes from a side that was reset to reach the other
_TICK = 0.05
_NEWS_SECONDS = 0.01
_READABLE = select.EPOLLIN | select.EPOLLET
_SIOCOUTQNSD = 0x894B
_RESET_AT_CLOSE, _END_AT_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)


class Link:
    """One connection, which owns both of its sockets.

    With `host`, the canonical name that was allowed, the client's greeting is checked too.
    """

    def __init__(self, client: socket.socket, server: socket.socket, host: str | None = None):
        self.up, self.down = Flow(client, server), Flow(server, client)
        self.host = host
        self.failure = ""
        """Why the relay cut the connection. A reset by either side is not a failure."""
        self.lock = threading.Lock()
        """Held for one turn. Each link has its own, so the loop never waits for a download."""
        self.cutting = False
        """Ends its turns, since a busy link would take the lock back before the loop could."""
        self.closed = False
        self.ended = 0.0
        """The monotonic time at which it closed."""
        self.lost = False
        """One of the sockets has an error, which no read or write may have met yet."""
        self.greeting = Greeting() if host else None
        self.held = bytearray()
        self.doubts: list[str] = []
        """The other hosts that the greeting names. Until they are allowed, `held` stays held."""

    @property
    def sent(self) -> int:
        return self.up.count

    @property
    def received(self) -> int:
        return self.down.count


class Relay:
    """Its thread starts with the first connection, and ends in `close`.

    `changed` is called on the loop for each link that has ended or has `doubts`.
    """

    def __init__(self, start: Starter, changed: Callable[[Link], None]) -> None:
        self._start_worker, self._changed = start, changed
        self._lock = threading.Lock()  # orders `add` and `close`
        self._links: dict[int, Link] = {}
        self._deadlines: dict[Link, float] = {}
        self._unfinished: set[Link] = set()
        self._news: deque[Link] = deque()
        self._news_due = 0.0
        self._pipes = Pipes()
        self._thread: threading.Thread | None = None
        self._closed = False

    def add(self, link: Link) -> None:
        """Relay `link` until it ends. If this raises, the caller must cut it."""
        with self._lock, link.lock:
            if self._closed:
                raise BrokerError("the session is closed")
            if not self._thread:
                self._start()
            for sock in (link.up.source, link.up.sink):
                sock.setblocking(False)
                # The sender has already chosen how to group its bytes.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._links[sock.fileno()] = link
                # If the broker is killed, the peer must not take what it got for the whole.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)
            # The client's bytes are often there already, and its entry then wakes the thread.
            self._poll.register(link.up.sink, _READABLE)
            self._poll.register(link.up.source, _READABLE)

    def go_on(self, link: Link) -> None:
        """The names in `link.doubts` are allowed."""
        with link.lock:
            if not link.closed:
                link.doubts, link.up.ahead, link.held = [], bytes(link.held), bytearray()
                self._unfinished.add(link)
                os.eventfd_write(self._bell, 1)

    def cut(self, link: Link) -> None:
        """End `link` now with a reset, so that neither side takes a part for the whole."""
        link.cutting = True
        with link.lock:
            self._release(link, "", reset=True)

    def close(self) -> None:
        """Cut every connection, and release the thread and the descriptors."""
        with self._lock:
            self._closed = True
            for link in self._links.copy().values():
                self.cut(link)
            thread, self._thread = self._thread, None
        if thread:
            os.eventfd_write(self._bell, 1)
            thread.join()
            self._poll.close()
            os.close(self._bell)
            self._pipes.close()

    def _start(self) -> None:
        self._schedule, self._has_news = loop_scheduler(), anyio.Event()
        self._poll, self._bell = select.epoll(), -1
        try:
            self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._poll.register(self._bell, _READABLE)
            self._start_worker(self._pass_news_on)
            thread = threading.Thread(target=self._run, name="execbroker-relay", daemon=True)
            thread.start()
        except BaseException:
            self._poll.close()
            if self._bell >= 0:
                os.close(self._bell)
            raise
        self._thread = thread

    async def _pass_news_on(self) -> None:
        while True:
            await self._has_news.wait()
            self._has_news = anyio.Event()
            while self._news:
                self._changed(self._news.popleft())

    def _tell(self, link: Link, *, urgent: bool) -> None:
        """An orderly end can wait for others, so that the loop need not wake for each."""
        self._news.append(link)
        due = time.monotonic() + (0 if urgent else _NEWS_SECONDS)
        self._news_due = min(due, self._news_due or due)

    def _run(self) -> None:
        # splice has no MSG_NOSIGNAL, and the application may not be ignoring SIGPIPE.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        while not self._closed:
            timeout = _NEWS_SECONDS if self._news_due else _TICK if self._deadlines else None
            for fd, events in self._poll.poll(0 if self._unfinished else timeout, 256):
                if link := self._links.get(fd):
                    self._turn(link, fd, events)
            if self._unfinished or self._deadlines:
                self._revisit()
            if self._news_due and time.monotonic() >= self._news_due:
                self._news_due = 0
                with suppress(RuntimeError):  # The loop has closed.
                    self._schedule(lambda: self._has_news.set())

    def _revisit(self) -> None:
        now = time.monotonic()
        for link, deadline in self._deadlines.copy().items():
            with link.lock:
                if _broken(link) and not link.closed:
                    if now > deadline or _drained(link):
                        self._end(link, reset=True)
                elif now > deadline:
                    late = f"the client's greeting took over {GREETING_SECONDS:g} seconds"
                    self._end(link, late, reset=True)
        for link in self._unfinished.copy():
            self._unfinished.discard(link)
            self._turn(link)

    def _turn(self, link: Link, fd: int = -1, events: int = 0) -> None:
        """Serve the flows that `events` on `fd` concern, or without those, both."""
        with link.lock:
            if link.closed or link.cutting:
                return
            try:
                for flow, back in ((link.up, link.down), (link.down, link.up)):
                    if flow.source.fileno() == fd:
                        due = bool(events & ~select.EPOLLOUT)
                    else:
                        due = flow.blocked or fd < 0
                    if due and self._serve(link, flow):
                        self._unfinished.add(link)
                    # Asking for this from the start would wake the thread for each new socket.
                    if flow.blocked and not flow.watched:
                        flow.watched = True
                        self._poll.modify(flow.sink, _READABLE | select.EPOLLOUT)
                    # A failed send takes the error that the next read would have reported.
                    back.source_lost |= flow.sink_error not in (0, errno.EPIPE)
                self._end_if_over(link, bool(events & select.EPOLLERR))
            except BadGreeting as error:
                self._end(link, str(error), reset=True)
            except Exception as error:  # The other connections must outlive a fault in this one.
                self._end(link, f"the relay failed: {error!r}", reset=True)

    def _serve(self, link: Link, flow: Flow) -> bool:
        if flow is link.up and link.greeting:
            return self._read_greeting(link, link.greeting)
        return not (flow is link.up and link.doubts) and flow.pump(self._pipes)

    def _read_greeting(self, link: Link, greeting: Greeting) -> bool:
        up = link.up
        if up.ended or not up.flush() or (data := up.read()) is None:
            return False
        if not data:
            if link.held and not up.source_lost:
                raise BadGreeting("the client stopped in the middle of its greeting")
            return False
        link.held += data
        if (names := greeting.feed(data)) is not None:
            link.greeting = None
            if not _broken(link):
                self._deadlines.pop(link, None)
            link.doubts = _other_hosts(names, link.host)
            if link.doubts:
                self._tell(link, urgent=True)
                return False
        elif greeting.recognised:
            self._deadlines.setdefault(link, time.monotonic() + GREETING_SECONDS)
            return True
        up.ahead, link.held = bytes(link.held), bytearray()
        return up.flush() if link.greeting else up.pump(self._pipes)

    def _end_if_over(self, link: Link, error_pending: bool) -> None:
        if error_pending:
            link.lost = True
        if not _broken(link):
            if link.up.ended and link.down.ended:
                self._end(link)
        elif _drained(link):
            self._end(link, reset=True)
        else:
            limit = time.monotonic() + _DRAIN_SECONDS
            self._deadlines[link] = min(limit, self._deadlines.get(link, limit))

    def _end(self, link: Link, failure: str = "", *, reset: bool = False) -> None:
        if not link.closed:
            self._release(link, failure, reset=reset)
            self._tell(link, urgent=reset)

    def _release(self, link: Link, failure: str, *, reset: bool) -> None:
        if link.closed:
            return
        link.failure = failure
        self._deadlines.pop(link, None)
        linger = _RESET_AT_CLOSE if reset else _END_AT_CLOSE
        for flow in (link.up, link.down):
            flow.release(self._pipes)
            with suppress(OSError):
                # Closing alone would leave it registered while a forked child has a copy.
                if self._links.pop(flow.source.fileno(), None):
                    self._poll.unregister(flow.source)
            with suppress(OSError):
                flow.source.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            flow.source.close()
        link.ended = time.monotonic()
        link.closed = True


def _other_hosts(names: list[str], host: str | None) -> list[str]:
    try:
        others = {canonical(name) for name in names if name != host}
    except ValueError as error:
        raise BadGreeting(f"the client's greeting names no valid host: {error}") from None
    return sorted(others - {host})


def _broken(link: Link) -> bool:
    up, down = link.up, link.down
    return link.lost or up.source_lost or down.source_lost or bool(up.sink_error or down.sink_error)


def _drained(link: Link) -> bool:
    """Whether all that a lost side had sent, such as a server's last error message, went on."""
    for flow, back in ((link.up, link.down), (link.down, link.up)):
        if not (flow.sink_error or back.source_lost) and (flow.source_lost or back.sink_error):
            unsent = fcntl.ioctl(flow.sink, _SIOCOUTQNSD, bytes(4))
            return flow.ended and not any(unsent)
    return link.up.ended and link.down.ended
