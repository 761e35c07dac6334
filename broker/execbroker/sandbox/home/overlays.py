"""Mounting the overlays through which a workspace sees the user's caches and installed tools.

Linux leaves the behaviour of two overlays with one upper folder undefined. So the first session of
a workspace mounts them in a namespace, and each later one opens that namespace through the
descriptor of a session that is still running. The overlays last as long as any such descriptor.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import stat
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from ...base import locations
from ...base.locks import lock
from ...errors import SandboxError
from ..entries import Effect
from ..helpers import keep_to_pass, run_helper
from ..profile import Overlay, Profile
from ..protect.stubs import Stubs
from ..scratch import empty_folder
from .outdated import drop_outdated

_PATIENCE = 10  # seconds for another session to finish mounting
_TRASH = "trash"


def overlays_folder() -> str:
    """No sandbox may see this folder, where an overlay is mounted with nothing over its secrets."""
    return f"{os.path.realpath(locations.cache_dir())}/layers"


def store_of(cache: str) -> str:
    """Where the workspace whose own cache is `cache` keeps what it changes in the home folder."""
    return f"{overlays_folder()}/{os.path.basename(cache)}"


def overlay_folder(cache: str, real: str) -> str:
    """Where the workspace whose own cache is `cache` keeps its changes to the folder `real`."""
    name = os.path.basename(real).lstrip(".")
    return f"{store_of(cache)}/{name}-{locations.path_key(real, 8)}"


def needed_paths(profile: Profile) -> list[str]:
    """The protected and shown paths, whose view no overlay may let a sandbox change."""
    entries = profile.paths.select(Effect.PROTECT, Effect.SHOW, Effect.SOCKET)
    return [
        each.path
        for each in entries
        if not (each.origin.is_incidental or each.path in profile.workspace.read)
    ]


def is_replaced(overlay: Overlay, path: str, real: os.stat_result) -> bool:
    """Whether a sandbox has changed or removed the machine's `path`, whose status is `real`."""
    try:
        own = os.lstat(f"{overlay.folder}/upper{path.removeprefix(overlay.real)}")
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return not (stat.S_ISDIR(own.st_mode) and stat.S_ISDIR(real.st_mode))


def mount_overlays(profile: Profile, stack: ExitStack) -> Profile:
    """The profile with those of its overlays that this machine can mount, until `stack` closes."""
    if profile.overlays:
        with suppress(OSError), ExitStack() as held:
            stubs = held.enter_context(Stubs(profile.workspace))
            for overlay in profile.installs:
                with suppress(SandboxError):  # Only that overlay is lost.
                    stubs.hold(overlay.real, None)
            namespace, mounted = _open(profile.overlays, held)
            if overlays := [overlay for overlay in profile.overlays if _key(overlay) in mounted]:
                stack.push(held.pop_all())
                return replace(profile.with_overlays(overlays), namespace=namespace)
    return profile.with_overlays(())


class Refresher:
    """Shows running sandboxes what has been installed outside, which an overlay would miss.

    It learns of that from the times of the real folders, and from the commands that escalate.
    """

    def __init__(self, installs: Sequence[Overlay] = (), namespace: int = -1) -> None:
        self.installs = installs
        self._namespace = namespace
        self._seen = {overlay: _stamps(overlay.real) for overlay in installs}

    def note(self, path: str) -> None:
        """A command outside the sandbox changes `path`."""
        for overlay in self._seen:
            if overlay.takes(path):
                self._seen[overlay] = []

    def stale(self) -> list[Overlay]:
        return [overlay for overlay, seen in self._seen.items() if _stamps(overlay.real) != seen]

    def refresh(self) -> None:
        """Make the stale overlays look at their real folders afresh, in every sandbox."""
        if not (stale := self.stale()):
            return
        self._seen |= {overlay: _stamps(overlay.real) for overlay in stale}
        for overlay in stale:
            drop_outdated(overlay, _trash(overlay))
        argv = [locations.native("execbroker-overlays"), "refresh", str(self._namespace)]
        argv += (overlay.folder for overlay in stale)
        with suppress(OSError, subprocess.TimeoutExpired):  # The view is then only out of date.
            run_helper(argv, _PATIENCE, pass_fds=[self._namespace])


def _stamps(real: str) -> list[int]:
    """When each of the folders that an install adds to was last changed."""
    stamps = []
    packages = []
    with suppress(OSError):
        packages = [f"lib/{n}/site-packages" for n in os.listdir(f"{real}/lib") if "python" in n]
    for name in (".", "bin", "lib/node_modules", *packages):
        with suppress(OSError):
            stamps.append(os.stat(f"{real}/{name}").st_ctime_ns)
    return stamps


def _key(overlay: Overlay) -> str:
    """Sessions share an overlay only if they agree on what it hides and what is mounted over it."""
    return hashlib.sha256(ascii(overlay).encode()).hexdigest()


