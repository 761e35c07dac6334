"""Putting changed rules in force while a session runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import anyio

from ..base.application_call import ApplicationCall
from ..base.paths import touches
from ..base.text import printable
from ..base.threads import off_loop
from ..errors import BrokerError, RulesError
from ..escalation.context import Context
from ..model import LayerName
from ..policy.layers.layer import Layer, changed_files, difference
from ..policy.loading.files import Stamp

INTERVAL = 1.0  # seconds between two looks at the files
_SETTLE = 0.1  # An editor may take so long between removing a file and writing its successor.
_MOST_WAITS = 10


class Reloader:
    """Each layer reloads by itself, so a mistake in one holds up no other.

    `on_swap` is called as soon as new rules are in force.
    """

    def __init__(self, context: Context, on_swap: Callable[[], Awaitable[None]]) -> None:
        self._context = context
        self._setup = context.setup
        self._policy = context.setup.policy
        self._writable = context.places.writable
        self._recorder = context.recorder
        self._on_swap = on_swap
        self._seen: dict[LayerName, Stamp] = {
            name: layer.origin.stamp for name, layer in self._policy.layers.items()
        }
        self._questions: dict[LayerName, anyio.CancelScope] = {}
        self._turn = anyio.Lock(fast_acquire=True)
        self._app_call: ApplicationCall | None = None

    def begin(self, app_call: ApplicationCall) -> None:
        """Record the first load, and watch the files if the session is to."""
        user = self._policy.layers.get("user")
        if self._policy.loaded or (user and user.origin.folder):
            self._recorder.policy(self._policy.loaded)
        self._app_call = app_call
        if self._setup.watch_rules:
            self._context.start(self._watch)

    async def before_command(self, app_call: ApplicationCall) -> None:
        """A command that starts just after an edit gets the new rules. It waits for no question.

        A question is put in the context of the latest command, which knows its chat or its client.
        """
        self._app_call = app_call
        if self._setup.watch_rules:
            await self._look()

    async def on_request(self, app_call: ApplicationCall) -> bool:
        """Whether anything changed. After trying every layer, it raises the first failure."""
        changed, failures = False, []
        for name in self._policy.layers:
            try:
                async with self._turn:
                    new = await self._read(name)
                if new is not None:
                    if self._needs_a_yes(new):
                        await self._ask(new, app_call)
                    await self._adopt(new)
                    changed = True
            except BrokerError as error:
                failures.append(self._note(error))
        if failures:
            raise failures[0]
        return changed

    async def _watch(self) -> None:
        while True:
            await anyio.sleep(INTERVAL)
            await self._look()

    async def _look(self) -> None:
        async with self._turn:
            for name in self._policy.layers:
                if self._policy.layers[name].stamp_now() == self._seen[name]:
                    continue
                try:
                    await self._settle(name)
                    if (new := await self._read(name)) is None:
                        continue
                    if self._needs_a_yes(new):
                        self._questions[name] = scope = anyio.CancelScope()
                        self._context.start(self._adopt_after_yes, new, scope)
                    else:
                        await self._adopt(new)
                except BrokerError as error:
                    self._setup.notify(str(self._note(error)))

    async def _settle(self, name: LayerName) -> None:
        """Wait until the files stand still, so that half of a save does not pass for an edit."""
        layer, before = self._policy.layers[name], None
        for _ in range(_MOST_WAITS):
            if (now := layer.stamp_now()) == before:
                return
            before = now
            await anyio.sleep(_SETTLE)

    async def _read(self, name: LayerName) -> Layer | None:
        """The layer as its files are now, or None if that is the one in force."""
        if question := self._questions.pop(name, None):
            question.cancel()
        old = self._policy.layers[name]
        stamp = old.stamp_now()
        try:
            new = await off_loop(old.again)
        except BrokerError:
            self._seen[name] = stamp
            raise
        self._seen[name] = stamp  # If this is cancelled sooner, the next look tries again.
        return None if new.describe() == old.describe() else new

    def _needs_a_yes(self, new: Layer) -> bool:
        """A file loses its mount when it is replaced, and the sandbox may get there first."""
        paths = changed_files(self._policy.layers[new.name], new)
        return not new.is_trusted and any(
            touches(path, self._writable.folders) or self._writable.can_write(path)
            for path in paths
        )

    async def _ask(self, new: Layer, app_call: ApplicationCall) -> None:
        shown = difference(self._policy.layers[new.name], new)
        outcome = await self._context.asking().about_rules(app_call, shown)
        if not outcome.allowed:
            paths = ", ".join(changed_files(self._policy.layers[new.name], new))
            raise RulesError(f"the sandbox could have written {printable(paths)}: {outcome.reason}")

    async def _adopt_after_yes(self, new: Layer, scope: anyio.CancelScope) -> None:
        assert self._app_call is not None
        with scope:
            try:
                await self._ask(new, self._app_call)
                await self._adopt(new)
            except BrokerError as error:
                self._setup.notify(str(self._note(error)))

    async def _adopt(self, new: Layer) -> None:
        """These are the bytes that were read and shown, whatever the files hold by now."""
        rules = self._policy.with_layer(new)
        if not self._recorder.policy(rules.loaded):
            raise RulesError("the audit log cannot be written")
        for grant in rules.grants:
            self._writable.add_grant(grant)
        self._policy.swap(rules, new)
        with anyio.CancelScope(shield=True):
            await self._on_swap()

    def _note(self, error: BrokerError) -> RulesError:
        failure = RulesError(f"the old rules stay in force: {error}")
        self._recorder.policy(self._policy.loaded, failure=str(error).partition("\n")[0])
        return failure
