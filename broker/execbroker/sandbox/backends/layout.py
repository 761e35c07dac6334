"""Turning a profile into the list of mounts that bubblewrap or a container needs."""

from __future__ import annotations

import os

from ...base.paths import ancestors
from ...base.text import quote
from ...errors import SandboxError
from ..profile import Access, Profile, access_at


def present_layout(profile: Profile) -> dict[str, Access]:
    """The layout without missing paths: mounting one would create it on the machine."""
    layout: dict[str, Access] = {}
    for path, access in profile.layout().items():
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            if access is not Access.WRITE:
                continue
            raise SandboxError(f"{quote(path)} has been moved or deleted") from None
        except OSError as error:
            # The sandbox could open up a folder that an earlier one closed.
            raise SandboxError(f"cannot protect {quote(path)}: {error.strerror}") from None
        if access is Access.WRITE and os.path.realpath(path) != path:
            raise SandboxError(f"{quote(path)} now leads through a link: start execbroker again")
        if os.path.exists(path):
            layout[path] = access
    return layout


def pins(layout: dict[str, Access]) -> dict[str, Access]:
    """The writable folders above each mount. Mounting them too keeps them from being renamed."""
    above = {folder for path in layout for folder in ancestors(path)}
    return {folder: Access.WRITE for folder in above if access_at(layout, folder) is Access.WRITE}
