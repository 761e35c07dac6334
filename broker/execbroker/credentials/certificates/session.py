"""When a session's sandboxes get the broker's authority. What that takes is imported only then."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...errors import SandboxError
from ...sandbox import Backend, Profile
from ...sandbox.system_files import CERTIFICATES
from ...setup import Setup
from . import upstream

if TYPE_CHECKING:
    from .bundle import Bundle


class Certificates:
    """`scratch` is the session's private folder."""

    def __init__(self, setup: Setup, scratch: str) -> None:
        self._setup = setup
        self._folder = f"{scratch}/certificates"
        self._is_mounted = False
        self._bundle: Bundle | None = None
        self.came_late = False
        """Whether a sandbox started without the authority, which a reload has added since."""

    def prepare(self, profile: Profile, writable: Iterable[str], image: Backend | None) -> None:
        """Call this before the first sandbox starts, and after each reload. It may block.

        A program reads its variables once, so a session that has hosts and watches its rules is
        made ready at once. Any other gets an empty folder, which a reload may fill.
        """
        upstream.distrust((*writable, *profile.paths.writable))
        setup, is_first = self._setup, not self._is_mounted
        is_wanted = setup.policy.opens_hosts or (setup.watch_rules and setup.policy.gives_hosts)
        if setup.builtin_backend.no_network or self._bundle:
            return
        if is_first:
            try:
                os.makedirs(self._folder, 0o700, exist_ok=True)
            except OSError as error:
                raise SandboxError(f"cannot make {self._folder}: {error.strerror}") from None
        if is_wanted:
            from .bundle import Bundle
            from .settings import ToolSettings
            from .sources import Image, Machine

            files = Image(profile, image) if image else Machine(profile)
            variables = image.environment(dict(os.environ)) if image else dict(os.environ)
            self._bundle = Bundle(self._folder, files, ToolSettings(profile), variables, is_first)
            self.came_late = not is_first
        self._is_mounted = True

    def mounted(self, profile: Profile) -> Profile:
        """The profile of a sandbox that is about to start."""
        upstream.distrust(profile.paths.writable)
        if profile.network or not self._is_mounted:
            return profile
        covers = self._bundle.covers if self._bundle else {}
        return replace(profile, certificates={CERTIFICATES: self._folder} | covers)

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """`variables`, for a sandbox whose connections go through the broker."""
        return self._bundle.environment(variables) if self._bundle else variables

    def removed(self, variables: dict[str, str]) -> dict[str, str]:
        """Those of a sandbox's variables that still hold where it has not got the certificates."""
        return self._bundle.removed(variables) if self._bundle else variables
