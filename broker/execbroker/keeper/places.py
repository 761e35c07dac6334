"""The places where a session's commands run, each under a root keeper that starts on first use."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from ..base.tasks import Starter
from ..base.text import printable
from ..bash import find_bash
from ..decision.recorder import Recorder
from ..model import Grant, Where
from ..sandbox import Backend, Launch, Profile, Writable, choose_backend, granted_writable, widen
from ..setup import Setup
from .root import RootKeeper

if TYPE_CHECKING:
    from ..decision.image import ImageView


class Place(Struct, frozen=True, eq=False):
    where: Where
    keeper: RootKeeper


class Places:
    def __init__(
        self, setup: Setup, tmpdir: str, log: Path, recorder: Recorder, start: Starter
    ) -> None:
        self._setup = setup
        self.tmpdir = tmpdir
        self._log = log
        self._recorder = recorder
        self._start = start
        self._backend: Backend | None = None
        self._reach: Writable | None = None
        self._grants = set(setup.grants)
        self._granted = granted_writable(self._grants, setup.workspace)
        self._fresh: set[Place] = set()
        self.host = Place("host", RootKeeper(start))
        self.sandbox = self._enclosed("sandbox", lambda: self.profile)

    @cached_property
    def profile(self) -> Profile:
        shell = [find_bash()] if self._setup.gate == "shell" else []
        return self._setup.profile(self.tmpdir, self._log, *shell)

    @cached_property
    def image(self) -> ImageView | None:
        """If commands run in containers."""
        setup, settings = self._setup, self._setup.settings
        if setup.sandbox != "container":
            return None
        from ..decision.image import ImageView
        from ..sandbox.backends.container import Container

        self._backend = Container(
            setup.workspace, settings.image, settings.engine, settings.lifetime
        )
        return ImageView(self._backend, setup.policy, self.profile, self.can_write)

    def can_write(self, path: str) -> bool:
        """Whether a sandbox of this session can, or one that a grant widens."""
        return self._granted.can_write(path) or bool(self._reach and self._reach.can_write(path))

    def fresh(self, grant: Grant | None) -> Place:
        """A sandbox for one command. Hand it to `release` when that is gone."""
        profile = self.profile
        if grant is not None:
            profile = widen(profile, grant, self.can_write)
            self._grants.add(grant)  # a host's own policy tells of its grants only by using them
            self._granted = granted_writable(self._grants, self._setup.workspace)
        place = self._enclosed("sandbox" if grant is None else "grant", lambda: profile)
        self._fresh.add(place)
        return place

    def reprotect(self) -> None:
        """Protect again, in every sandbox, what a command outside it has replaced."""
        for place in (self.sandbox, *self._fresh):
            place.keeper.reprotect()

    async def release(self, place: Place) -> None:
        if place in self._fresh:
            await place.keeper.aclose()
            self._fresh.discard(place)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for place in (self.sandbox, *self._fresh, self.host):
                stack.push_async_callback(place.keeper.aclose)

    def _enclosed(self, where: Where, profile: Callable[[], Profile]) -> Place:
        enclose = partial(self._enclose, profile)
        keeper = RootKeeper(
            self._start, enclose, self._explain, self._setup.notify, self._fall_back
        )
        return Place(where, keeper)

    def _fall_back(self) -> bool:
        """After a failed start: whether `auto` has another backend to try."""
        setup = self._setup
        if not (self._backend and setup.may_fall_back and setup.auto.refused(setup.workspace)):
            return False
        if self._backend.name == "bwrap":
            self._backend = self._reach = None
        return True

    def _enclose(
        self, get_profile: Callable[[], Profile], argv: list[str]
    ) -> AbstractContextManager[Launch]:
        setup, profile = self._setup, get_profile()
        hosts = setup.executor.sandbox_argv(argv, profile.writable)
        if hosts is None and self._backend is None and setup.may_fall_back:
            self._backend = setup.auto.backend(setup.workspace, setup.notify)
        if hosts is None and self.image is None:
            self._backend = self._backend or choose_backend(setup.sandbox, setup.workspace)
        if self._reach is None:  # it must see the files before any sandbox can change them
            known = self.profile
            name = self._backend.name if self._backend else "executor"
            self._reach = setup.reach(known, name) if hosts is None else Writable.of(known.writable)
            self._recorder.note("sandbox", sandbox=name, gate=setup.gate)
        if hosts is not None:
            return nullcontext(Launch(list(hosts)))
        assert self._backend is not None
        return self._backend.launch(profile, argv)

    def _explain(self, said: str) -> str:
        if self._backend is not None:
            return self._backend.explain(said)
        return f"the host's sandbox did not start: {printable(said) or 'it gave no reason'}"
