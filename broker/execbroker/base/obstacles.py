"""What a machine can put in the way of the default sandbox and gate, and how to say so."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from ..errors import SandboxError

SYSCTLS = "/proc/sys"
_EVERY_USER = ["0", "0", "4294967295"]


class Obstacle(NamedTuple):
    """`execbroker doctor --fix` can install the package, load the profile or set the sysctl."""

    cause: str
    package: str = ""
    apparmor_profile: str = ""
    sysctl: tuple[str, int] | None = None
    needs_restart: bool = False
    """Whether the running kernel refuses the sysctl's new value."""
    advice: str = ""
    """What the user must do, if no command can help."""


class ObstacleError(SandboxError):
    """Names the cause, the way to remove it, and the setting that accepts a weaker `key`."""

    def __init__(self, problem: str, obstacle: Obstacle, key: str, weaker: str) -> None:
        advice = obstacle.advice or "Run `execbroker doctor --fix` to mend this machine"
        super().__init__(
            f"{problem}. {advice}. To accept a weaker {key} instead, pass `--{key} {weaker}` or set"
            f' {key} = "{weaker}"'
        )
        self.obstacle = obstacle

    def __reduce__(self) -> tuple[type[SandboxError], tuple[object, ...]]:
        return SandboxError, self.args  # Applications send errors between processes.


def sysctl(name: str) -> str:
    """Its value, or "" if this kernel has none of that name."""
    try:
        with open(os.path.join(SYSCTLS, *name.split("."))) as file:
            return file.read().strip()
    except OSError:
        return ""


def in_container() -> bool:
    """Whether the kernel's settings belong to a machine around this one."""
    with suppress(OSError), open("/proc/self/uid_map") as users:
        if users.read().split() != _EVERY_USER or os.statvfs(SYSCTLS).f_flag & os.ST_RDONLY:
            return True
    return os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")
