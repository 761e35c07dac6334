"""The two ways in which the client of a connection reaches the broker."""

from __future__ import annotations

import errno
import socket
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct

from ..base.tasks import Starter
from ..errors import BrokerError
from ..keeper.held import HeldCall
from .redirect import Steering, Take

GIVEN_UP = "it was given up before it was made"

Work = Callable[[], Awaitable[None]]


class Accepted(Struct):
    """A client that has connected to one of the broker's listeners."""

    sock: socket.socket
    start: Starter
    waits = False

    def fetch(self, take: Take) -> None:
        take(self.sock)

    def defer(self, work: Work) -> None:
        self.start(work)

    def refuse(self, error: int = 0) -> None:
        """It is too late for an errno. The reset of its socket will tell it."""


class Held(Struct):
    """A client that the keeper holds at its `connect`."""

    call: HeldCall
    steering: Steering
    refusal: int
    """The errno that it gets if there is no better one."""
    waits: bool
    """Whether it stays held until the server has answered. If not, a failure is a reset."""

    def fetch(self, take: Take) -> None:
        if self.steering.is_ready:
            self.steering.steer(self.call, take)
        else:
            self.defer(partial(self._fetch_first, take))

    def defer(self, work: Work) -> None:
        """Do `work` in a worker, which is cancelled if the client stops waiting."""
        self.call.defer(work, self.refusal)

    def refuse(self, error: int = 0) -> None:
        self.call.reply(error or self.refusal)

    async def _fetch_first(self, take: Take) -> None:
        try:
            await self.steering.prepare()
            self.steering.steer(self.call, take)
        except (OSError, BrokerError) as error:
            take(error)
        except BaseException:
            take(OSError(errno.ECONNABORTED, GIVEN_UP))
            raise


Client = Accepted | Held
