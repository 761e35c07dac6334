"""Opening a folder in a running session, as if the session had started with --read or --write."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Protocol

import anyio
from msgspec import Struct
from msgspec.structs import replace

from ..base.paths import links_to, within_any
from ..base.text import printable, quote
from ..base.threads import off_loop
from ..errors import SandboxError
from ..escalation.context import Context
from ..keeper.openable import require_openable
from ..keeper.places import Place, Places
from ..sandbox import Backend, Profile, Scratch
from ..sandbox.backend import Upkeep
from ..sandbox.entries import Effect, Origin
from ..sandbox.grants import granted_writable
from ..sandbox.home.caches import redirect_caches
from ..sandbox.opened_later import with_folder, without_folder
from ..sandbox.table import Access
from ..setup import Setup

if TYPE_CHECKING:
    from ..filestops.stops import FileStops
    from ..undo.recording.session import Changes

_Sandboxes = dict[Place, Upkeep | None]


class FolderOwner(Context, Protocol):
    """The session's `Owner`, with the parts that must learn of a folder."""

    changes: Changes
    scratch: Scratch

    @property
    def files(self) -> FileStops: ...


class _Ready(Struct):
    """All that can fail has been done, and no command sees any of it yet."""

    profile: Profile
    backend: Backend
    granted: dict[Place, Profile] = {}
    drafts: dict[Upkeep, Callable[[], None]] = {}


async def open_folder(owner: FolderOwner, path: str, *, write: bool) -> bool:
    """Open a folder or a file in every sandbox. Returns False if it was open already.

    `path` is absolute, with its links still in it. If this raises BrokerError, nothing is open,
    unless the last step failed in a sandbox, which has then been ended.
    """
    return await _change(owner, partial(_opening, path, write))


async def close_folder(owner: FolderOwner, folder: str) -> None:
    """Close a folder that was opened to write, and has been deleted since."""
    await _change(owner, partial(_closing, folder))


async def _change(
    owner: FolderOwner, prepare: Callable[[Setup, Places, _Sandboxes, ExitStack], _Ready | None]
) -> bool:
    places = owner.places
    async with places.paused() as sandboxes:
        setup = replace(owner.setup, workspace=places.workspace)
        with anyio.CancelScope(shield=True), ExitStack() as held:
            ready = await off_loop(prepare, setup, places, sandboxes, held)
            if ready is None:
                return False
            # Whatever guards the folder must know of it before any command can write there.
            places.adopt(ready.profile, ready.backend)
            for place, profile in ready.granted.items():
                place.granted = profile
            if finder := ready.profile.paths.git:
                own = ready.profile.paths.paths(Effect.WRITE, origin=Origin.SESSION)
                await off_loop(finder.set_writable, own)
            for folder in {*places.workspace.extra} - {*setup.workspace.extra}:
                owner.changes.add_folder(folder)
            await owner.files.follow_profile()
            await places.upkeep.change(ready.drafts)
            for place, upkeep in sandboxes.items():
                if upkeep and place.keeper.failure:
                    raise SandboxError(place.keeper.failure)
    return True


def _opening(
    path: str, write: bool, setup: Setup, places: Places, sandboxes: _Sandboxes, held: ExitStack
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
        ready = _Ready(profile, setup.choose_backend())
        for place, upkeep in sandboxes.items():
            own = profile
            try:
                if place.granted:
                    anew = places.widen_again(place, profile)
                    own = ready.granted[place] = with_folder(place.granted, anew, folder, links)
                if upkeep:
                    ready.drafts[upkeep] = upkeep.draft(own, folder, held)
            except (SandboxError, OSError):
                if not place.keeper.is_closed:  # Otherwise its command has ended meanwhile.
                    raise
    except (SandboxError, OSError) as error:
        raise SandboxError(f"cannot open {quote(path)}: {printable(str(error))}") from None
    return ready


def _closing(
    folder: str, setup: Setup, places: Places, sandboxes: _Sandboxes, held: ExitStack
) -> _Ready | None:
    if folder not in setup.workspace.extra:
        return None
    ready = _Ready(without_folder(places.profile, folder), setup.choose_backend())
    for place, upkeep in sandboxes.items():
        own = ready.profile
        if place.granted:
            own = ready.granted[place] = without_folder(place.granted, folder)
        if upkeep:
            ready.drafts[upkeep] = partial(upkeep.forget, own, folder)
    return ready


def _is_open(profile: Profile, folder: str, write: bool) -> bool:
    workspace, access = profile.workspace, profile.paths.latest.lookup(folder).access
    if within_any(folder, workspace.folders):
        return True
    is_named = access is Access.READ and within_any(folder, workspace.read)
    return not write and (is_named or access is Access.OVERLAID)
