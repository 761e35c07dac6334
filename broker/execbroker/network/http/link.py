"""An opened connection has a thread for its bytes, and a task that does its errands on the loop.

So neither TLS nor a large download ever holds up the application's loop.
"""

from __future__ import annotations

import fcntl
import socket
import sys
import termios
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from ...base.threads import loop_scheduler, off_loop
from .channel import Channel, Cut, Waiter
from .conversation import Conversation
from .desk import Desk

T = TypeVar("T")


class OpenedLink:
    """`serve` takes over the client's socket, and closes it."""

    def __init__(self, client: socket.socket, desk: Desk) -> None:
        self._client, self._desk = Channel(client), desk
        self._errand: Callable[[], Awaitable[Any]] | None = None
        self._results: list[Any] = []
        self._errors: list[Exception] = []
        self._may_give_up = False
        self._conversation: Conversation | None = None
        self.failure = ""
        self.explained = True
        """Whether the user has been told of `failure`."""
        self.ended = 0.0

    @property
    def sent(self) -> int:
        return self._client.read

    @property
    def received(self) -> int:
        """In the log, a failure with nothing received means that the host was never reached."""
        return self._client.written if self._conversation and self._conversation.reached else 0

    @property
    def has_more_to_send(self) -> bool:
        """Whether the server has yet to get all that the client wrote before it ended."""
        if self.ended or (conversation := self._conversation) is None:
            return not self.ended
        try:
            if conversation.owes or any(fcntl.ioctl(self._client.sock, termios.FIONREAD, bytes(4))):
                return True
            if (server := conversation.server) is None:
                return False
            unsent = fcntl.ioctl(server.channel.sock, termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(unsent, sys.byteorder) > 1  # The stream's end counts as a byte.
        except (OSError, ValueError):  # The thread has just closed it.
            return False

    async def serve(self) -> None:
        """Returns when the connection has ended. To cancel this is to cut it."""
        self._schedule, self._called = loop_scheduler(), anyio.Event()
        self._scope, self._waiter = anyio.CancelScope(), Waiter()
        thread = threading.Thread(target=self._run, name="execbroker-http", daemon=True)
        try:
            thread.start()
            with self._scope:
                await self._do_errands()
        finally:
            self._waiter.cut()
            if thread.ident is not None and not self.ended:
                await off_loop(thread.join)
            self._waiter.close()

    async def _do_errands(self) -> None:
        while True:
            await self._called.wait()
            self._called = anyio.Event()
            assert self._errand is not None
            try:
                self._results.append(await self._errand())
            except Exception as error:
                self._errors.append(error)
            self._waiter.ring()

    def call(self, errand: Callable[[], Awaitable[T]]) -> T:
        """From the thread, have the loop await `errand`."""
        self._errand, self._may_give_up = errand, False
        self._schedule(self._wake)
        while not (self._results or self._errors):
            # A request whose client has gone must not be sent on a later yes.
            if self._waiter.wait(hang_up=self._client if self._may_give_up else None):
                raise Cut
        if self._errors:
            raise self._errors.pop()
        result: T = self._results.pop()
        return result

    def _wake(self) -> None:
        self._called.set()

    def will_wait(self) -> None:
        """From an errand, say that it is to be given up if the client leaves."""
        self._may_give_up = True
        self._waiter.ring()

    def _run(self) -> None:
        conversation = Conversation(self._client, self._desk, self._waiter, self)
        self._conversation = conversation
        try:
            conversation.run()
            self.failure = conversation.failure
        except Exception as error:  # Its text could quote a header, so only its kind is kept.
            self.failure = f"the broker failed on a request: {type(error).__name__}"
            self.explained = False
        finally:
            self.ended = time.monotonic()
            with suppress(RuntimeError):  # The loop has closed.
                self._schedule(self._scope.cancel)
