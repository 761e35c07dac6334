"""The checks of what this machine allows, one part at a time."""

from __future__ import annotations

import argparse
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack

from ...base import locations
from ...base.ptrace_probe import LOST, choose_gate
from ...bash import find_bash
from ...errors import BrokerError, SandboxError
from ...sandbox import (
    Backend,
    Scratch,
    Workspace,
    choose_backend,
    default_profile,
    find_workspace,
)
from ...sandbox.backends import bwrap_causes
from ...sandbox.backends.bwrap import Bubblewrap
from ...sandbox.backends.choose import backend_named
from ...settings import Settings
from ...setup import require_image

PATIENCE = 30  # seconds for any one trial

# Each native program, and a part of the complaint that it prints when started with nothing to do.
_NATIVE = {
    "execve-wrapper": b"Execution denied: usage",
    "execbroker-keeper": b"execbroker-keeper",
    "execbroker-confine": b"execbroker-confine",
    "execbroker-reprotect": b"execbroker-reprotect",
    "execbroker-overlays": b"execbroker-overlays",
    "execbroker-file": b"execbroker-file",
    "execbroker-bash": b"execbroker: ",
}


def _start(
    argv: list[str], pass_fds: tuple[int, ...] = (), cwd: str | None = None
) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            argv,
            pass_fds=pass_fds,
            cwd=cwd,
            env={},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            start_new_session=True,
            timeout=PATIENCE,
        )
    except subprocess.TimeoutExpired:
        raise BrokerError(f"{argv[0]} did not finish in {PATIENCE} s") from None
    except OSError as error:
        raise BrokerError(f"cannot start {argv[0]}: {error.strerror}") from None


def check_programs(_: argparse.Namespace) -> Iterator[str]:
    fix = "reinstall execbroker, or in a checkout run `make`"
    for name, complaint in _NATIVE.items():
        path = locations.native(name)
        try:
            # In a project's folder, execbroker-bash could join a session that is being served.
            if complaint not in _start([path], cwd="/").stderr:
                raise BrokerError(f"{path} does not work")
        except BrokerError as error:
            raise BrokerError(f"{error}: {fix}") from None
    yield str(locations.PACKAGE / "bin")


def _backend(settings: Settings, surface: str, workspace: Workspace) -> Backend:
    """The one that a session would take."""
    if backend_named(settings.sandbox).has_image:
        require_image(settings, surface)
    return choose_backend(settings.sandbox, workspace, settings)


def check_surfaces(args: argparse.Namespace) -> Iterator[str]:
    workspace = find_workspace(args.workspace)
    rows = []
    troubled: dict[str, list[str]] = {}
    for surface, settings in args.surfaces.items():
        gate, sandbox, problems = settings.gate, settings.sandbox, []
        try:
            gate = choose_gate(gate, backend_named(sandbox).confines)
        except BrokerError:
            problems.append(
                f"its gate cannot work; `execbroker doctor --surface {surface}` says why"
            )
        try:
            backend = _backend(settings, surface, workspace)
            sandbox = backend.name
            if refusal := backend.refusal():
                raise SandboxError(refusal)
            problems += backend.gaps()
        except BrokerError as error:
            problems.append(str(error))
        row = f"{surface}: gate {gate}, sandbox {sandbox}"
        if backend_named(sandbox).has_image:
            lifetime = f"{settings.lifetime:g} s" if settings.lifetime else "unlimited"
            row += f", image {settings.image or 'not set'}, lifetime {lifetime}"
        rows.append(row)
        for problem in problems:
            troubled.setdefault(problem, []).append(surface)
    yield "\n".join(rows)
    for problem, surfaces in troubled.items():
        if args.surface not in surfaces:  # else a later check reports it
            yield f"{', '.join(surfaces)}: {problem}"


def check_sandbox(args: argparse.Namespace) -> Iterator[str]:
    workspace = find_workspace(args.workspace)
    backend = _backend(args.settings, args.surface, workspace)
    with ExitStack() as stack:
        scratch = Scratch()
        stack.callback(scratch.remove)
        profile = default_profile(workspace, tmpdir=scratch.tmpdir, protect=[])
        launch = stack.enter_context(backend.launch(profile, ["/bin/sh", "-c", "echo inside"]))
        trial = _start(launch.argv, launch.pass_fds)
    if trial.stdout != b"inside\n":
        said = trial.stderr.decode(errors="replace")
        if isinstance(backend, Bubblewrap):
            raise bwrap_causes.failed(said)  # This error says what `--fix` can do.
        raise SandboxError(backend.explain(said))
    yield backend.name
    yield from backend.gaps()


def check_ptrace(args: argparse.Namespace) -> Iterator[str]:
    args.gate = choose_gate(args.gate, backend_named(args.sandbox).confines)
    if args.gate == "trace":
        yield "allowed, so every exec at any depth is judged"
    else:
        yield from ("not needed by the shell gate", LOST)


def check_shell(args: argparse.Namespace) -> Iterator[str]:
    if args.gate == "trace":
        yield "the trace gate needs no patched bash"
        return
    shell = find_bash()
    version = _start([shell, "--norc", "-c", 'echo "$BASH_VERSION"']).stdout.strip()
    if not version:
        raise BrokerError(f"{shell} does not work; `execbroker build-bash` makes a new one")
    yield f"{shell}, bash {version.decode(errors='replace')}"
