"""Noticing protected files that appear without passing through the broker."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..base import content
from ..base.paths import within
from ..base.text import quote
from ..decision.recorder import Recorder
from ..sandbox.protect.project import settings_of
from ..sandbox.table import PathTable
from . import gitrerere


class Arrivals:
    """Watches the project's settings at the top of the workspace, and what leads git away."""

    def __init__(self, root: str, recorder: Recorder, renew_mounts: Callable[[], None]) -> None:
        self._recorder = recorder
        self._renew_mounts = renew_mounts
        self._root = root
        self._known = {path for path in settings_of(root) if os.path.exists(path)}
        self._expected: set[str] = set()
        self._doubts: dict[tuple[str, str], Callable[[], bool]] = {}

    def doubt(self, path: str, about: str, is_bad: Callable[[], bool]) -> None:
        """A link or pointer needed no question, but what it leads to can change afterwards."""
        self._doubts[path, about] = is_bad

    def expect(self, paths: list[str]) -> None:
        """These have come through the broker."""
        self._expected.update(paths)

    def check(self, notify: Callable[[str], None], table: PathTable) -> None:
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
        for (path, about), is_bad in list(self._doubts.items()):
            if not os.path.lexists(path):
                del self._doubts[path, about]
            elif is_bad():
                self._set_aside(path, notify)
        for path in gitrerere.strayed(table):
            self._set_aside(path, notify)

    def _set_aside(self, path: str, notify: Callable[[str], None]) -> None:
        aside = f".untrusted-{os.urandom(4).hex()}"
        try:
            with content.parent_of(path) as (folder, name):
                os.rename(name, name + aside, src_dir_fd=folder, dst_dir_fd=folder)
            done = f"it is now {quote(name + aside)}"
        except OSError as error:
            done = f"it cannot be renamed ({error.strerror}), so run no git there"
        self._recorder.note("protected", path=path, change="modify", action="found")
        notify(
            f"{quote(path.removeprefix(f'{self._root}/'))} has come to lead git to files that"
            f" nobody has reviewed: {done}"
        )


def _holds_anything(path: str) -> bool:
    if not os.path.lexists(path):
        return False
    if os.path.isdir(path) and not os.path.islink(path):
        return any(files for _, _, files in os.walk(path))
    return True
