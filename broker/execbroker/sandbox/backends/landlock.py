"""The Landlock backend: no namespaces and nothing to install, with seccomp for what it lacks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...base import locations
from ...base.paths import touches, within_any
from ...base.text import quote
from ...errors import SandboxError
from ..backend import Backend, Launch, own_words
from ..entries import Effect, Origin
from ..helpers import run_helper
from ..profile import Profile
from ..protect.stubs import Stubs
from ..table import Access

_OPTIONS = {Access.READ: "--read", Access.WRITE: "--write"}
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
_SHARED_MEMORY = "/dev/shm"  # semaphores live there: without it, no pool of Python processes
_ABSENT = (
    "this kernel has no Landlock. It takes Linux 5.13 or later with `landlock` in the `lsm=` boot "
    "option, and in a container a seccomp profile that allows it"
)

_GAPS = (
    "git's hooks and config in the workspace are writable, and git outside runs what they say",
    "the mode, group and times of your files outside the workspace can be changed",
    "the names in hidden folders and /tmp can be listed",
    "/dev/shm and your other terminals can be read and written",
    "host processes can be listed, and the priority of yours lowered",
)
# Each with the ABI that closes it.
_OLD_GAPS = (
    (
        9,
        "a command that sets out to can reach the machine's seqpacket sockets, under the shell "
        "gate its datagram sockets too, and with a grant of any socket all of them",
    ),
    (6, "abstract sockets of the machine's are as open as those with a path"),
    (6, "commands can signal your other processes, and outlive the session by killing its guard"),
    (2, "files cannot be renamed or linked from one folder to another"),
)


def kernel_abi(*options: str) -> int:
    """The kernel's Landlock version, or 0."""
    asked = [locations.native("execbroker-confine"), *options, "--abi"]
    return int(run_helper(asked).stdout or 0)


def socket_gaps(with_a_path: str) -> list[str]:
    """For a sandbox with mounts, which leaves only the machine's sockets to Landlock."""
    abstract = "a command with a grant of the network reaches the machine's abstract sockets"
    abi = kernel_abi()
    return [
        f"{gap}: stopping that takes Landlock ABI {needed}, and this kernel has {abi or 'none'}"
        for needed, gap in ((9, with_a_path), (6, abstract))
        if abi < needed
    ]


class Landlock(Backend):
    name = "landlock"
    denies_access = True
    no_network = "the Landlock sandbox has no network of its own"
    max_abi: int | None = None
    """With this, it acts as on an older kernel."""

    @property
    def _cap(self) -> list[str]:
        return [] if self.max_abi is None else ["--max-abi", str(self.max_abi)]

    @contextmanager
    def launch(self, profile: Profile, command: Sequence[str]) -> Iterator[Launch]:
        require_enforceable(profile)
        argv = [locations.native("execbroker-confine"), *self._cap, "--sandbox"]
        layout = {**profile.paths.layout, "/proc": Access.READ}
        if os.path.isdir(_SHARED_MEMORY):
            layout[os.path.realpath(_SHARED_MEMORY)] = Access.WRITE
        if profile.network:
            argv.append("--network")
            layout.setdefault(os.path.realpath("/etc/resolv.conf"), Access.READ)
        for path, access in layout.items():
            argv += [_OPTIONS.get(access, "--hide"), path]
        for path in profile.devices:
            argv += ["--device", os.path.realpath(path)]
        for name in _DEVICES:
            argv += ["--device", f"/dev/{name}"]
        for socket in profile.paths.paths(Effect.SOCKET):
            argv += ["--socket", socket]
        # A stub would hold nothing here, but links can still be put back at the end.
        with Stubs(profile.workspace) as stubs:
            stubs.restore_later(profile.paths)
            yield Launch([*argv, "--", *command], bars_user_namespaces=True)

    def explain(self, stderr: str) -> str:
        said = own_words(stderr)
        return f"Landlock cannot start the sandbox: {_ABSENT if 'no Landlock' in said else said}"

    def gaps(self) -> list[str]:
        abi = kernel_abi(*self._cap)
        if not abi:
            raise SandboxError(self.explain("no Landlock"))
        gaps = list(_GAPS)
        for needed, gap in _OLD_GAPS:
            if abi < needed:
                gaps.append(f"{gap}: that ends with Landlock ABI {needed}, and this is {abi}")
        if os.getuid() == 0:
            gaps.append(
                "as root, commands can read root's files and change the modes of the system's: "
                "run execbroker as an ordinary user"
            )
        return gaps


def require_enforceable(profile: Profile) -> None:
    """Landlock makes no hole in a writable folder, so nothing that needs one may lie there."""
    # The project's rules may: a session takes a change to them only after a yes.
    table, writable = profile.paths, (*profile.paths.writable, _SHARED_MEMORY)
    for path in (*profile.routes, *table.paths(Effect.PROTECT, origin=Origin.EXECBROKER)):
        if touches(path, writable):
            raise SandboxError(
                f"Landlock cannot keep {quote(path)} read-only inside a writable folder, and "
                "execbroker relies on it: keep rules, settings, logs and execbroker's installation "
                "outside the workspace and what grants write, or use bubblewrap"
            )
    for entry in table.select(Effect.PROTECT):
        is_wished = entry.origin in (Origin.SETTINGS, Origin.ADMINISTRATOR)
        if is_wished and within_any(path := entry.path, writable):
            raise SandboxError(
                f"Landlock cannot keep {quote(path)} read-only inside a writable folder: take it "
                "out of paths.protect, or use bubblewrap"
            )
    for path in table.paths(Effect.HIDE):
        if within_any(path, writable):
            raise SandboxError(
                f"Landlock cannot hide {quote(path)} inside a writable folder: move it, "
                "narrow the workspace or the grant, or use bubblewrap"
            )
