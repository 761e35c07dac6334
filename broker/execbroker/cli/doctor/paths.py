"""The check that lists what a sandbox can read here, and why."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from ...base.paths import short
from ...base.text import quote
from ...sandbox import Scratch
from ...sandbox.entries import Effect, Origin
from ...sandbox.profile import Profile
from ...sandbox.table import Access
from ..options import load_setup


def check_paths(args: argparse.Namespace) -> Iterator[str]:
    setup, scratch = load_setup(args), Scratch()
    try:
        if not setup.backend.follows_table:
            yield "all your files are open"
            return
        if setup.backend.has_image:
            yield "a container has its image, the workspace, and what --read and --write name"
            return
        profile = setup.fit(setup.profile(scratch.tmpdir), scratch)
    finally:
        scratch.remove()
    rows: dict[str, dict[str, None]] = {}
    for why, path, how in _open_paths(profile):
        rows.setdefault(why, {})[_shown(path) + how] = None
    lines = (f"{why}: {', '.join(paths)}" for why, paths in rows.items())
    yield "\n".join(["these are open, and --read DIR opens more", *lines])


def _shown(path: str) -> str:
    return f"~{quote(rest)}" if (rest := short(path).removeprefix("~")) != path else quote(path)


def _open_paths(profile: Profile) -> Iterator[tuple[str, str, str]]:
    table = profile.paths.current()
    yield from (("writable", path, "") for path in profile.workspace.folders)
    for entry in table.select(Effect.SHOW, Effect.HIDE):
        status = table.lookup(entry.path)
        if entry.effect is Effect.HIDE:
            if entry.text is not None and status.hidden_by is entry:
                yield entry.why, entry.path, " (a copy)"
        elif status.mount == entry.path and entry.origin is not Origin.OVERLAY:
            how = " (an overlay)" if status.access is Access.OVERLAID else ""
            if status.access is not Access.HIDDEN:
                yield entry.why or entry.origin.name.lower(), entry.path, how
    for path in profile.dot_folders.existing() if profile.dot_folders else ():
        yield "made by this workspace's commands", path, ""
