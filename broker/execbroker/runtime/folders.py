"""Opening a folder in a running session, as if the session had started with --read or --write."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct
from msgspec.structs import replace

from ..base.paths import links_to, within_any
from ..base.text import printable, quote
from ..base.threads import off_loop
from ..errors import SandboxError
from ..keeper.openable import require_openable
from ..keeper.places import Place, Places
from ..sandbox import Backend, Profile
from ..sandbox.backend import Upkeep
from ..sandbox.grants import granted_writable
from ..sandbox.home.caches import redirect_caches
from ..sandbox.opened_later import with_folder
from ..sandbox.table import Access
from ..setup import Setup

if TYPE_CHECKING:
    from .owner import Owner


class _Ready(Struct):
    """All that can fail has been done, and no command sees any of it yet."""

    folder: str
    profile: Profile
    backend: Backend
    granted: dict[Place, Profile] = {}
    drafts: dict[Upkeep, Callable[[], None]] = {}


async def open_folder(owner: Owner, path: str, *, write: bool) -> bool:
    """Open a folder or a file in every sandbox. Returns False if it was open already.

    `path` is absolute, with its links still in it. If this raises BrokerError, nothing is open.
    """
    places = owner.places
    async with places.paused() as sandboxes:
        setup = replace(owner.setup, workspace=places.workspace)
        with anyio.CancelScope(shield=True), ExitStack() as held:
            ready = await off_loop(_prepare, setup, places, sandboxes, path, write, held)
            if ready is None:
                return False
            # Whatever guards the folder must know of it before any command can write there.
            places.adopt(ready.profile, ready.backend)
            for place, profile in ready.granted.items():
                place.granted = profile
            if ready.folder in ready.profile.workspace.extra and write:
                owner.changes.add_folder(ready.folder)
            await owner.files.follow_profile()
            await places.upkeep.change(ready.drafts)
    return True


def _prepare(
    setup: Setup,
    places: Places,
    sandboxes: dict[Place, Upkeep | None],
    path: str,
    write: bool,
    held: ExitStack,
) -> _Ready | None:
    running, links = places.profile, links_to(path)
    folder, workspace = require_openable(setup, running, places.writable, path, write)
    if _is_open(running, folder, write) and links.keys() <= running.links.keys():
        return None
    setup = replace(setup, workspace=workspace)
    try:
        profile = with_folder(running, places.plan(setup), folder, links)
        written = granted_writable(setup.policy.grants, workspace).folders
        profile = redirect_caches(profile, written, profile.cache)
        ready = _Ready(folder, profile, setup.choose_backend())
        for place, upkeep in sandboxes.items():
            own = profile
            if place.granted:
                anew = places.widen_again(place, profile)
                own = ready.granted[place] = with_folder(place.granted, anew, folder, links)
            if upkeep:
                ready.drafts[upkeep] = upkeep.draft(own, folder, held)
    except (SandboxError, OSError) as error:
        raise SandboxError(f"cannot open {quote(path)}: {printable(str(error))}") from None
    if write and profile.paths.git:
        profile.paths.git.include(folder)
    return ready


def _is_open(profile: Profile, folder: str, write: bool) -> bool:
    workspace, access = profile.workspace, profile.paths.latest.lookup(folder).access
    if within_any(folder, workspace.folders):
        return True
    is_named = access is Access.READ and within_any(folder, workspace.read)
    return not write and (is_named or access is Access.OVERLAID)
