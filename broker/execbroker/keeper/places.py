"""The places where a session's commands run, each under a root keeper that starts on first use."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct
from msgspec.structs import replace

from ..base import import_path
from ..base.paths import within_any
from ..base.tasks import Starter
from ..base.text import quote
from ..base.threads import off_loop
from ..bash import find_bash
from ..credentials.certificates import upstream
from ..credentials.certificates.session import Certificates
from ..credentials.keyring import Keyring
from ..decision.recorder import Recorder
from ..errors import BrokerError, SandboxError
from ..model import Grant, Where
from ..sandbox import Backend, Launch, Profile, Scratch, cache_owners, widen
from ..sandbox.backend import Upkeep
from ..sandbox.backends.unmanaged import ApplicationSandbox
from ..sandbox.build import caches_without_stops, fit_to_grant, holds_credential, open_caches
from ..sandbox.home.overlays import Refresher
from ..sandbox.temporary import unanchored
from ..sandbox.workspace import Workspace
from ..setup import Setup
from .root import RootKeeper
from .upkeep import SessionUpkeep

if TYPE_CHECKING:
    from ..decision.image import ImageView

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")

Adjust = Callable[[Profile, Profile], Profile]
"""Takes the session's profile and the one that a grant gives, and has the last word on that."""


class Place(Struct, eq=False):
    where: Where
    keeper: RootKeeper
    fresh: bool = False
    """Whether it is a sandbox for one command."""
    grant: Grant | None = None
    traced: bool = True
    """Whether the commands that start there are traced."""
    granted: Profile | None = None
    """The profile, if a grant has widened it."""
    adjust: Adjust | None = None


