"""Turning a profile into the list of mounts that bubblewrap or a container needs."""

from __future__ import annotations

import os
import stat
from collections.abc import Container

from ...base.paths import ancestors
from ...base.text import quote
from ...errors import SandboxError
from ..profile import Access, Profile, access_at


def present_layout(profile: Profile) -> dict[str, Access]:
    """The layout without missing paths: mounting one would create it on the machine."""
    layout: dict[str, Access] = {}
    for path, access in profile.layout().items():
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            if access is not Access.WRITE:
                continue
            raise SandboxError(f"{quote(path)} has been moved or deleted") from None
        except OSError as error:
            # The sandbox could open up a folder that an earlier one closed.
            raise SandboxError(f"cannot protect {quote(path)}: {error.strerror}") from None
        if access is Access.WRITE and os.path.realpath(path) != path:
            raise SandboxError(f"{quote(path)} now leads through a link: start execbroker again")
        if not stat.S_ISLNK(status.st_mode) or os.path.exists(path):
            layout[path] = access
    return layout


def empty_anchors(profile: Profile, layout: dict[str, Access]) -> list[str]:
    """The anchors that `layout` has no mount for. Each must be a mount point all the same."""
    return [path for path in profile.anchors if path not in layout]


def protective(layout: dict[str, Access]) -> dict[str, Access]:
    """The mounts that only take access away, parents first: those that can be made from outside."""
    return {
        path: access
        for path, access in sorted(layout.items())
        if access is Access.HIDDEN
        or (path != "/" and access_at(layout, os.path.dirname(path)) is Access.WRITE)
        if access is not Access.PRIVATE
    }


def without_protection(layout: dict[str, Access], profile: Profile) -> dict[str, Access]:
    """The layout less the read-only paths and pins that can be mounted after the start."""
    later = {path for path, access in protective(layout).items() if access is not Access.HIDDEN}
    later.difference_update(profile.writable)
    first = layout.keys() - later
    first.update([folder for path in first for folder in ancestors(path)])
    return {path: access for path, access in layout.items() if path in first}


def pins(layout: dict[str, Access], loose: Container[str] = ()) -> dict[str, Access]:
    """The writable folders above each mount. Mounting them too keeps them from being renamed."""
    above = {folder for path in layout if path not in loose for folder in ancestors(path)}
    return {folder: Access.WRITE for folder in above if access_at(layout, folder) is Access.WRITE}
