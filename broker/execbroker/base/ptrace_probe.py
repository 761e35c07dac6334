"""Whether the trace gate works on this machine, and if not, why."""

from __future__ import annotations

import errno
import os
import subprocess
from collections.abc import Callable

from ..errors import BrokerError
from ..model import Gate, Surface
from . import linux
from .locations import native

LOST = "the shell gate sees only what bash itself starts, not what make, sh or a script starts"
YAMA_SCOPE = "/proc/sys/kernel/yama/ptrace_scope"
_YAMA_REFUSALS = {
    "2": "kernel.yama.ptrace_scope is 2, under which ptrace needs a capability that no sandbox has;"
    " run `sudo sysctl kernel.yama.ptrace_scope=1`",
    "3": "kernel.yama.ptrace_scope is 3, which forbids ptrace and cannot be lowered while the"
    " kernel runs; set it to 1 in /etc/sysctl.conf or /etc/sysctl.d, and restart the machine",
}


def _yama_refusal() -> str | None:
    try:
        with open(YAMA_SCOPE) as file:
            return _YAMA_REFUSALS.get(file.read().strip())
    except OSError:
        return None


def trace_refusal(confined: bool = True) -> str | None:
    """Why commands cannot be traced, and the fix. They are `confined` if they have a sandbox."""
    try:
        trial = subprocess.run([native("execbroker-keeper"), "--probe"], env={}, check=False)
    except OSError as error:
        raise BrokerError(f"cannot start the keeper: {error.strerror}") from error
    if trial.returncode == 0:
        # Root passes the trial under Yama's scope 2, by a capability that a sandbox takes away.
        return _yama_refusal() if confined else None
    if trial.returncode == errno.ENOTSUP:
        return f"the trace gate is not ported to {os.uname().machine}"
    if (tracer := linux.own_status("TracerPid")) not in (None, "0"):
        return f"execbroker is itself being traced, by process {tracer}; start it untraced"
    if refusal := _yama_refusal():
        return refusal
    if linux.own_status("Seccomp") == "2":
        return "a seccomp filter around execbroker refuses ptrace; allow ptrace in that"
    cause = os.strerror(trial.returncode) if trial.returncode > 0 else "the trial was killed"
    return f"the kernel or a security module refuses ptrace or seccomp ({cause})"


def choose_gate(name: str, confined: bool, surface: Surface, notify: Callable[[str], None]) -> Gate:
    if name == "shell":
        return "shell"
    if (refusal := trace_refusal(confined)) is None:
        return "trace"
    if name == "trace" or surface != "cli":  # where no person would read the warning
        raise BrokerError(f"the trace gate cannot work: {refusal}")
    notify(f"using the shell gate, because {refusal}. Note that {LOST}.")
    return "shell"
