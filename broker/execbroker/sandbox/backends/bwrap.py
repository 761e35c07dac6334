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
from ...settings import Settings
from .. import system_files
from ..backend import Backend, Launch, reach_of, trusted_program
from ..entries import Effect
from ..helpers import keep_to_pass, run_helper
from ..profile import Profile
from ..protect.stubs import Stubs
from ..table import Access, PathTable
from ..workspace import Workspace
from .layout import Layout, at_start, present_layout
from .scaffold import FILE_STUB_MODE, FILE_STUB_SIZE, PASSAGE_MODE, SPARES, Scaffold
from .upkeep import Mounts

_PRIVATE = {"/tmp": ["--perms", "1777", "--tmpfs"], "/proc": ["--proc"], "/dev": ["--dev"]}
# Root may write these by ownership alone, with no capability. bubblewrap itself covers
# sysrq-trigger, irq and bus, but passes over /proc/sys, whose top folder is not writable.
_KERNEL_CONTROLS = ("sys", "acpi", "asound", "driver", "dynamic_debug", "fs", "mtrr", "scsi")
# These name the machine's keys and processes, whatever the reader's namespaces.
_KERNEL_LISTS = ("/proc/keys", "/proc/key-users", "/proc/sched_debug", "/proc/timer_list")


class Bubblewrap(Backend):
    name = "bwrap"
    mounts = overlays = shares_tmp = opens_folders = True

    def __init__(self, workspace: Workspace | None, settings: Settings | None = None) -> None:
        super().__init__(workspace, settings)
        self.program = _find(workspace)
        text, setuid = _read(self.program)
        # Only some launches use --perms, which came with 0.5, so one that works proves nothing.
        if b"--unshare-all" in text and b"--perms" not in text:
            from . import bwrap_causes

            raise bwrap_causes.too_old()
        self._bars_userns = not setuid and b"--disable-userns" in text
        kernel = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
        self._mounts_from_outside = not setuid and kernel >= [5, 12]
        self._keeper_acts = kernel >= [5, 19] and os.uname().machine == "x86_64"

    @contextmanager
    def launch(self, profile: Profile, command: Sequence[str]) -> Iterator[Launch]:
        confine = [locations.native("execbroker-confine"), "--scope"]
        confine += ["--traced"] if profile.stops else []
        for socket in profile.paths.paths(Effect.SOCKET):
            confine += ["--socket", socket]
        argv = self._namespaces(profile.network)
        with ExitStack() as stack:
            table = profile.paths.current()
            later = self._mounts_later(command)
            stubs = Stubs(profile.workspace, sweeps=profile.stops, restores_links=not later)
            stack.enter_context(stubs)
            stubs.add(table)
            layout = present_layout(table)
            profile = replace(profile, certificates=_certificates(profile, table))
            first = at_start(table, layout, profile.certificates) if later else layout
            texts = stack.enter_context(ExitStack())
            mounts, fds, scaffold = _mounts(replace(profile, paths=table), first, texts)
            kept = scaffold if self._mounts_from_outside else None
            upkeep = stack.enter_context(Mounts(profile.paths, table, layout, stubs, scaffold=kept))
            argv += [*mounts, "--info-fd", str(upkeep.info_fd), "--chdir", "/"]
            if profile.overlays:
                enter = [locations.native("execbroker-overlays"), "enter", str(profile.namespace)]
                argv = [*enter, *(overlay.folder for overlay in profile.overlays), "--", *argv]
                fds += (profile.namespace,)
            argv += ["--", *confine, "--", *command]
            yield Launch(
                argv,
                (*fds, upkeep.info_fd),
                upkeep,
                own_network=not profile.network,
                bars_user_namespaces=self._bars_userns,
                after_spawn=texts.close,
            )

    def _mounts_later(self, command: Sequence[str]) -> bool:
        """Whether to leave most mounts to `Mounts.attach`.

        bubblewrap reads the whole mount table for each bind, takes at most 9,000 arguments, and
        fails if a file is replaced while it binds it. Waiting is safe only with the keeper, which
        runs nothing until it is told to.
        """
        is_keeper = list(command[:1]) == [locations.native("execbroker-keeper")]
        return is_keeper and self._bars_userns and self._mounts_from_outside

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
        from . import bwrap_causes

        return str(bwrap_causes.failed(stderr))

    def gaps(self) -> list[str]:
        from .landlock import socket_gaps

        gaps = socket_gaps("only the keeper refuses the machine's sockets in open folders")
        if not self._keeper_acts:
            gaps.append(
                "a hostile program can race the check on a protected path that has no mount: "
                "stopping that takes Linux 5.19 or later on x86-64"
            )
        if not self._bars_userns:
            gaps.append(
                "a command can use a user namespace to rename protected paths in the workspace: "
                "stopping that takes bubblewrap 0.8 or later, not setuid"
            )
        if not self._mounts_from_outside:
            gaps.append(
                "a closed path seems to be missing, and a tool cannot make a dot folder: mending "
                "that takes Linux 5.12 or later, and a bubblewrap that is not setuid"
            )
        if os.getuid() == 0:
            gaps.append(
                "as root, commands can read what root owns in open folders such as /opt: run "
                "execbroker as an ordinary user"
            )
        return gaps


