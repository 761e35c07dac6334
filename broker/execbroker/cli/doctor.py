"""`execbroker doctor`: try each thing that `run` needs, and say how to fix what fails.

To add a check, write a function and give it a row in `CHECKS`.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import anyio
import msgspec

from .. import starter
from ..audit import files, keys
from ..base import locations
from ..base.ptrace_probe import LOST, choose_gate
from ..base.text import printable
from ..bash import find_bash
from ..errors import BrokerError, SandboxError
from ..limits.session import Limits
from ..model import Connection, ExecRequest, Verdict
from ..network.proxy import Proxy
from ..policy.layers.administrator import Administrator, config_file
from ..policy.layers.project import Project
from ..policy.policy import origin_of, warnings_under
from ..policy.source import AnyPolicy, ConnectPolicy
from ..result import ExecResult
from ..runtime.owner import Lease
from ..sandbox import (
    Backend,
    Scratch,
    Workspace,
    Writable,
    choose_backend,
    default_profile,
    find_workspace,
    scrub,
)
from ..sandbox.backends.choose import backend_named
from ..sandbox.backends.container import Container
from ..session import EscalationSession
from ..settings import SURFACES, Settings, flattened
from ..setup import Setup, make_setup, require_image, settings_in_force
from .main import describe
from .options import add_server_options, load_policy, load_settings, load_setup

_PATIENCE = 30  # seconds for any one trial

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


class Check(NamedTuple):
    name: str
    attempt: Callable[[argparse.Namespace], Iterator[str]]
    """Yields a finding, which may be empty, and then warnings. A failure raises `BrokerError`."""
    needs: tuple[str, ...] = ()
    """Earlier checks without which this one would only repeat their failure."""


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
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        raise BrokerError(f"{argv[0]} did not finish in {_PATIENCE} s") from None
    except OSError as error:
        raise BrokerError(f"cannot start {argv[0]}: {error.strerror}") from None


def _programs(_: argparse.Namespace) -> Iterator[str]:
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


def _workspace(args: argparse.Namespace) -> Iterator[str]:
    yield str(find_workspace(args.workspace).root)


def _counts_codex_rules(args: argparse.Namespace) -> bool:
    try:
        return load_settings(args).for_surface(args.surface).network.codex_rules
    except BrokerError:
        return False  # The check of the settings reports it.


def _rules(args: argparse.Namespace) -> Iterator[str]:
    folder = locations.config_dir() / "rules"
    policy = load_policy(args)
    yield ", ".join(policy.files) or f"none in {folder}; `execbroker init` writes a starter policy"
    yield from warnings_under(policy, codex_rules=_counts_codex_rules(args))
    for file in origin_of(policy).files:
        if starter.looks_copied(file.text):
            yield (
                f"{file.path} holds a copy of the starter policy, which no fix reaches.\n"
                "Put starter() in place of the rules that you did not change."
            )


def _settings(args: argparse.Namespace) -> Iterator[str]:
    # The later checks read the resolved settings from `args`.
    loaded = load_settings(args)
    args.surfaces = {name: settings_in_force(loaded, name) for name in SURFACES}
    settings = args.surfaces[args.surface]
    args.gate, args.sandbox = args.gate or settings.gate, args.sandbox or settings.sandbox
    settings = msgspec.structs.replace(settings, gate=args.gate, sandbox=args.sandbox)
    args.settings = args.surfaces[args.surface] = settings
    source = ", ".join(settings.files) or "the defaults"
    yield f"{source}; surface {args.surface}, gate {args.gate}, sandbox {args.sandbox}"


def _layers(args: argparse.Namespace) -> Iterator[str]:
    administrator = Administrator.load(args.surface)
    project = Project(find_workspace(args.workspace).root)
    own = [*filter(None, [config_file()]), *administrator.policy.files]
    rows = [f"administrator: {', '.join(own) or f'none in {locations.ADMINISTRATOR}'}"]
    if administrator.settings:
        rows.append(f"the administrator decides: {', '.join(administrator.settings)}")
    if administrator.tightens:
        rows.append("user: your rules and the project's only restrict")
    if labels := ", ".join(project.hashes):
        trust = "trusted" if project.is_trusted else "they only restrict until `execbroker trust`"
        rows.append(f"project: {labels}; {trust}")
    else:
        rows.append("project: none")
    yield "\n".join(rows)
    yield from project.notices
    yield from (*administrator.policy.warnings, *project.policy.warnings)
    yield from _overridden(args)
    for path in own:
        if Writable.unknown().can_write(path):
            yield f"someone other than root can change {path}"
    if os.path.isdir(folder := locations.ADMINISTRATOR) and administrator.is_empty:
        yield f"{folder} sets nothing: only config.toml and rules/*.rules are read"


def _overridden(args: argparse.Namespace) -> Iterator[str]:
    loaded = load_settings(args)
    yours, defaults = flattened(loaded.for_surface(args.surface)), flattened(type(loaded)())
    in_force = flattened(settings_in_force(loaded, args.surface))
    lost = [
        key
        for key, value in yours.items()
        if value not in (defaults[key], in_force[key])
        and not (isinstance(value, tuple) and set(value) <= set(in_force[key]))
    ]
    if lost:
        yield f"the administrator overrides your {', '.join(lost)}"


def _backend(settings: Settings, surface: str, workspace: Workspace) -> Backend:
    """The one that a session would take."""
    if backend_named(settings.sandbox).has_image:
        require_image(settings, surface)
    return choose_backend(settings.sandbox, workspace, settings)


def _surfaces(args: argparse.Namespace) -> Iterator[str]:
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


def _variables(args: argparse.Namespace) -> Iterator[str]:
    passthrough = args.settings.env.passthrough
    kept = scrub(os.environ, allowlist=args.surface != "cli", passthrough=passthrough)
    dropped = sorted(printable(name) for name in os.environ if kept.get(name) != os.environ[name])
    if not dropped:
        yield "none would be dropped"
        return
    heading = f"{len(dropped)} would be dropped ([env] passthrough keeps one):"
    names = textwrap.wrap(" ".join(dropped), 80, break_long_words=False, break_on_hyphens=False)
    yield "\n".join([heading, *names])


def _state(_: argparse.Namespace) -> Iterator[str]:
    try:
        keys.own_key()
        files.logs_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=files.logs_dir(), buffering=0) as file:
            file.write(b"\n")
    except (BrokerError, OSError) as error:
        cause = describe(error) if isinstance(error, OSError) else error
        raise BrokerError(f"{cause}; repair that, or set XDG_STATE_HOME") from None
    yield str(locations.state_dir())


def _sandbox(args: argparse.Namespace) -> Iterator[str]:
    workspace = find_workspace(args.workspace)
    backend = _backend(args.settings, args.surface, workspace)
    with ExitStack() as stack:
        scratch = Scratch()
        stack.callback(scratch.remove)
        profile = default_profile(workspace, tmpdir=scratch.tmpdir, protect=[])
        launch = stack.enter_context(backend.launch(profile, ["/bin/sh", "-c", "echo inside"]))
        trial = _start(launch.argv, launch.pass_fds)
    if trial.stdout != b"inside\n":
        raise SandboxError(backend.explain(trial.stderr.decode(errors="replace")))
    yield backend.name
    yield from backend.gaps()


def _ptrace(args: argparse.Namespace) -> Iterator[str]:
    args.gate = choose_gate(args.gate, backend_named(args.sandbox).confines)
    if args.gate == "trace":
        yield "allowed, so every exec at any depth is judged"
    else:
        yield from ("not needed by the shell gate", LOST)


def _shell(args: argparse.Namespace) -> Iterator[str]:
    if args.gate == "trace":
        yield "the trace gate needs no patched bash"
        return
    shell = find_bash()
    version = _start([shell, "--norc", "-c", 'echo "$BASH_VERSION"']).stdout.strip()
    if not version:
        raise BrokerError(f"{shell} does not work; `execbroker build-bash` makes a new one")
    yield f"{shell}, bash {version.decode(errors='replace')}"


async def _trial(setup: Setup, script: str) -> ExecResult:
    with ExitStack() as stack:
        async with EscalationSession(
            Lease(msgspec.structs.replace(setup, one_call=True))
        ) as session:
            # A log that stayed would be the user's latest session to `audit show`.
            stack.callback(files.discard, session.audit_path)
            return await session.exec(script, timeout=_PATIENCE)


def _trial_setup(
    args: argparse.Namespace, policy: AnyPolicy | None, connect: ConnectPolicy | None = None
) -> Setup:
    """The user's gate and sandbox, with none of the user's rules."""
    chosen = args.settings
    settings = Settings(
        gate=args.gate, sandbox=args.sandbox, image=chosen.image, engine=chosen.engine
    )
    return make_setup(
        policy,
        connect_policy=connect,
        workspace=args.workspace,
        settings=settings,
        on_notice=lambda _: None,
    )


def _outcome(result: ExecResult) -> str:
    return f"status {result.exit_code}, output {result.output.decode(errors='replace')!r}"


def _gate(args: argparse.Namespace) -> Iterator[str]:
    asked: list[ExecRequest] = []

    async def deny(request: ExecRequest) -> Verdict:
        asked.append(request)
        return Verdict(action="deny", reason="a trial")

    result = anyio.run(_trial, _trial_setup(args, deny), "/bin/sh -c 'exit 0'")
    if not asked or result.exit_code != 1:
        raise BrokerError(f"a trial exec was not denied as it should be: {_outcome(result)}")
    yield f"the {asked[0].gate} gate caught and denied a trial exec"


def _run(args: argparse.Namespace) -> Iterator[str]:
    result = anyio.run(_trial, load_setup(args), "exit 42")
    if result.exit_code != 42:
        raise BrokerError(f"a trial command failed: {_outcome(result)}")
    yield "a trial command ran with your rules"


def _limits(args: argparse.Namespace) -> Iterator[str]:
    wanted = args.settings.limits
    if not wanted.any:
        yield "none are set"
        return
    setup = load_setup(args)
    amounts = f"memory {wanted.memory or 'unlimited'}, processes {wanted.processes or 'unlimited'}"
    backend = setup.choose_backend() if setup.backend.has_image else None
    with closing(Limits(setup)) as trial:
        if trial.cgroup:
            yield f"{amounts}; enforced by a cgroup"
        elif isinstance(backend, Container) and backend.limit_flags:
            yield f"{amounts}; enforced by the keeper, under a ceiling from {backend.image.engine}"
        else:
            why = "the engine cannot set limits here" if backend else trial.why_no_cgroup
            yield f"{amounts}; enforced by the keeper\nno cgroup: {why}"


def _network(args: argparse.Namespace) -> Iterator[str]:
    """The trial connection is denied, so nothing is looked up or dialled outside."""
    setup = load_setup(args)
    wanted = setup.policy.gives_hosts or setup.expose
    if (kind := backend_named(args.sandbox)).no_network:
        yield "" if wanted else kind.cannot_enforce_hosts()
        if wanted:
            yield f"host rules and exposed ports have no effect: {kind.cannot_enforce_hosts()}"
        return
    try:
        proxy = Proxy.choose(setup.settings.network.proxy, os.environ) if wanted else None
    except ValueError as error:
        raise BrokerError(f"{error}: correct HTTPS_PROXY, or set network.proxy") from None
    asked: list[Connection] = []

    async def deny(connection: Connection) -> Verdict:
        asked.append(connection)
        return Verdict.deny("a trial")

    script = '[ "$BASH_VERSION" ] || exit 99; exec 3<>/dev/tcp/trial.example/443 && read -r <&3'
    trial = _trial_setup(args, None, deny)
    if verdict := trial.policy.judge_host(Connection("trial.example", 443), None):
        yield f"not tried, since {verdict.rule} denies the trial's host"
        return
    result = anyio.run(_trial, trial, script)
    if [each.host for each in asked] == ["trial.example"]:
        through = f"; allowed ones go through {proxy.host}:{proxy.port}" if proxy else ""
        yield f"a trial connection was judged by its host name and denied{through}"
    elif result.exit_code == 99:
        yield "not tried, since the sandbox has no bash"
    else:
        problem = f"host rules cannot work, as a trial connection was not seen: {_outcome(result)}"
        if wanted:
            raise BrokerError(problem)
        yield from ("", problem)


CHECKS = (
    Check("programs", _programs),
    Check("workspace", _workspace),
    Check("rules", _rules),
    Check("settings", _settings),
    Check("layers", _layers, ("workspace", "settings")),
    Check("surfaces", _surfaces, ("programs", "workspace", "settings")),
    Check("variables", _variables, ("settings",)),
    Check("state", _state),
    Check("sandbox", _sandbox, ("programs", "workspace", "settings")),
    Check("ptrace", _ptrace, ("programs", "settings")),
    Check("shell", _shell, ("ptrace",)),
    Check("gate", _gate, ("state", "sandbox", "shell")),
    Check("run", _run, ("rules", "gate")),
    Check("limits", _limits, ("run",)),
    Check("network", _network, ("run",)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser, audit=False)


def _show(outcome: str, name: str, text: str) -> None:
    first, *rest = map(printable, text.split("\n"))
    print(f"{outcome:6}{name:11}{first}", *rest, sep="\n" + " " * 17, flush=True)


def main(args: argparse.Namespace) -> int:
    passed: set[str] = set()
    for name, attempt, needs in CHECKS:
        if missing := [need for need in needs if need not in passed]:
            _show("skip", name, f"needs {' and '.join(missing)}")
            continue
        try:
            found, *warnings = attempt(args)
        except (BrokerError, OSError) as error:
            _show("FAIL", name, describe(error) if isinstance(error, OSError) else str(error))
            continue
        passed.add(name)
        if found:
            _show("ok", name, found)
        for warning in warnings:
            _show("warn", name, warning)
    return 0 if len(passed) == len(CHECKS) else 1
