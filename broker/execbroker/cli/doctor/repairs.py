"""The commands, to be run as root, that remove an obstacle for good."""

from __future__ import annotations

import os
import shlex

from ...base.obstacles import Obstacle
from ...errors import BrokerError
from ...sandbox import Writable
from ...sandbox.backend import trusted_program

ETC = "/etc"
EXTRA_PROFILES = "/usr/share/apparmor/extra-profiles"
# An ordinary user's PATH may lack these.
SBIN = ("/usr/sbin", "/sbin")
# Each package manager's commands. The package's name goes after the last.
_MANAGERS = {
    "apt-get": (["update"], ["install", "-y"]),
    "dnf": (["install", "-y"],),
    "zypper": (["--non-interactive", "install"],),
    "pacman": (["-S", "--needed", "--noconfirm"],),
    "apk": (["add"],),
}


class Repairs:
    """It names each program by a full path, and takes none from within a sandbox's `reach`."""

    def __init__(self, reach: Writable) -> None:
        self._reach = reach

    def find(self, name: str) -> str | None:
        folders = [*filter(os.path.isabs, os.get_exec_path()), *SBIN]
        return trusted_program(name, folders, self._reach)

    def commands(self, obstacle: Obstacle) -> list[list[str]]:
        if obstacle.package:
            return self._install(obstacle.package)
        if obstacle.apparmor_profile:
            return self._load_profile(obstacle.apparmor_profile)
        if obstacle.sysctl:
            return self._set(*obstacle.sysctl, now=not obstacle.needs_restart)
        return []

    def _command(self, name: str, *arguments: str) -> list[str]:
        if (program := self.find(name)) is None:
            raise BrokerError(f"Install {name}, which the repair needs")
        return [program, *arguments]

    def _install(self, package: str) -> list[list[str]]:
        for name, steps in _MANAGERS.items():
            if manager := self.find(name):
                return [[manager, *step] for step in (*steps[:-1], [*steps[-1], package])]
        raise BrokerError(f"Install {package} with this system's package manager")

    def _load_profile(self, name: str) -> list[list[str]]:
        """AppArmor loads all of its folder at each boot. A profile that is there already stays."""
        extra, installed = f"{EXTRA_PROFILES}/{name}", f"{ETC}/apparmor.d/{name}"
        commands = []
        if not os.path.exists(installed):
            commands += [] if os.path.exists(extra) else self._install("apparmor-profiles")
            commands.append(self._command("install", "-m", "644", extra, installed))
        return [*commands, self._command("apparmor_parser", "-r", installed)]

    def _set(self, name: str, value: int, now: bool) -> list[list[str]]:
        # At boot the files are read in the order of their names, and the last value wins.
        folder, line = f"{ETC}/sysctl.d", f"{name}={value}"
        file = shlex.quote(f"{folder}/zz-execbroker-{name}.conf")
        commands = [] if os.path.isdir(folder) else [self._command("install", "-d", folder)]
        commands.append(self._command("sh", "-c", f"echo {line} >{file}"))
        return [*commands, self._command("sysctl", "-w", line)] if now else commands
