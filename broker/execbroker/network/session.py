"""One session's network. What a session may never need is imported and set up on first use."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

import anyio

from ..base.hostnames import port_list
from ..errors import BrokerError, SandboxError
from ..escalation.context import Context
from ..keeper.held import Handlers, HeldCall
from ..keeper.places import Place
from ..keeper.tree import Tree
from ..sandbox import Backend
from ..wire.budget import OverLimit
from ..wire.protocol import PORT_LIST_SECONDS, Calls, Kind, PortStep
from .caller import Caller, Requests

if TYPE_CHECKING:
    from .connections import Connections
    from .expose import Exposed
    from .outbound import Outbound
    from .sandbox_side import Inside

_MOST_NOTICES = 32  # for one session. The log has every refusal.
_FIRST_EPHEMERAL = 32768  # A new network namespace has Linux's default range.


class Network:
    def __init__(self, context: Context, requests: Requests) -> None:
        self._context = context
        self._setup = context.setup
        self._requests = requests
        self._said: set[str] = set()
        self._insides: dict[Place, Inside] = {}
        self._exposed: Exposed | None = None
        self._opened: Connections | None = None
        self._unenforced = ""
        self.exposed_ports = set(self._setup.expose)
        self._has_bound = False

    @cached_property
    def _outbound(self) -> Outbound:
        from .outbound import Outbound

        return Outbound(
            self._setup,
            self._requests,
            self._connections,
            self._insides,
            self.exposed_ports,
            self._opened_ports,
        )

    def _connections(self) -> Connections:
        if self._opened is None:
            from .connections import Connections

            self._opened = Connections(self._context, self._requests)
        return self._opened

    def _exposing(self) -> Exposed:
        if self._exposed is None:
            from .expose import Exposed

            self._exposed = Exposed(
                self.exposed_ports,
                self._insides.values(),
                self._context.recorder,
                self._requests.budget,
                self._connections,
                self._notify,
            )
        return self._exposed

    def _opened_ports(self) -> dict[int, Inside]:
        return self._exposed.open if self._exposed else {}

    def open_ports(self) -> dict[int, str]:
        """The exposed ports at which a command listens now, each with its URL."""
        return {port: f"http://localhost:{port}/" for port in sorted(self._opened_ports())}

    async def unexposed_ports(self) -> list[int]:
        """The other ports at which a command listens, except those that the kernel may pick."""
        found: set[int] = set()
        for inside in list(self._insides.values()):
            if self._has_bound or not inside.place.traced:  # The tables are slow to read.
                with suppress(OSError, OverLimit, BrokerError):
                    found.update(await inside.sockets.listening())
        return sorted(port for port in found - self.exposed_ports if port < _FIRST_EPHEMERAL)

    async def expose(self, ports: Iterable[int]) -> None:
        """Expose these too from now on, even to a server that already listens."""
        if self._setup.isolated:
            raise BrokerError("an isolated session exposes no port")
        if (backend := self._context.places.backend).no_network:
            raise BrokerError(backend.cannot_enforce_hosts())
        try:
            given = port_list(ports)
            self.exposed_ports.update(port_list([*self.exposed_ports, *given]))
        except ValueError as error:
            raise BrokerError(f"cannot expose a port: {error}") from None
        await anyio.sleep(2 * PORT_LIST_SECONDS)  # Keepers go by the old list for that long.
        await self._exposing().catch_up()
        for port, cause in self._exposing().unreachable.items():
            if port in given:
                raise BrokerError(
                    f"port {port} cannot be opened on this machine yet ({cause}): restart the"
                    " server on another port, or free that one"
                )

    def _notify(self, notice: str) -> None:
        """Pass each notice on once."""
        if notice not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(notice)
            self._setup.notify(notice)

    async def enter(self, place: Place, backend: type[Backend]) -> None:
        """Prepare a sandbox that has just started, before it runs anything."""
        if place.grant is not None and place.grant.network:
            return
        gives, expose = self._gives_hosts(place), self.exposed_ports
        if not place.keeper.launch.own_network:
            if self._setup.requires_network:
                raise SandboxError(backend.cannot_enforce_hosts())
            if gives or expose:
                self._unenforced = backend.cannot_enforce_hosts()
                if not backend.follows_table:  # A command could reach a denied host.
                    self.tell_unenforced()
            return
        from .sandbox_side import Inside

        inside = Inside(place, self._context.start, self._notify)
        try:
            await self._set_up(inside, gives)
        except (OSError, BrokerError) as error:
            inside.close()
            if gives or expose:
                cause = getattr(error, "strerror", None) or error
                message = f"the sandbox has no network, as the relay cannot be set up: {cause}"
                self._context.recorder.note("fault", reason=message)
                self._notify(message)
        except BaseException:
            inside.close()
            raise
        else:
            self._insides[place] = inside
            if expose and not place.traced:
                self._exposing().watch(inside)

    def tell_unenforced(self) -> None:
        if self._unenforced:
            self._notify(f"host rules and exposed ports have no effect: {self._unenforced}")

    async def _set_up(self, inside: Inside, gives: bool) -> None:
        await inside.serve_names(lambda query: self._outbound.answer(inside, query))
        if gives:
            # With only loopback addresses, glibc's AI_ADDRCONFIG fails a lookup of one family.
            # The broker may not configure a container that belongs to root, which works without.
            with suppress(PermissionError):
                await inside.sockets.add_address()
        if not inside.place.traced:
            from .untraced import Untraced

            inside.untraced = Untraced(
                inside.sockets,
                self._requests.budget,
                lambda client, at: self._outbound.accepted(inside, client, at),
            )
            if gives or self.exposed_ports:
                await self._outbound.listen_ahead(inside)

    def stops(self, tree: Tree, traced: bool) -> tuple[Calls, Handlers]:
        """A job begins. Returns the calls that it is to stop at, and who answers for each."""
        handlers: Handlers = {Kind.PORT: partial(self._port, tree)}
        if (inside := self._insides.get(tree.place)) is None:
            return Calls.NONE, handlers
        if not traced:
            inside.begin(tree)
            return Calls.NONE, {}
        calls = Calls.CONNECT | Calls.LISTEN
        calls |= Calls.PEER if self._gives_hosts(tree.place) else Calls.NONE
        return calls, {**handlers, Kind.CONNECT: partial(self._connect, inside, tree)}

    def job_ended(self, tree: Tree) -> None:
        if inside := self._insides.get(tree.place):
            inside.end(tree)
            if tree.place.fresh:
                self._insides.pop(tree.place).close()
        if self._exposed:
            self._exposed.job_ended()

    async def follow_rules(self) -> None:
        """After a reload, end the connections that are no longer allowed, and prepare for more."""
        if self._opened:
            self._opened.rejudge(self._setup.policy)
        for inside in list(self._insides.values()):
            if self._gives_hosts(inside.place):
                with suppress(OSError, BrokerError):  # Its new hosts then stay out of reach.
                    await inside.sockets.add_address()
                    if not inside.place.traced:
                        await self._outbound.listen_ahead(inside)

    async def drain(self, end_commands: Callable[[], None]) -> None:
        """Call this as the session ends, while its workers still run."""
        for inside in self._insides.values():
            inside.accept_waiting()
        if self._opened:
            await self._opened.drain(end_commands)

    def close(self) -> None:
        if self._opened:
            self._opened.close()

    def _gives_hosts(self, place: Place) -> bool:
        return self._setup.policy.gives_hosts or bool(place.grant and place.grant.hosts)

    def _port(self, tree: Tree, call: HeldCall) -> None:
        from .binding import Binding

        (step, port, inode, _), inside = call.numbers, self._insides.get(tree.place)
        self._has_bound = True
        if step != PortStep.UNBOUND:
            binding = Binding(
                call=call,
                tree=tree,
                table=(tree.place.granted or self._context.places.profile).paths,
                inside=inside,
                exposed_ports=self.exposed_ports,
                exposed=self._exposing,
            )
            call.defer(binding.answer, errno.EBUSY)
        elif self._exposed and inside:
            self._exposed.give_back(inside, port, inode)

    def _connect(self, inside: Inside, tree: Tree, call: HeldCall) -> None:
        caller = Caller(
            grant=tree.place.grant,
            app_call=tree.app_call,
            notify=partial(tree.refusals.hold, by=call.ruling.request if call.ruling else None),
            refused=tree.refusals.denied_connection,
            while_alive=call.while_alive,
            pid=call.pid,
            ruling=call.ruling,
        )
        self._outbound.stopped(inside, caller, call)