class Places:
    """The session's sandbox, the machine outside it, and a sandbox for each granted command."""

    def __init__(
        self, setup: Setup, scratch: Scratch, log: Path, recorder: Recorder, start: Starter
    ) -> None:
        self._setup = setup
        self.settings = setup.settings
        self._scratch = scratch
        self.tmpdir = scratch.tmpdir
        self._log = log
        self.writable = setup.session_writable()
        self.keyring = Keyring(setup, self.writable)
        self.certificates = Certificates(setup, scratch.path)
        self._recorder = recorder
        self._start = start
        self._chosen: Backend | None = None
        self._started: Backend | None = None
        self._prepared = self._closed = False
        self._preparing = anyio.Lock(fast_acquire=True)
        self._opening = anyio.Lock(fast_acquire=True)
        self._fresh: dict[Place, Scratch | None] = {}
        """The sandboxes for one command, each with its private folder if it has one."""
        self.on_start: Callable[[Place, type[Backend]], Awaitable[None]]
        """Is awaited for each new sandbox before its first job. The owner sets it."""
        self.worktrees: set[str] = set()
        """The folders that are open for new worktrees. Deleting one closes it, and is no loss."""
        self._warned: set[str] = set()
        self._profile: Profile | None = None
        self.upkeep = SessionUpkeep(start)
        self.host = Place("host", RootKeeper(start, self.upkeep))
        self.sandbox = self._enclosed(traced=setup.gate == "trace")

    async def prepare(self) -> None:
        """Work out `profile` and `image`, which can take long, away from the event loop.

        Only one caller does the work. A second could finish after the sandbox has started, and
        replace the profile with one that is based on files which the sandbox has changed.
        """
        if not self._prepared:
            async with self._preparing:
                if self._closed:
                    raise BrokerError("the session is closed")
                if not self._prepared:
                    await off_loop(self._prepare)
                    self._prepared = True

    def _prepare(self) -> None:
        _ = self.profile.paths.layout
        image = self._chosen if self.image else None
        self.certificates.prepare(self.profile, self.writable.folders, image)
        self.environment({})

    async def follow_rules(self) -> None:
        """After a reload, which may have opened the first host."""
        async with self._preparing:
            if self._prepared and not self._closed:
                try:
                    await off_loop(self._prepare)
                except SandboxError as error:
                    self._setup.notify(f"commands cannot use opened hosts: {error}")

    @property
    def profile(self) -> Profile:
        """The profile of the session's sandbox."""
        if self._profile is None:  # Python 3.11's `cached_property` has one lock for all sessions.
            setup, held = self._setup, self._scratch.held
            self.keyring.discover(held)
            fitted = self.plan(setup, lambda cache: cache_owners.hold(cache, held))
            self._profile = open_caches(fitted, setup.backend, setup.policy.grants, held)
            self.keyring.paths = self._profile.paths
            self.upkeep.overlays = Refresher(self._profile.installs, self._profile.namespace)
        return self._profile

    def plan(self, setup: Setup, hold: Callable[[str], object] = str) -> Profile:
        """The profile that a session with `setup` starts with, before its caches are made ready."""
        shell = [find_bash()] if setup.gate == "shell" else []
        default = self.keyring.hide_files(setup.profile(self.tmpdir, [self._log], shell))
        hold(default.cache)
        return self.keyring.show_placeholders(setup.fit(default, self._scratch))

    @property
    def workspace(self) -> Workspace:
        """It has the folders that have been opened since the start too."""
        return self._setup.workspace

    def cannot_open(self, path: str = "", write: bool = False) -> str | None:
        """Why no folder, or not this one, can be opened while the session runs. This is quick."""
        from .openable import require_openable

        try:
            require_openable(self._setup, self.profile, self.writable, path, write)
        except BrokerError as error:
            return str(error)
        return None

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[dict[Place, Upkeep | None]]:
        """Keep the profiles and the mounts as they are. Gives each sandbox's upkeep, if it runs."""
        await self.prepare()
        async with self._opening, AsyncExitStack() as stack:
            places = (self.sandbox, *self._fresh)
            found = {each: await stack.enter_async_context(each.keeper.paused()) for each in places}
            async with self.upkeep.paused():
                if self._closed:
                    raise BrokerError("the session is closed")
                yield found

    def adopt(self, profile: Profile, backend: Backend) -> None:
        """While it is `paused`, go over to a profile in which one more folder is open."""
        self._setup = replace(self._setup, workspace=profile.workspace)
        self._profile, self._chosen, self.keyring.paths = profile, backend, profile.paths
        self.writable.add_folders(profile)
        upstream.distrust(profile.paths.writable)
        if self.writable.has_sandbox:
            self.writable.add_sandbox(profile, backend.writable(profile))
            import_path.freeze(self._can_write_for_all)

    @property
    def backend(self) -> type[Backend]:
        """That of the latest sandbox, or else the one that the first is expected to have."""
        return type(self._started) if self._started else self._setup.backend

    @cached_property
    def image(self) -> ImageView | None:
        """Which programs are the image's, if commands run in containers."""
        if not self._setup.backend.has_image:
            return None
        from ..decision.image import ImageView

        self._chosen = self._setup.choose_backend()
        return ImageView(self._chosen, self._setup.policy, self.profile, self.writable.can_write)

    def environment(self, variables: dict[str, str], place: Place | None = None) -> dict[str, str]:
        """A sandboxed command's variables, given those that it would have on the machine."""
        if self.image and self._chosen:
            variables = self._chosen.environment(variables)
        profile = (place and place.granted) or self.profile
        if not profile.network and not self._setup.backend.no_network:
            # The broker goes through the proxy. A client that did would hide its host from rules.
            kept = self._setup.settings.env.passthrough
            variables = {
                name: value
                for name, value in variables.items()
                if name.lower() not in _PROXY_VARIABLES or name in kept
            }
        if not profile.network and not self.backend.no_network:
            variables = self.certificates.environment(variables)
        return profile.environment(
            self.keyring.environment(variables, place.grant if place else None)
        )

    async def untraced_environment(self, env: dict[str, str]) -> dict[str, str]:
        """`env`, with caches that work under `watch=False`."""
        return await off_loop(caches_without_stops, self.profile, self._setup.policy.grants, env)

    async def fresh(self, grant: Grant | None, traced: bool, adjust: Adjust | None = None) -> Place:
        """A sandbox for one command. Hand it to `release` when that is gone."""
        if loss := self.loss():
            raise SandboxError(loss)
        wide = private = None
        while True:
            usual = self.profile
            if grant is not None:
                wide, lost_tmp, private = await off_loop(self._widen, usual, grant, adjust, private)
                self.writable.add_grant(grant)
                self._warn_of_own_tmp(lost_tmp)
            async with self._opening:
                if usual is self.profile:  # Otherwise a folder has been opened meanwhile.
                    place = self._enclosed(traced, fresh=True, grant=grant)
                    place.granted, place.adjust, self._fresh[place] = wide, adjust, private
                    return place

    def widen_again(self, place: Place, usual: Profile) -> Profile:
        """What a granted sandbox would start with if the session's profile were `usual`."""
        assert place.grant is not None
        return self._widen(usual, place.grant, place.adjust, self._fresh.get(place))[0]

    def _widen(
        self, usual: Profile, grant: Grant, adjust: Adjust | None, private: Scratch | None
    ) -> tuple[Profile, str | None, Scratch | None]:
        """The profile, the path that costs it the session's /tmp, and its private folder."""
        wide = widen(usual, grant, self.writable.can_write)
        lost_tmp = unanchored(wide).get("/tmp")
        if private is None and holds_credential(grant, usual, wide):
            private = Scratch(sweep=False)
            self._scratch.held.callback(private.remove)
        wide = fit_to_grant(wide, (grant, *self._setup.policy.grants), private)
        return adjust(usual, wide) if adjust else wide, lost_tmp, private

    def _warn_of_own_tmp(self, path: str | None) -> None:
        """Such a command would otherwise succeed, and its files in /tmp vanish without a word."""
        if path and path not in self._warned:
            self._warned.add(path)
            self._setup.notify(
                f"a command whose grant names {quote(path)} gets a /tmp of its own, and its other"
                " files there are lost: use $TMPDIR for them, or name a folder that exists in a"
                " rule before the session starts"
            )

    def loss(self) -> str | None:
        """What to tell the user if one of the session's writable folders has been deleted."""
        names = {self.profile.cache: "cache", self.tmpdir: "TMPDIR"}
        for folder in self.profile.paths.writable:
            if not (os.path.exists(folder) or folder in self.worktrees):
                return (
                    f"this session's {names.get(folder, 'folder')}, {quote(folder)}, has been"
                    " moved or deleted: start a new session"
                )
        return None

    async def release(self, place: Place) -> None:
        if place in self._fresh:
            await place.keeper.aclose()
            if private := self._fresh.pop(place, None):
                await off_loop(private.remove)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for place in (self.sandbox, *self._fresh, self.host):
                stack.push_async_callback(place.keeper.aclose)
            self._closed = True
            with anyio.CancelScope(shield=True):
                async with self._preparing:  # What that opens must still close with the session.
                    pass

    def _enclosed(self, traced: bool, fresh: bool = False, grant: Grant | None = None) -> Place:
        def enclose(argv: list[str]) -> AbstractContextManager[Launch]:
            return self._enclose(place.granted, traced, argv)

        keeper = RootKeeper(self._start, self.upkeep, enclose, self._explain, self._setup.notify)
        place = Place("sandbox" if grant is None else "grant", keeper, fresh, grant, traced)
        keeper.prepare = lambda: self.on_start(place, self.backend)
        return place

    def _enclose(
        self, granted: Profile | None, traced: bool, argv: list[str]
    ) -> AbstractContextManager[Launch]:
        """The sandbox for `argv`: the application's own if it brings one, else the backend's."""
        setup, writable = self._setup, (granted or self.profile).paths.writable
        if (own := setup.executor.sandbox_argv(argv, writable)) is None:
            backend = self._chosen = self._chosen or setup.choose_backend()
        elif setup.isolated:
            raise SandboxError("an executor's own sandbox cannot isolate a session")
        else:
            backend = ApplicationSandbox(own)
        self._started = backend
        # The protected files must be seen before any sandbox can change them.
        if not self.writable.has_sandbox:
            self.writable.add_sandbox(self.profile, backend.writable(self.profile))
            self._recorder.sandbox(backend.name, setup.gate, confined=backend.confines)
        if backend.confines:
            import_path.freeze(self._can_write_for_all)
        profile = self.certificates.mounted(granted or self.profile)
        return backend.launch(replace(profile, stops=traced), argv)

    def _can_write_for_all(self, path: str) -> bool:
        """`can_write` alone counts /tmp too, where a sandbox changes only what it sees itself."""
        is_near = within_any(os.path.realpath(path), self.writable.folders)
        return is_near and self.writable.can_write(path)

    def _explain(self, said: str) -> str:
        assert self._started is not None
        return self._started.explain(said)
