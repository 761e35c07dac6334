"""The places where a session's commands run, each under a root keeper that starts on first use."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct
from msgspec.structs import replace

from ..base.tasks import Starter
from ..base.text import printable, quote
from ..base.threads import off_loop
from ..bash import find_bash
from ..decision.recorder import Recorder
from ..errors import SandboxError
from ..model import Grant, Where
from ..sandbox import Backend, Launch, Profile, Scratch, widen
from ..sandbox.build import granted_view, holds_credential, open_view
from ..sandbox.home.overlays import refresh
from ..sandbox.profile import Overlay
from ..sandbox.session_writable import SessionWritable
from ..sandbox.temporary import unanchored
from ..setup import Setup
from .root import RootKeeper

if TYPE_CHECKING:
    from ..decision.image import ImageView

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


class Place(Struct, frozen=True, eq=False):
    where: Where
    keeper: RootKeeper
    fresh: bool = False
    """Whether it is a sandbox for one command."""
    grant: Grant | None = None
    traced: bool = True
    """Whether the commands that start there are traced."""
    granted: Profile | None = None
    """The profile, if a grant has widened it."""


class Places:
    """The session's sandbox, the machine outside it, and a sandbox for each granted command."""

    def __init__(
        self,
        setup: Setup,
        scratch: Scratch,
        log: Path,
        writable: SessionWritable,
        recorder: Recorder,
        start: Starter,
    ) -> None:
        self._setup = setup
        self._scratch = scratch
        self.tmpdir = scratch.tmpdir
        self._log = log
        self.writable = writable
        self._recorder = recorder
        self._start = start
        self._backend: Backend | None = None
        self._prepared = False
        self._preparing = anyio.Lock(fast_acquire=True)
        self._fresh: set[Place] = set()
        self.backend_name = ""
        self.furnish: Callable[[Place, str], Awaitable[None]] | None = None
        """Is awaited for each new sandbox before its first job, with the backend's name."""
        self._private: dict[Place, Scratch] = {}
        self._warned: set[str] = set()
        self._views: dict[str, Profile] = {}
        self.stale: set[Overlay] = set()
        """The overlays whose real folders a command outside has changed, until `reprotect`."""
        self.host = Place("host", RootKeeper(start))
        self.sandbox = self._enclosed(lambda: self.profile, traced=setup.gate == "trace")

    async def prepare(self) -> None:
        """Work out `profile` and `image`, which can take long, away from the event loop.

        Only one caller does the work. A second could finish after the sandbox has started, and
        replace the profile with one that is based on files which the sandbox has changed.
        """
        if not self._prepared:
            async with self._preparing:
                if not self._prepared:
                    await off_loop(lambda: (self.profile, self.environment({})))
                    self._prepared = True

    @property
    def profile(self) -> Profile:
        """The profile of the session's sandbox. It changes only if `auto` falls back."""
        setup, view = self._setup, self._setup.view
        if view not in self._views:
            planned = setup.plan_view(self._default_profile, self._scratch)
            self._views[view] = open_view(planned, view, setup.policy.grants, self._scratch.held)
        return self._views[view]

    @property
    def installs(self) -> list[Overlay]:
        """The overlays for installs. There are none until a sandbox has needed the profile."""
        profile = self._views.get(self._setup.view)
        return [overlay for overlay in profile.overlays if overlay.installs] if profile else []

    @cached_property
    def _default_profile(self) -> Profile:
        shell = [find_bash()] if self._setup.gate == "shell" else []
        return self._setup.profile(self.tmpdir, self._log, *shell)

    @cached_property
    def image(self) -> ImageView | None:
        """Which programs are the image's, if commands run in containers."""
        if self._setup.sandbox != "container":
            return None
        from ..decision.image import ImageView

        self._backend = self._setup.choose_backend()
        return ImageView(self._backend, self._setup.policy, self.profile, self.writable.can_write)

    def environment(self, variables: dict[str, str], place: Place | None = None) -> dict[str, str]:
        """A sandboxed command's variables, given those that it would have on the machine."""
        if self.image and self._backend:
            variables = self._backend.environment(variables)
        profile = (place and place.granted) or self.profile
        if not profile.network and self._setup.view in ("bwrap", "container"):
            # The broker goes through the proxy. A client that did would hide its host from rules.
            kept = self._setup.settings.env.passthrough
            variables = {
                name: value
                for name, value in variables.items()
                if name.lower() not in _PROXY_VARIABLES or name in kept
            }
        return profile.environment(variables)

    def fresh(
        self, grant: Grant | None, traced: bool, adjust: Callable[[Profile], Profile] | None = None
    ) -> Place:
        """A sandbox for one command. Hand it to `release` when that is gone.

        `adjust` has the last word on the profile that a grant gives.
        """
        profile = self.profile
        if loss := self.loss():
            raise SandboxError(loss)
        if grant is None:
            place = self._enclosed(lambda: profile, traced=traced, fresh=True)
        else:
            wide = widen(profile, grant, self.writable.can_write)
            self.writable.add_grant(grant)
            self._warn_of_own_tmp(wide)
            private = Scratch(sweep=False) if holds_credential(grant, profile, wide) else None
            wide = granted_view(wide, (grant, *self._setup.policy.grants), private)
            wide = adjust(wide) if adjust else wide
            place = self._enclosed(
                lambda: wide, traced=traced, fresh=True, grant=grant, granted=wide
            )
            if private:
                self._private[place] = private
                self._scratch.held.callback(private.remove)
        self._fresh.add(place)
        return place

    def _warn_of_own_tmp(self, wide: Profile) -> None:
        """Such a command would otherwise succeed, and its files in /tmp vanish without a word."""
        if (path := unanchored(wide).get("/tmp")) and path not in self._warned:
            self._warned.add(path)
            self._setup.notify(
                f"a command whose grant names {quote(path)} gets a /tmp of its own, and its other"
                " files there are lost: use $TMPDIR for them, or name a folder that exists in a"
                " rule before the session starts"
            )

    def loss(self) -> str | None:
        """What to tell the user if one of the session's writable folders has been deleted."""
        names = {self.profile.cache: "cache", self.tmpdir: "TMPDIR"}
        for folder in self.profile.writable:
            if not os.path.exists(folder):
                return (
                    f"this session's {names.get(folder, 'folder')}, {quote(folder)}, has been"
                    " moved or deleted: start a new session"
                )
        return None

    def reprotect(self) -> None:
        """Protect again, in every sandbox, what a command outside it has replaced."""
        if self.stale:
            refresh(self.profile.namespace, self.stale)
            self.stale.clear()
        for place in (self.sandbox, *self._fresh):
            place.keeper.reprotect()

    async def release(self, place: Place) -> None:
        if place in self._fresh:
            await place.keeper.aclose()
            self._fresh.discard(place)
            if private := self._private.pop(place, None):
                await off_loop(private.remove)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for place in (self.sandbox, *self._fresh, self.host):
                stack.push_async_callback(place.keeper.aclose)

    def _enclosed(
        self,
        profile: Callable[[], Profile],
        *,
        traced: bool,
        fresh: bool = False,
        grant: Grant | None = None,
        granted: Profile | None = None,
    ) -> Place:
        enclose = partial(self._enclose, lambda: replace(profile(), stops=traced))
        notify = self._setup.notify
        keeper = RootKeeper(self._start, enclose, self._explain, notify, self._fall_back)
        place = Place(
            "sandbox" if grant is None else "grant", keeper, fresh, grant, traced, granted
        )
        keeper.furnish = partial(self._furnish, place)
        return place

    async def _furnish(self, place: Place) -> None:
        if self.furnish is not None:
            await self.furnish(place, self.backend_name)

    async def _fall_back(self) -> bool:
        """After a failed start: whether `auto` has another backend to try."""
        fallback, workspace = self._setup.fallback, self._setup.workspace
        if self._backend is None or fallback is None:
            return False
        if not await off_loop(fallback.is_needed, workspace):
            return False
        if self._backend and self._backend.name == "bwrap":
            self._backend = None
            self.writable.forget_sandbox()
        return True

    def _enclose(
        self, get_profile: Callable[[], Profile], argv: list[str]
    ) -> AbstractContextManager[Launch]:
        """The sandbox for `argv`: the application's own if it brings one, else the backend's."""
        setup, profile = self._setup, get_profile()
        if (own := setup.executor.sandbox_argv(argv, profile.writable)) is not None:
            if setup.isolated:
                raise SandboxError("an executor's own sandbox cannot isolate a session")
            self._begin("executor")
            return nullcontext(Launch(list(own)))
        self._backend = self._backend or setup.choose_backend()
        self._begin(self._backend.name)
        return self._backend.launch(get_profile(), argv)  # Choosing may have fallen back.

    def _begin(self, backend: str) -> None:
        """The protected files must be seen before any sandbox can change them."""
        self.backend_name = backend
        if not self.writable.has_sandbox:
            self.writable.add_sandbox(self.profile, self._setup.writable(self.profile, backend))
            self._recorder.sandbox(backend, self._setup.gate)

    def _explain(self, said: str) -> str:
        if self._backend is not None:
            return self._backend.explain(said)
        return f"the application's sandbox did not start: {printable(said) or 'it gave no reason'}"
