"""The profile of a running sandbox in which one more folder is opened.

What lies in the folder comes from the profile that a new session would start with. The rest stays
as it is, since commands have had the chance to change the files that it was made from.
"""

from __future__ import annotations

import dataclasses
import os
import stat

from msgspec.structs import replace

from ..base.paths import ancestors, within, within_any
from ..base.text import quote
from ..errors import SandboxError
from .entries import Effect, Entry, Origin
from .home.credentials import holds_no_secret
from .profile import Profile
from .table import Access, Names


def with_folder(running: Profile, anew: Profile, folder: str, links: dict[str, str]) -> Profile:
    """`anew` has `folder` open. `links` are those on the way there, as the user has spelled it."""
    old, is_written = running.paths.latest, folder in anew.workspace.extra
    overlays = (x for x in running.overlays if not (is_written and within(x.real, folder)))
    running = replace(running, paths=old).with_overlays(overlays)
    way = {folder, *ancestors(folder)}
    anchors = [top for top in anew.anchors if top in way and top not in running.anchors]
    anchors = [top for top in anchors if old.lookup(top).source]
    for top in anchors:
        _require_free(old.lookup(top).on_machine, top)

    def is_taken(entry: Entry) -> bool:
        if entry.origin is Origin.TEMPORARY:
            return entry.path in anchors
        # A repository that commands have made keeps doing without mounts.
        is_known = entry.origin is Origin.GIT and within_any(entry.path, old.writable)
        return within(entry.path, folder) and entry.origin is not Origin.OVERLAY and not is_known

    taken = [entry for entry in anew.paths.entries if is_taken(entry)]
    hidden = {entry.path for entry in taken if entry.effect is Effect.HIDE}

    def is_outdated(entry: Entry) -> bool:
        if not within(entry.path, folder) or entry.origin in (Origin.OVERLAY, Origin.TEMPORARY):
            return False
        if entry.effect is Effect.HIDE:
            return entry.path in hidden or entry.origin is Origin.TOOL or holds_no_secret(entry)
        return entry.effect is Effect.CLOSE or entry.origin is Origin.TOOL

    table = running.paths.changed([*taken, *_cache_of_tools(running, folder)], drop=is_outdated)
    names = Names(anew.workspace, {**old.names.patterns, **anew.paths.names.patterns})
    links = {at: to for at, to in anew.links.items() if at in links or within(at, folder)}
    return replace(
        running,
        paths=dataclasses.replace(table, names=names),
        links=running.links | links,
        anchors=(*running.anchors, *anchors),
    )


def without_folder(running: Profile, folder: str) -> Profile:
    """The profile less a writable folder that is gone. What closes a path there stays."""
    old = running.paths.latest
    extra = tuple(path for path in running.workspace.extra if path != folder)
    names = replace(old.names, workspace=replace(running.workspace, extra=extra))
    opens = (Effect.WRITE, Effect.SHOW, Effect.CLOSE)
    table = old.changed(drop=lambda x: within(x.path, folder) and (x.effect in opens or x.stub))
    anchors = tuple(top for top in running.anchors if top != folder)
    return replace(running, paths=dataclasses.replace(table, names=names), anchors=anchors)


def _cache_of_tools(running: Profile, folder: str) -> list[Entry]:
    """Running commands make their own folders in ~/.cache, which they can only while it is closed.

    A new session would get an overlay there, but none can be mounted later.
    """
    cache = os.path.realpath(running.cache_env.get("XDG_CACHE_HOME", "/"))
    is_inside = cache != folder and within(cache, folder)
    if is_inside and running.dot_folders and running.paths.lookup(cache).access is Access.HIDDEN:
        return [Entry(cache, Effect.CLOSE, Origin.SYSTEM)]
    return []


def _require_free(own: str, top: str) -> None:
    """`own` is what the session has in place of `top`. Commands may have put anything there."""
    status = os.lstat(own)
    if os.path.isdir(top):
        is_free = stat.S_ISDIR(status.st_mode) and not os.listdir(own)
    else:
        is_free = stat.S_ISREG(status.st_mode) and not status.st_size
    if not is_free:
        raise SandboxError(f"commands have files of their own at {quote(top)}: move those")
