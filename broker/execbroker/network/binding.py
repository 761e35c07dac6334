"""Answering a traced program that is held at `bind`, or at `listen` on an exposed port."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from ..base.text import ask_to_run
from ..filestops.pids import Outsiders
from ..keeper.held import HeldCall
from ..keeper.refusals import program_name
from ..keeper.tree import Tree
from ..sandbox.table import PathTable
from ..wire.line import close_all
from ..wire.protocol import PortStep
from .sandbox_side import Inside
from .sockets import is_loopback

if TYPE_CHECKING:
    from .expose import Exposed

_FURTHEST_MOVE = 100  # ports
_IS_EXPOSED = 1  # After an errno in a reply, this has the keeper ask again at `listen`.


class Binding(Struct, kw_only=True):
    call: HeldCall
    tree: Tree
    table: PathTable
    inside: Inside | None
    """None if the sandbox has no network of its own."""
    exposed_ports: set[int]
    exposed: Callable[[], Exposed]

    async def answer(self) -> None:
        call = self.call
        (step, port, inode, network), (address,) = call.numbers, call.strings
        inside = self.inside if port in self.exposed_ports and is_loopback(address) else None
        listens, refusal = step == PortStep.LISTEN, None
        try:
            if inside is not None:
                handle = call.fds[0] if call.fds else -1
                await self.exposed().take(inside, port, address, inode, handle, listens)
        except OSError as error:
            refusal = error
        finally:
            close_all(call.fds)
        outsiders = Outsiders(call, self.tree, self.table, set())
        taken = set() if listens else await outsiders.ports(network)
        if port in taken and await outsiders.refuse_port(port, network):
            if inside is not None:
                self.tree.refusals.busy_port = call.pid, port
                self.exposed().give_back(inside, port, inode)
        elif refusal is not None:
            self._refuse(port, refusal)
        elif inside is not None:
            call.reply(0, _IS_EXPOSED)
        else:  # For a moment, the keeper will ask only about these.
            self._tell_if_moved(port)
            call.reply(strings=[f",{','.join(map(str, taken | self.exposed_ports))},"])

    def _tell_if_moved(self, port: int) -> None:
        """A dev server that finds its port busy takes a later one, and announces that instead.

        Other unexposed ports get no line, since tests listen on many and mean none for the user.
        """
        refusals = self.tree.refusals
        pid, refused = refusals.busy_port or (None, 0)
        if pid == self.call.pid and refused < port <= refused + _FURTHEST_MOVE:
            refusals.busy_port = None
            command = refusals.offers and refusals.offers().for_port(port)
            remedy = f"; to expose it, {ask_to_run(command)}" if command else ""
            self.tree.notify(f"port {port} is not exposed, so this machine cannot reach it{remedy}")

    def _refuse(self, port: int, error: OSError) -> None:
        self.tree.refusals.busy_port = self.call.pid, port
        request = self.call.ruling.request if self.call.ruling else None
        is_busy = error.errno == errno.EADDRINUSE
        cause = "is in use there" if is_busy else f"cannot be had there ({error.strerror})"
        self.tree.refusals.hold(
            f"{program_name(request) or 'a program'} may not listen on port {port}: it is exposed"
            f" on this machine, and {cause}; choose another port",
            request,
        )
        self.call.reply(error.errno or errno.EADDRINUSE)
