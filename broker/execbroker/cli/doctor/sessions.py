"""The checks that try a whole session."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing

import anyio
import msgspec

from ...audit import files
from ...errors import BrokerError
from ...limits.session import Limits
from ...model import Connection, ExecRequest, Verdict
from ...network.proxies.address import Proxy
from ...policy.source import AnyPolicy, ConnectPolicy
from ...result import ExecResult
from ...runtime.owner import Lease
from ...sandbox.backends.choose import backend_named
from ...sandbox.backends.container import Container
from ...session import EscalationSession
from ...settings import Settings
from ...setup import Setup, make_setup
from ..options import load_setup
from .machine import PATIENCE


async def _trial(setup: Setup, script: str) -> ExecResult:
    lease = Lease(msgspec.structs.replace(setup, one_call=True))
    with ExitStack() as stack:
        async with EscalationSession(lease) as session:
            lease.owner.variables.told = True  # That notice is for the first real session.
            # A log that stayed would be the user's latest session to `audit show`.
            stack.callback(files.discard, session.audit_path)
            return await session.exec(script, timeout=PATIENCE)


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


def check_gate(args: argparse.Namespace) -> Iterator[str]:
    asked: list[ExecRequest] = []

    async def deny(request: ExecRequest) -> Verdict:
        asked.append(request)
        return Verdict(action="deny", reason="a trial")

    result = anyio.run(_trial, _trial_setup(args, deny), "/bin/sh -c 'exit 0'")
    if not asked or result.exit_code != 1:
        raise BrokerError(f"a trial exec was not denied as it should be: {_outcome(result)}")
    yield f"the {asked[0].gate} gate caught and denied a trial exec"


def check_run(args: argparse.Namespace) -> Iterator[str]:
    result = anyio.run(_trial, load_setup(args), "exit 42")
    if result.exit_code != 42:
        raise BrokerError(f"a trial command failed: {_outcome(result)}")
    yield "a trial command ran with your rules"


def check_limits(args: argparse.Namespace) -> Iterator[str]:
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


def check_network(args: argparse.Namespace) -> Iterator[str]:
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