def _open(overlays: Sequence[Overlay], held: ExitStack) -> tuple[int, list[str]]:
    store = os.path.dirname(overlays[0].folder)
    users = f"{store}/users"
    for folder in (users, f"{store}/{_TRASH}"):
        os.makedirs(folder, 0o700, exist_ok=True)
    with open(f"{store}/mounted", "a+") as record:
        lock(record.fileno(), _PATIENCE)
        in_use = keep_to_pass(os.open(users, os.O_RDONLY | os.O_DIRECTORY), held)
        try:
            fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            namespace = _join(users, held)
            record.seek(0)
            mounted = record.read().split()
        else:
            empty_folder(users)
            namespace, mounted = _mount(overlays, held)
            record.truncate(0)
            record.write("\n".join(mounted))
        fcntl.flock(in_use, fcntl.LOCK_SH)
        entry = f"{users}/{os.fstat(namespace).st_ino}-{os.urandom(8).hex()}"
        os.symlink(f"/proc/{os.getpid()}/fd/{namespace}", entry)
        held.callback(_leave, entry, os.getpid())
    return namespace, mounted


def _leave(entry: str, owner: int) -> None:
    if os.getpid() == owner:  # A fork of the application leaves it alone.
        with suppress(OSError):
            os.unlink(entry)


def _join(users: str, held: ExitStack) -> int:
    for name in os.listdir(users):
        entry, inode = f"{users}/{name}", name.partition("-")[0]
        with suppress(OSError):  # That session was killed, or runs in another container.
            if os.readlink(os.readlink(entry)) == f"mnt:[{inode}]":
                namespace = keep_to_pass(os.open(entry, os.O_RDONLY | os.O_NONBLOCK), held)
                if str(os.fstat(namespace).st_ino) == inode:
                    return namespace
    raise OSError("the session that has mounted the caches is out of reach")


def _mount(overlays: Sequence[Overlay], held: ExitStack) -> tuple[int, list[str]]:
    argv = [locations.native("execbroker-overlays"), "mount"]
    for overlay in overlays:
        _prepare(overlay)
        argv += [overlay.real, overlay.folder, *overlay.masked, "/"]
    with subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={},
        start_new_session=True,
    ) as helper:
        assert helper.stdout is not None
        worked = helper.stdout.readline().decode().strip()
        if "1" not in worked:
            raise OSError("this machine mounts no overlay for an ordinary user")
        namespace = keep_to_pass(os.open(f"/proc/{helper.pid}/ns/mnt", os.O_RDONLY), held)
    for overlay in overlays:
        # The kernel makes these with no permissions, which would stop `rm -r ~/.cache`.
        for name in ("work", "work/incompat", "work/incompat/volatile"):
            with suppress(OSError):
                os.chmod(f"{overlay.folder}/work/{name}", 0o700)
    return namespace, [
        _key(overlay) for overlay, ok in zip(overlays, worked, strict=True) if ok == "1"
    ]


def _trash(overlay: Overlay) -> str:
    return f"{os.path.dirname(overlay.folder)}/{_TRASH}"


def _prepare(overlay: Overlay) -> None:
    """No sandbox of the workspace has the overlay now, so its folders are safe to change."""
    trash = _trash(overlay)
    for name in ("upper", "work", "mask", "view"):
        if not os.path.isdir(f"{overlay.folder}/{name}"):
            os.makedirs(f"{overlay.folder}/{name}", 0o700)
    os.chmod(f"{overlay.folder}/upper", 0o700)
    if overlay.installs:
        drop_outdated(overlay, trash)
    for name in overlay.covered:
        with suppress(FileNotFoundError):
            found = _in_the_way(f"{overlay.folder}/upper", name)
            os.rename(found, f"{trash}/{os.urandom(8).hex()}")
    # The kernel refuses a work folder that a volatile overlay has used.
    for name in os.listdir(work := f"{overlay.folder}/work"):
        with suppress(OSError):  # Moving a folder writes in it.
            os.chmod(f"{work}/{name}", 0o700)
        os.rename(f"{work}/{name}", f"{trash}/{os.urandom(8).hex()}")


def empty_trash(profile: Profile) -> None:
    """Remove what mounting the overlays has set aside. No command needs to wait for this."""
    if profile.overlays:
        with suppress(OSError):  # Another session is at it too.
            empty_folder(f"{store_of(profile.cache)}/{_TRASH}")


def _in_the_way(upper: str, name: str) -> str:
    """What an earlier sandbox left in the place of the covered path `name`, or of a folder above.

    A mount would follow a link there. A folder that was made anew could be renamed, and the mount
    with it, whereas one that shows the user's files cannot.
    """
    path = upper
    for part in name.split("/"):
        status = os.lstat(path := f"{path}/{part}")
        if not stat.S_ISDIR(status.st_mode):
            break
        os.chmod(path, stat.S_IMODE(status.st_mode) | 0o700)
        if "user.overlay.opaque" in os.listxattr(path):
            break
    return path
