"""Noticing protected files that appear without passing through the broker."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..base.paths import within
from ..base.text import quote
from ..decision.recorder import Recorder
from ..sandbox.protect.project import settings_of


class Arrivals:
    """Watches the project's settings at the top of the workspace."""

    def __init__(self, root: str, recorder: Recorder, renew_mounts: Callable[[], None]) -> None:
        self._recorder = recorder
        self._renew_mounts = renew_mounts
        self._root = root
        self._known = {path for path in settings_of(root) if os.path.exists(path)}
        self._expected: set[str] = set()

    def expect(self, paths: list[str]) -> None:
        """These have come through the broker."""
        self._expected.update(paths)

    def check(self, notify: Callable[[str], None]) -> None:
        """One that is new may be the user's own, so it stays."""
        for path, real in settings_of(self._root).items():
            if path in self._known or not _holds_anything(real):
                continue
            self._known.add(path)
            if any(within(x, y) or within(y, x) for x in (path, real) for y in self._expected):
                continue
            self._renew_mounts()
            self._recorder.note("protected", path=path, change="create", action="found")
            notify(
                f"{quote(path.removeprefix(f'{self._root}/'))} has appeared, and can make programs"
                " run outside the sandbox: look at it if you did not create it"
            )


def _holds_anything(path: str) -> bool:
    if not os.path.lexists(path):
        return False
    if os.path.isdir(path) and not os.path.islink(path):
        return any(files for _, _, files in os.walk(path))
    return True
