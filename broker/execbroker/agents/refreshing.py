"""Letting one agent at a time refresh a login, among all sessions and the agents outside.

An agent's own lock is in its stand-in folder, where no other process sees it, and some agents have
none. So a connection to a host of `refresh_hosts` waits for its turn. If the login is new by then,
the connection fails, since it would carry a spent token, and the agent reads its login again.
"""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

import anyio

from ..base import locations, locks
from ..base.threads import off_loop
from ..errors import BrokerError
from .logins import Login

# These are all seconds.
_LOOK, _LOOK_CLOSELY = 0.25, 0.02
_LONGEST_TURN = 30
_STALE = 15  # The holder of a lock touches it more often than this.
_TO_SAVE = 3  # An agent saves its login within this time of closing the connection.
_JUST_READ = 2  # An agent connects within this time of reading its login.


class Refresh:
    """The turns of one login."""

    def __init__(self, agent: str, login: Login) -> None:
        self.login, self.hosts = login, [host.lower() for host in login.file.refresh_hosts]
        self._shared = locations.state_dir() / "agents" / agent
        self._own_lock, self._real_lock = (
            f"{os.path.dirname(path)}/{login.file.lock}" for path in (login.path, login.real)
        )
        self._held: ExitStack | None = None
        self._has_lock = False
        self._connections: list[Callable[[], bool]] = []
        self._until, self._saves = 0.0, 0
        self._waiting = anyio.Lock()

    async def wait(self, is_open: Callable[[], bool]) -> None:
        """Return when the agent may connect, or raise. `is_open` is about this connection."""
        if self.login.is_missing:
            return
        began = time.monotonic()
        async with self._waiting:
            with self._held or ExitStack() as held:
                is_held, self._held = self._held is not None, None
                self.login.mark(is_refreshing=False)
                while not (is_held or self._take(held)):
                    if time.monotonic() > began + _LONGEST_TURN + _STALE:
                        raise BrokerError("another process is still refreshing the login")
                    await anyio.sleep(_LOOK_CLOSELY)
                await off_loop(self.login.keep_up)
                if self.login.arrived > began - _JUST_READ:
                    raise BrokerError("another process has just refreshed the login")
                self._until, self._saves = time.monotonic() + _LONGEST_TURN, self.login.saves
                self._connections = [*(each for each in self._connections if each()), is_open]
                self.login.mark(is_refreshing=True)
                self._held = held.pop_all()

    def _take(self, held: ExitStack) -> bool:
        with ExitStack() as taken:
            try:
                os.makedirs(self._shared, 0o700, exist_ok=True)
                taken.enter_context(locks.locked_folder(self._shared, patience=0))
                self._has_lock = bool(self.login.file.lock) and os.path.lexists(self._own_lock)
                if self._has_lock:
                    with suppress(FileNotFoundError):
                        if abs(time.time() - os.lstat(self._real_lock).st_mtime) > _STALE:
                            os.rmdir(self._real_lock)
                    os.mkdir(self._real_lock)
                    taken.callback(_remove, self._real_lock)
            except (BlockingIOError, FileExistsError):
                return False
            held.push(taken.pop_all())
        return True

    async def follow(self, hide: Callable[[], Awaitable[None]]) -> None:
        """Pass the login on for as long as the agent runs. `hide` renews the sandboxes' mounts."""
        login = self.login
        while True:
            await anyio.sleep(_LOOK if self._held is None else _LOOK_CLOSELY)
            # This is looked at first, since the agent saves before it unlocks.
            turn, is_over = self._held, self._has_lock and not os.path.lexists(self._own_lock)
            if login.is_missing and os.path.lexists(login.path) and await off_loop(login.reserve):
                await hide()
            await off_loop(login.keep_up)
            if turn is None or turn is not self._held:
                continue
            if not (self._has_lock or any(is_open() for is_open in self._connections)):
                self._until = min(self._until, time.monotonic() + _TO_SAVE)
            if is_over or login.saves > self._saves or time.monotonic() > self._until:
                self.release()
            elif self._has_lock:
                with suppress(OSError):
                    os.utime(self._real_lock)

    def release(self) -> None:
        held, self._held = self._held, None
        self.login.mark(is_refreshing=False)
        if held is not None:
            held.close()


def _remove(lock: str) -> None:
    with suppress(OSError):
        os.rmdir(lock)
