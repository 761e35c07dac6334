"""Whether the trace gate works on this machine, and if not, why."""

from __future__ import annotations

import errno
import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..errors import BrokerError
from ..model import Gate, Surface
from . import linux
from .locations import native

LOST = "the shell gate sees only what bash itself starts, not what make, sh or a script starts"


def trace_refusal() -> str | None:
    """None if a trial of ptrace and seccomp succeeds. Else the cause and its fix."""
    try:
        trial = subprocess.run([native("execbroker-keeper"), "--probe"], env={}, check=False)
    except OSError as error:
        raise BrokerError(f"cannot start the keeper: {error.strerror}") from error
    if trial.returncode == 0:
        return None
    if trial.returncode == errno.ENOTSUP:
        return f"the trace gate is not ported to {os.uname().machine}"
    if (tracer := linux.own_status("TracerPid")) not in (None, "0"):
        return f"execbroker is itself being traced, by process {tracer}; start it untraced"
    with suppress(OSError, ValueError):
        if (scope := int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())) > 1:
            return f"kernel.yama.ptrace_scope is {scope}, which forbids ptrace; set it to 1"
    if linux.own_status("Seccomp") == "2":
        return "a seccomp filter around execbroker refuses ptrace; allow ptrace in that"
    cause = os.strerror(trial.returncode) if trial.returncode > 0 else "the trial was killed"
    return f"the kernel or a security module refuses ptrace or seccomp ({cause})"


def choose_gate(name: str, surface: Surface, notify: Callable[[str], None]) -> Gate:
    if name == "shell":
        return "shell"
    if (refusal := trace_refusal()) is None:
        return "trace"
    if name == "trace" or surface != "cli":  # where no person would read the warning
        raise BrokerError(f"the trace gate cannot work: {refusal}")
    notify(f"using the shell gate, because {refusal}. Note that {LOST}.")
    return "shell"