def _find(workspace: Workspace | None) -> str:
    folders = [*filter(os.path.isabs, os.get_exec_path()), "/usr/bin", "/usr/local/bin"]
    if found := trusted_program("bwrap", folders, reach_of(workspace)):
        return os.path.realpath(found)
    from . import bwrap_causes

    raise bwrap_causes.missing(shutil.which("bwrap", path=os.pathsep.join(folders)))


def _read(program: str) -> tuple[bytes, bool]:
    """Its bytes, and whether it is setuid. Finding an option there is far quicker than asking."""
    try:
        with open(program, "rb") as file:
            return file.read(), bool(os.fstat(file.fileno()).st_mode & stat.S_ISUID)
    except OSError:
        return b"", False


def _certificates(profile: Profile, table: PathTable) -> dict[str, str]:
    """Less the files that have since been deleted or hidden, or that a grant makes writable."""
    return {
        path: source
        for path, source in profile.certificates.items()
        if path == system_files.CERTIFICATES
        or (table.lookup(path).access is Access.READ and os.path.isfile(path))
    }


def _mounts(
    profile: Profile, layout: Layout, stack: ExitStack
) -> tuple[list[str], tuple[int, ...], Scaffold]:
    """bubblewrap's options, the descriptors that they name, and what they leave to the broker."""
    table, fds = profile.paths, []
    steps: dict[str, list[str]] = {}  # the option for each path, less the path itself

    def data(text: bytes | None, how: str = "--ro-bind-data") -> list[str]:
        fds.append(keep_to_pass(os.memfd_create("text"), stack))
        os.pwrite(fds[-1], bytes(FILE_STUB_SIZE) if text is None else text, 0)
        return ["--perms", f"{FILE_STUB_MODE if text is None else 0o600:o}", how, str(fds[-1])]

    # An anchor that has no mount must be a mount point all the same.
    for path in set(profile.anchors).difference(layout):
        steps[path] = ["--tmpfs"] if os.path.isdir(table.lookup(path).on_machine) else data(b"")
    for link, target in profile.links.items():
        if table.lookup(link).access in (Access.HIDDEN, Access.PRIVATE):
            steps[link] = ["--symlink", target]
    if table.lookup(SPARES).access is Access.HIDDEN:
        steps[f"{SPARES}/closed"] = data(None, "--file")
        for path, text in table.texts.items():
            if table.layout.get(path) is Access.HIDDEN:
                steps[f"{SPARES}/texts{path}"] = data(text, "--file")
    closed_folders = []
    for path, access in layout.items():
        if source := table.lookup(path).source:
            steps[path] = ["--ro-bind" if access is Access.READ else "--bind", source]
        elif access is Access.PRIVATE:
            steps[path] = _PRIVATE[path]
        elif access is not Access.HIDDEN:
            steps[path] = ["--bind" if access is Access.WRITE else "--ro-bind", path]
        elif os.path.isdir(path):
            closed_folders.append(path)
        else:
            steps[path] = data(table.texts.get(path))
    replaced = system_files.included_by_ssh() | system_files.accounts()
    replaced = {p: text for p, text in replaced.items() if table.lookup(p).access is Access.READ}
    if not profile.network:
        replaced |= system_files.replacements()
    elif table.lookup(real := os.path.realpath(system_files.RESOLV_CONF)).access is Access.HIDDEN:
        steps[real] = ["--ro-bind-try", real]
    steps |= {path: data(text) for path, text in replaced.items()}
    steps |= {path: ["--ro-bind", source] for path, source in profile.certificates.items()}
    steps |= {path: ["--dev-bind-try", path] for path in profile.devices}
    for name in _KERNEL_CONTROLS if os.getuid() == 0 else ():
        steps[f"/proc/{name}"] = ["--ro-bind-try", f"/proc/{name}"]
    # Without --dev-bind, opening a device is denied.
    steps |= {path: ["--ro-bind", os.devnull] for path in _KERNEL_LISTS if os.path.exists(path)}

    scaffold = Scaffold(profile, layout, steps)
    steps |= {path: data(text, "--file") for path, text in scaffold.copies.items()}
    steps |= {path: ["--perms", f"{PASSAGE_MODE:o}", "--dir"] for path in scaffold.passages}
    for path in closed_folders:
        mode = 0o755 if path == "/" else PASSAGE_MODE if path in scaffold.passages else 0
        steps[path] = ["--perms", f"{mode:o}", "--tmpfs"]
    argv = [word for path in sorted(steps) for word in (*steps[path], path)]
    argv += (word for path in closed_folders for word in ("--remount-ro", path))
    return argv, tuple(fds), scaffold
