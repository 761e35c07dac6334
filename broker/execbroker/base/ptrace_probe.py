"""Whether the trace gate works on this machine, and if not, why."""

from __future__ import annotations

import errno
import os
import subprocess

from ..errors import BrokerError
from ..model import Gate
from . import linux, obstacles
from .locations import native
from .obstacles import Obstacle, ObstacleError

LOST = "the shell gate sees only what bash itself starts, not what make, sh or a script starts"
_YAMA = "kernel.yama.ptrace_scope"
_YAMA_REFUSALS = {
    "2": "under which ptrace needs a capability that no sandbox has",
    "3": "which forbids ptrace until the machine restarts",
}


def _yama_refusal() -> Obstacle | None:
    if (scope := obstacles.sysctl(_YAMA)) not in _YAMA_REFUSALS:
        return None
    cause = f"{_YAMA} is {scope}, {_YAMA_REFUSALS[scope]}"
    if obstacles.in_container():
        return Obstacle(cause, advice="Set it to 1 on this container's host")
    return Obstacle(cause, sysctl=(_YAMA, 1), needs_restart=scope == "3")


def trace_refusal(confined: bool = True) -> Obstacle | None:
    """Why commands cannot be traced. They are `confined` if they have a sandbox."""
    try:
        trial = subprocess.run([native("execbroker-keeper"), "--probe"], env={}, check=False)
    except OSError as error:
        raise BrokerError(f"cannot start the keeper: {error.strerror}") from error
    if trial.returncode == 0:
        # Root passes the trial under Yama's scope 2, by a capability that a sandbox takes away.
        return _yama_refusal() if confined else None
    if trial.returncode == errno.ENOTSUP:
        cause = f"it is not ported to {os.uname().machine}"
        return Obstacle(cause, advice="Use an x86-64 or aarch64 machine")
    if (tracer := linux.own_status("TracerPid")) not in (None, "0"):
        cause = f"execbroker is itself being traced, by process {tracer}"
        return Obstacle(cause, advice="Start it untraced")
    if refusal := _yama_refusal():
        return refusal
    if linux.own_status("Seccomp") == "2":
        cause = "a seccomp filter around execbroker refuses ptrace"
        return Obstacle(cause, advice="Allow ptrace in the container or service that sets it")
    why = os.strerror(trial.returncode) if trial.returncode > 0 else "the trial was killed"
    cause = f"the kernel or a security module refuses ptrace or seccomp ({why})"
    return Obstacle(cause, advice="Allow both, for example with SELinux's deny_ptrace turned off")


def choose_gate(name: str, confined: bool) -> Gate:
    """`auto` means the trace gate, and never the weaker one."""
    if name == "shell":
        return "shell"
    if refusal := trace_refusal(confined):
        problem = f"the trace gate cannot work: {refusal.cause}"
        raise ObstacleError(problem, refusal, "gate", "shell")
    return "trace"
