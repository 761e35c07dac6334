"""The bubblewrap backend: namespaces and mounts, with Landlock for the machine's sockets."""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from ...base import locations
from ...base.paths import homes
from ...settings import Settings
from .. import system_files
from ..backend import Backend, Launch, reach_of, trusted_program
from ..entries import Effect
from ..helpers import keep_to_pass, run_helper
from ..home.tools import blank_text
from ..profile import Profile
from ..protect.stubs import Stubs
from ..table import Access
from ..workspace import Workspace
from . import bwrap_causes
from .landlock import socket_gaps
from .layout import Layout, present_layout, without_protection
from .upkeep import Mounts

_PRIVATE = {"/tmp": ["--perms", "1777", "--tmpfs"], "/proc": ["--proc"], "/dev": ["--dev"]}
# execbroker-reprotect takes a settings file's text from here, if it must mount that again.
_SPARES = "/run/.execbroker"
# Root may write these by ownership alone, with no capability. bubblewrap itself covers
# sysrq-trigger, irq and bus, but passes over /proc/sys, whose top folder is not writable.
_KERNEL_CONTROLS = ("sys", "acpi", "asound", "driver", "dynamic_debug", "fs", "mtrr", "scsi")


class Bubblewrap(Backend):
    name = "bwrap"
    mounts = overlays = shares_tmp = True

    def __init__(self, workspace: Workspace | None, settings: Settings | None = None) -> None:
        super().__init__(workspace, settings)
        self.program = _find(workspace)
        text, setuid = _read(self.program)
        # Only some launches use --perms, which came with 0.5, so one that works proves nothing.
        if b"--unshare-all" in text and b"--perms" not in text:
            raise bwrap_causes.too_old()
        self._bars_userns = not setuid and b"--disable-userns" in text

    @contextmanager
    def launch(self, profile: Profile, command: Sequence[str]) -> Iterator[Launch]:
        confine = [locations.native("execbroker-confine"), "--scope"]
        for socket in profile.paths.paths(Effect.SOCKET):
            confine += ["--socket", socket]
        argv = self._namespaces(profile.network)
        with ExitStack() as stack:
            table = profile.paths.current()
            stubs = stack.enter_context(Stubs(profile.workspace, sweeps=profile.stops))
            stubs.add(table)
            layout = present_layout(table)
            first = without_protection(table, layout) if self._mounts_later(command) else layout
            mounts, fds = _mounts(replace(profile, paths=table), first, stack)
            upkeep = stack.enter_context(Mounts(profile.paths, table, layout, stubs))
            argv += [*mounts, "--info-fd", str(upkeep.info_fd), "--chdir", "/"]
            if profile.overlays:
                enter = [locations.native("execbroker-overlays"), "enter", str(profile.namespace)]
                argv = [*enter, *(overlay.folder for overlay in profile.overlays), "--", *argv]
                fds += (profile.namespace,)
            argv += ["--", *confine, "--", *command]
            yield Launch(argv, (*fds, upkeep.info_fd), upkeep, own_network=not profile.network)

    def _mounts_later(self, command: Sequence[str]) -> bool:
        """Whether to leave the protected paths to `Mounts.attach`.

        bubblewrap reads the whole mount table for each bind, takes at most 9,000 arguments, and
        fails if a file is replaced while it binds it. Waiting is safe only with the keeper, which
        runs nothing until it is told to. Mounting from outside needs Linux 5.12.
        """
        kernel = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
        is_keeper = list(command[:1]) == [locations.native("execbroker-keeper")]
        return is_keeper and self._bars_userns and kernel >= [5, 12]

    def _namespaces(self, network: bool = False) -> list[str]:
        # In a cgroup namespace, a program cannot find its limits under the machine's /sys. Java 17
        # then fails to start its management beans, and Gradle with it.
        argv = [self.program, *(f"--unshare-{kind}" for kind in ("user", "ipc", "pid", "uts"))]
        argv += [*(() if network else ["--unshare-net"]), "--cap-drop", "ALL", "--as-pid-1"]
        if self._bars_userns:
            # A mount point can be renamed from any mount namespace in which it is not one.
            argv.append("--disable-userns")
        return argv

    def refusal(self) -> str | None:
        """Why it can start no sandbox on this machine, by a trial that no workspace affects."""
        argv = [*self._namespaces(), "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
        argv += ["--", locations.native("execbroker-confine"), "--abi"]
        try:
            trial = run_helper(argv)
        except OSError as error:
            return self.explain(str(error.strerror))
        return self.explain(trial.stderr) if trial.returncode else None

    def explain(self, stderr: str) -> str:
        return str(bwrap_causes.failed(stderr))

    def gaps(self) -> list[str]:
        gaps = socket_gaps("host sockets outside /run and /tmp accept connections from the sandbox")
        if not self._bars_userns:
            gaps.append(
                "a command can use a user namespace to rename protected paths in the workspace: "
                "stopping that takes bubblewrap 0.8 or later, not setuid"
            )
        if os.getuid() == 0:
            gaps.append(
                "as root, commands can read root's files and change the modes of /dev/null and "
                "its like: run execbroker as an ordinary user"
            )
        return gaps


def _find(workspace: Workspace | None) -> str:
    folders = [*filter(os.path.isabs, os.get_exec_path()), "/usr/bin", "/usr/local/bin"]
    if found := trusted_program("bwrap", folders, reach_of(workspace)):
        return os.path.realpath(found)
    raise bwrap_causes.missing(shutil.which("bwrap", path=os.pathsep.join(folders)))


def _read(program: str) -> tuple[bytes, bool]:
    """Its bytes, and whether it is setuid. Finding an option there is far quicker than asking."""
    try:
        with open(program, "rb") as file:
            return file.read(), bool(os.fstat(file.fileno()).st_mode & stat.S_ISUID)
    except OSError:
        return b"", False


def _mounts(
    profile: Profile, layout: Layout, stack: ExitStack
) -> tuple[list[str], tuple[int, ...]]:
    argv: list[str] = []
    last: list[str] = []
    fds = []

    def cover(path: str, text: bytes, how: str = "--ro-bind-data") -> list[str]:
        fds.append(keep_to_pass(os.memfd_create("text"), stack))
        os.pwrite(fds[-1], text, 0)
        return [how, str(fds[-1]), path]

    table = profile.paths
    # An anchor that has no mount must be a mount point all the same.
    anchors = {path: Access.PRIVATE for path in profile.anchors if path not in layout}
    for path, access in sorted((layout | anchors).items()):
        status = table.lookup(path)
        if path in anchors:
            argv += ["--tmpfs", path] if os.path.isdir(status.on_machine) else cover(path, b"")
        elif status.source:
            argv += ["--ro-bind" if access is Access.READ else "--bind", status.source, path]
        elif access is Access.PRIVATE:
            argv += [*_PRIVATE[path], path]
        elif access is not Access.HIDDEN:
            argv += ["--bind" if access is Access.WRITE else "--ro-bind", path, path]
        elif os.path.isdir(path):
            argv += ["--tmpfs", path]
            last += ["--remount-ro", path]  # once the mount points under it are made
        else:
            # A blank file, since programs give up on a settings file that they cannot open.
            argv += cover(path, table.texts.get(path, blank_text(path)))
    for path, text in table.texts.items():
        if layout.get(path) is Access.HIDDEN and layout.get("/run") is Access.HIDDEN:
            argv += cover(f"{_SPARES}{path}", text, "--file")
    for path, text in system_files.included_by_ssh().items():
        if table.lookup(path).access is Access.READ:
            argv += cover(path, text)
    for home in homes() if table.isolated else ():
        if table.lookup(home).access is Access.HIDDEN:
            argv += ["--dir", home]  # Programs expect it to exist.
    for path in profile.devices:
        argv += ["--dev-bind-try", path, path]
    for link, target in profile.links.items():
        if table.lookup(link).access in (Access.HIDDEN, Access.PRIVATE):
            argv += ["--symlink", target, link]
    if os.getuid() == 0:
        for name in _KERNEL_CONTROLS:
            argv += ["--ro-bind-try", f"/proc/{name}", f"/proc/{name}"]
    if not profile.network:
        for path, text in system_files.replacements().items():
            argv += cover(path, text)
    elif table.lookup(real := os.path.realpath(system_files.RESOLV_CONF)).access is Access.HIDDEN:
        argv += ["--ro-bind-try", real, real]
    return argv + last, tuple(fds)
