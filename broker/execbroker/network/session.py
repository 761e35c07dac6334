"""One session's network. What a session may never need is imported and set up on first use."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from ..errors import BrokerError, SandboxError
from ..escalation.context import Context
from ..keeper.held import Handlers, HeldCall
from ..keeper.places import Place
from ..keeper.tree import Tree
from ..sandbox import Backend
from ..wire.protocol import Calls, Kind
from .caller import Caller, Requests

if TYPE_CHECKING:
    from .connections import Connections
    from .expose import Exposed
    from .outbound import Outbound
    from .sandbox_side import Inside

_MOST_NOTICES = 32  # for one session. The log has every refusal.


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

    @cached_property
    def _outbound(self) -> Outbound:
        from .outbound import Outbound

        return Outbound(self._setup, self._requests, self._connections, self._insides)

    def _connections(self) -> Connections:
        if self._opened is None:
            from .connections import Connections

            self._opened = Connections(self._context, self._requests)
        return self._opened

    def _notify(self, notice: str) -> None:
        """Pass each notice on once."""
        if notice not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(notice)
            self._setup.notify(notice)

    async def enter(self, place: Place, backend: type[Backend]) -> None:
        """Prepare a sandbox that has just started, before it runs anything."""
        if place.grant is not None and place.grant.network:
            return
        gives, expose = self._gives_hosts(place), self._setup.expose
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
            if expose and not place.fresh:
                self._expose(inside)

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
            if gives or self._setup.expose:
                await self._outbound.listen_ahead(inside)

    def _expose(self, inside: Inside) -> None:
        from .expose import Exposed

        self._exposed = Exposed(self._context, inside, self._connections)
        if not inside.place.traced:
            self._exposed.watch()

    def stops(self, tree: Tree, traced: bool) -> tuple[Calls, Handlers]:
        """A job begins. Returns the calls that it is to stop at, and who answers for each."""
        if (inside := self._insides.get(tree.place)) is None:
            return Calls.NONE, {}
        if not traced:
            inside.begin(tree)
            return Calls.NONE, {}
        calls = Calls.CONNECT | (Calls.PEER if self._gives_hosts(tree.place) else Calls.NONE)
        handlers: Handlers = {Kind.CONNECT: partial(self._connect, inside, tree)}
        if (exposed := self._exposed) is not None and not tree.place.fresh:
            calls |= Calls.LISTEN
            handlers = {**handlers, Kind.LISTEN: lambda call: call.defer(exposed.update, 0)}
        return calls, handlers

    def job_ended(self, tree: Tree) -> None:
        if inside := self._insides.get(tree.place):
            inside.end(tree)
            if tree.place.fresh:
                self._insides.pop(tree.place).close()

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
