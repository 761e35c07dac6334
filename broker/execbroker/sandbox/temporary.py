"""The /tmp and /var/tmp that all the sandboxes of a session share.

Some paths must be mounted inside them, such as TMPDIR or a workspace. One sandbox could rename the
folder above such a mount and leave a link there, to redirect the mount of the next. So each entry
at the top that leads to a mount is an *anchor*: a mount point in every sandbox of the session,
which none of them can move.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from ..base.paths import homes, visited, within, within_any
from ..errors import SandboxError
from .entries import Effect, Entry, Origin
from .profile import Profile
from .scratch import stand_in
from .table import Access, PathTable

VAR_TMP = "/var/tmp"


def _top(path: str, folder: str) -> str:
    return "/".join(path.split("/")[: folder.count("/") + 2])


def _mounted(profile: Profile) -> list[str]:
    effects = (Effect.WRITE, Effect.SHOW, Effect.SOCKET, Effect.CLOSE)
    return [*profile.paths.paths(*effects), *profile.links]


def share_temporary(profile: Profile, store: str, named: Iterable[str]) -> Profile:
    """The profile with the session's own folders, which are made in `store`.

    `named` has the paths that rules name. An entry of the machine's /var/tmp is closed, and not
    missing, if the profile, a rule or a variable names a path in it.
    """
    folders = [path for path in ("/tmp", VAR_TMP) if os.path.realpath(path) == path]
    folders = [path for path in folders if os.path.isdir(path)]
    table = profile.paths
    folders = [path for path in folders if _is_free(path, table)]
    mounted, named = _mounted(profile), list(named)
    values = [path for value in os.environ.values() for path in value.split(os.pathsep)]
    real = {*mounted, *table.paths(Effect.PROTECT), *homes()}
    used = [*named, *profile.routes]
    used += [path for path in values if path.startswith(f"{VAR_TMP}/")]
    temporary = {folder: stand_in(store, folder) for folder in folders}
    anchors: dict[str, None] = {}
    try:
        for folder, own in temporary.items():
            os.makedirs(own, exist_ok=True)
            os.chmod(own, 0o1777)
            paths = real | _passed(used, folder) if folder == VAR_TMP else {*mounted, *named}
            for path in sorted(path for path in paths if path.startswith(f"{folder}/")):
                top = _top(path, folder)
                if top not in anchors and _reserve(
                    top, own, path, path in mounted or _is_kept(top, table)
                ):
                    anchors[top] = None
    except OSError as error:
        raise SandboxError(f"cannot make the session's /tmp: {error.strerror}") from None
    links = {link: to for link, to in profile.links.items() if os.path.dirname(link) not in folders}
    entries = [Entry(path, Effect.PRIVATE, Origin.TEMPORARY, temporary[path]) for path in folders]
    for top in (top for top in anchors if _is_kept(top, table)):
        is_open = table.lookup(top).access is Access.READ
        entries.append(Entry(top, Effect.SHOW if is_open else Effect.CLOSE, Origin.TEMPORARY))
    return replace(profile.changed(entries), anchors=tuple(anchors), links=links)


def _is_free(folder: str, table: PathTable) -> bool:
    """Whether the user has neither opened nor hidden the machine's folder."""
    status = table.lookup(folder)
    is_named = status.opened_by or status.hidden_by or folder in table.names.workspace.read
    return status.access is Access.PRIVATE or not is_named


def _is_kept(top: str, table: PathTable) -> bool:
    """Whether the machine's entry is treated like any other folder, and not replaced."""
    return within(top, VAR_TMP) and not table.isolated


def _passed(paths: Iterable[str], folder: str) -> set[str]:
    """The entries in `folder` that opening these paths goes through."""
    found: set[str] = set()
    for path in set(paths):
        with suppress(OSError, ValueError):
            found.update(entry for entry, _ in visited(path) if within(entry, folder))
    return found


def _reserve(top: str, own: str, path: str, shown: bool) -> bool:
    """Make the entry in `own` that stands for `top`. Returns whether it is an anchor."""
    entry = f"{own}/{os.path.basename(top)}"
    try:
        mode = os.lstat(top).st_mode
    except OSError:
        if path == top:  # Nobody can tell yet whether it will be a file or a folder.
            return False
        mode = stat.S_IFDIR
    with suppress(FileExistsError):
        if stat.S_ISDIR(mode):
            os.mkdir(entry)
        elif shown and stat.S_ISLNK(mode):
            os.symlink(os.readlink(top), entry)
        elif shown:
            os.mknod(entry, 0o600)
    return stat.S_ISDIR(mode) or (shown and not stat.S_ISLNK(mode))


def unanchored(profile: Profile) -> dict[str, str]:
    """Each shared folder in which a widened profile needs a mount with no anchor, and that path."""
    return {
        folder: path
        for folder in profile.paths.paths(Effect.PRIVATE, origin=Origin.TEMPORARY)
        for path in _mounted(profile)
        if within(path, folder) and _top(path, folder) not in profile.anchors
    }


def keep_if_anchored(profile: Profile) -> Profile:
    """A widened profile does without the shared folders that are `unanchored`."""
    if not (lost := unanchored(profile)):
        return profile
    profile = profile.changed(
        drop=lambda e: e.origin is Origin.TEMPORARY and within_any(e.path, lost)
    )
    return replace(
        profile, anchors=tuple(top for top in profile.anchors if not within_any(top, lost))
    )
