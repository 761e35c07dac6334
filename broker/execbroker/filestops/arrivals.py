"""Noticing protected files that appear without passing through the broker."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..base.paths import within
from ..base.text import quote
from ..decision.recorder import Recorder
from ..sandbox.protected_names import settings_of


class Arrivals:
    """Watches the project's settings at the top of the workspace."""

    def __init__(self, root: str, recorder: Recorder, renew_mounts: Callable[[], None]) -> None:
        self._recorder = recorder
        self._renew_mounts = renew_mounts
        self._root = root
        self._absent = [path for path in settings_of(root).values() if not os.path.lexists(path)]

    def expect(self, paths: list[str]) -> None:
        """These have come through the broker."""
        self._absent = [
            each
            for each in self._absent
            if not any(within(path, each) or within(each, path) for path in paths)
        ]

    def check(self, notify: Callable[[str], None]) -> None:
        """One that is new may be the user's own, so it stays."""
        for path in [path for path in self._absent if _holds_anything(path)]:
            self._absent.remove(path)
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
