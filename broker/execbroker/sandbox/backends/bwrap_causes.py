"""Why bubblewrap cannot start a sandbox on this machine, and what mends that."""

from __future__ import annotations

import re

from ...base import obstacles
from ...base.obstacles import Obstacle, ObstacleError
from ...base.text import quote
from ...errors import SandboxError
from ..backend import own_words

_MISSING = Obstacle("bubblewrap is not installed", package="bubblewrap")
_TOO_OLD = Obstacle("this bubblewrap is too old", advice="Install version 0.8 or later")
_NO_PROC = Obstacle(
    "this container allows no fresh /proc",
    advice="Start it with `--security-opt systempaths=unconfined` (Docker) or `--security-opt"
    " unmask=ALL` (Podman)",
)
_CONTAINER = Obstacle(
    "the container or sandbox around execbroker refuses user namespaces",
    advice="Start a container with `--security-opt seccomp=unconfined --security-opt"
    " apparmor=unconfined`, and if that is not enough, run `execbroker doctor --fix` on its host",
)
_APPARMOR = Obstacle(
    "AppArmor keeps user namespaces from it, as on Ubuntu 24.04",
    apparmor_profile="bwrap-userns-restrict",
)
_REFUSED = Obstacle(
    "user namespaces are refused or used up",
    advice="Lift what restricts them, such as systemd's RestrictNamespaces, a seccomp filter or a"
    " low user.max_user_namespaces",
)
_KINDS = ("user", "mnt", "pid", "ipc", "uts", "net")
# The sysctls that turn namespaces off when they are 0, each with a value that turns them on.
_SWITCHES = {
    "kernel.unprivileged_userns_clone": 1,
    **{f"user.max_{kind}_namespaces": 15000 for kind in _KINDS},
}


def missing(untrusted: str | None = None) -> SandboxError:
    """`untrusted` is a bwrap on PATH that a sandbox could replace."""
    problem = f"the sandbox could replace {quote(untrusted)}" if untrusted else _MISSING.cause
    return _error(problem, _MISSING)


def too_old() -> SandboxError:
    return _error(_TOO_OLD.cause, _TOO_OLD)


def failed(stderr: str) -> SandboxError:
    """The error for a bubblewrap that ended with these words."""
    start, said = "bubblewrap cannot start the sandbox", own_words(stderr)
    if obstacle := _obstacle(stderr.lower()):
        return _error(f"{start}: {obstacle.cause} ({said})", obstacle)
    return SandboxError(f"{start}: {said}")


def _error(problem: str, obstacle: Obstacle) -> SandboxError:
    return ObstacleError(problem, obstacle, "sandbox", "landlock")


def _obstacle(said: str) -> Obstacle | None:
    if re.search("mount proc|mounting proc|max_user_namespaces: read-only", said):
        return _NO_PROC
    if "unknown option" in said:
        return _TOO_OLD
    if re.search("bwrap: not found|bwrap: command not found|bwrap'", said):
        return _MISSING
    if not re.search("new namespace|uid map|rtm_newaddr|make / slave|pivot_root", said):
        return None
    if obstacles.in_container():
        return _CONTAINER
    for name, value in _SWITCHES.items():
        if obstacles.sysctl(name) == "0":
            return Obstacle(f"namespaces are off, since {name} is 0", sysctl=(name, value))
    restricts = obstacles.sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1"
    if restricts or re.search("rtm_newaddr|uid map: permission denied", said):
        return _APPARMOR
    return _REFUSED
