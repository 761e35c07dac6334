"""Answering the calls that would take a server outside the sandbox for dead.

A pid file in the workspace means the same to everyone who works there. So a process outside counts
if it works in a folder that the sandbox can write. The sandbox learns that such a process lives,
and that its port is taken. It learns nothing of any other process, and can signal none.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable
from functools import partial

from ..base import processes
from ..base.text import printable, quote
from ..base.threads import off_loop
from ..keeper.held import HeldCall
from ..keeper.refusals import program_name
from ..keeper.tree import Tree
from ..sandbox.table import PathTable
from ..wire.protocol import Pids

_NO_SIGNAL = -1  # The call is `pidfd_open`.
_IS_RESULT = 1  # After an errno in a reply, this keeps the kernel from making the call.
_CLOCK_SLACK = 5  # seconds
_MOST_TOLD = 32
_OUTSIDE = "outside this sandbox"


class Outsiders:
    """One held call. `told` has what this job has caused a notice about."""

    def __init__(self, call: HeldCall, tree: Tree, table: PathTable, told: set[str]) -> None:
        self._call, self._tree, self._table, self._told = call, tree, table, told
        self._request = call.ruling.request if call.ruling else None
        self._program = program_name(self._request) or "a program"
        self._folders = () if table.isolated else table.writable

    def take(self) -> None:
        subject, first, second = self._call.numbers
        if subject == Pids.POSTGRES:
            from . import postgres

            return postgres.take(self._call, self._table.writable)
        answer = {Pids.PROCESS: self._process, Pids.LOCK: self._lock}
        self._call.defer(partial(answer[Pids(subject)], first, second), otherwise=errno.EBUSY)

    async def _here(self, pids: Iterable[int]) -> list[int]:
        return await off_loop(lambda: list(filter(self._counts, pids)))

    def _counts(self, pid: int) -> bool:
        """Another session could name an isolated one's folder, and so block its ports."""
        if self._table.isolated and not processes.has_our_pids(pid):
            return False
        return processes.works_in(pid, self._table.writable)

    async def _process(self, target: int, signal: int) -> None:
        """The hint is no rule, since `nginx -s stop` outside would load the workspace's config."""
        number, group = abs(target), "-- -" if target < 0 else ""
        found = await self._here(processes.known_as(number))
        if not found:
            if signal > 0:
                line = f"{self._program} found no process {number}: a sandbox sees only its own"
                self._tree.refusals.hold(line, self._request)
            self._call.reply()
        elif signal > 0:
            self._tell(
                f"{self._program} may not signal process {number}, which runs {_OUTSIDE};"
                f" to do it: run kill -{signal} {group}{found[0]} yourself"
            )
            self._call.reply(errno.EPERM, _IS_RESULT)
        elif signal == _NO_SIGNAL:  # Go, for one, then falls back to `kill`.
            self._call.reply(errno.EPERM, _IS_RESULT)
        else:
            self._tree.refusals.hold(f"process {number} runs {_OUTSIDE}", self._request)
            self._call.reply(_probe(found[0]), _IS_RESULT)

    async def _lock(self, number: int, changed: int) -> None:
        """The number is 0 for a socket, whose server the keeper has found to be alive."""
        (path,) = self._call.strings
        owners = await self._here(processes.known_as(number)) if number else []
        if number and not await off_loop(lambda: any(_owns(p, path, changed) for p in owners)):
            return self._call.reply()
        owner = f"process {number}" if number else "a server"
        self._tell(
            f"{self._program} may not replace or remove {quote(path)}: it belongs to {owner}, which"
            f" runs {_OUTSIDE}; stop that first"
        )
        self._call.reply(errno.EBUSY)

    async def ports(self, network: int) -> set[int]:
        """Those at which a server outside this network listens, whether or not it counts."""
        return await off_loop(processes.listening_ports, network, self._folders)

    async def refuse_port(self, port: int, network: int) -> bool:
        """Refuse a `bind` if a server counts. The broker's own listeners only stand in."""
        servers = await self._here(processes.listening_on(port, network, self._folders))
        if not set(servers) - {os.getpid()}:
            return False
        self._tree.refusals.hold(
            f"{self._program} may not listen on port {port}: a server of this workspace has it,"
            f" {_OUTSIDE}; stop that, or choose another port",
            self._request,
        )
        self._call.reply(errno.EADDRINUSE)
        return True

    def _tell(self, line: str) -> None:
        """Scripts pass over the failure of `kill` and `rm`, so this does not wait for one."""
        if line not in self._told and len(self._told) < _MOST_TOLD:
            self._told.add(line)
            self._tree.notify(printable(line))


def _probe(pid: int) -> int:
    """What `kill(pid, 0)` gives outside. PostgreSQL takes any error to mean a stale lock."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno or errno.ESRCH
    return 0


def _owns(pid: int, path: str, changed: int) -> bool:
    """A process that is younger than the file has only inherited its number.

    One that keeps the file open holds a lock of the kernel's, for which others may open it too.
    """
    is_older = processes.age(pid) + _CLOCK_SLACK > time.time() - changed
    return is_older and path not in processes.open_files(pid)
