"""Starting a host's command in the sandbox, behind the session's gate."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from functools import partial

import anyio

from ..errors import BrokerError
from ..locations import native
from ..model import Command
from .broker import Broker
from .job import Ending, Job
from .judge import OWN_SHELL
from .origin import Origin
from .shell_gate import LOWEST_NUMBER, ShellGate, overlay
from .spawn import Spawn, own_attributes
from .tasks import race


async def start(
    broker: Broker,
    command: str | Sequence[str],
    cwd: str | os.PathLike[str] | None,
    env: Mapping[str, str],
    fds: Mapping[int, int],
) -> Job:
    if not isinstance(command, str) and not command:
        raise BrokerError("the command is empty")
    if bad := [name for name in env if not name or "=" in name]:
        raise BrokerError(f"{bad[0]!r} cannot be the name of a variable")
    if bad := [name for name in env if not isinstance(env[name], str | os.PathLike)]:
        raise BrokerError(f"the value of the variable {bad[0]} must be text")
    if not all(isinstance(word, str | os.PathLike) for word in command):
        raise BrokerError("a command must be text, or a list of words")
    for number, fd in fds.items():
        _check_descriptor(number, fd)
    await anyio.lowlevel.checkpoint_if_cancelled()  # a cancelled caller starts nothing
    broker.require_open()
    directory = os.path.abspath(os.path.join(broker.setup.workspace.root, cwd or ""))
    began = broker.env | broker.profile.env | {"PWD": directory}
    try:
        return await _behind_shell_gate(broker, command, directory, began, env, fds)
    except ValueError as error:
        raise BrokerError(f"cannot run the command: {error}") from None
    except OSError as error:
        raise BrokerError(f"cannot run the command: {error.strerror}") from None


def _check_descriptor(number: int, fd: int) -> None:
    """Found any later, either fault would look like the keeper's death."""
    if not 0 <= number < 2**31:
        raise BrokerError(f"{number} cannot be the number of a descriptor")
    try:
        os.fstat(fd)
    except OSError:
        raise BrokerError(f"the host's descriptor {fd} is not open") from None


def _shell_argv(shell: str, command: str | Sequence[str]) -> tuple[str, ...]:
    """A program is started by the shell as well, since only the shell asks."""
    if isinstance(command, str):
        return ("bash", "-c", "--", command) if command[:1] in "-+" else ("bash", "-c", command)
    if command[0] == "bash":
        return ("bash", "-c", 'exec -a bash "$@"', "bash", shell, *command[1:])
    return ("bash", "-c", 'exec -- "$@"', "bash", *command)


async def _behind_shell_gate(
    broker: Broker,
    command: str | Sequence[str],
    cwd: str,
    began: dict[str, str],
    env: Mapping[str, str],
    fds: Mapping[int, int],
) -> Job:
    number = next(n for n in itertools.count(LOWEST_NUMBER) if n not in fds)
    first = Command(
        program=native("execve-wrapper"),
        argv=("execve-wrapper", broker.shell, *_shell_argv(broker.shell, command)),
        cwd=cwd,
        env={**began, **env, **overlay(number)},
    )
    gate = ShellGate()
    try:
        with gate.client:
            spawn = Spawn(first, {**fds, number: gate.number}, own_attributes())
            job = await broker.start_in_sandbox(spawn)
    except BaseException:
        gate.close()
        raise
    origin = broker.sandbox_origin(began, OWN_SHELL)
    job.on_end = partial(_record_exit, broker, origin)
    serve = partial(gate.serve, broker.start, partial(broker.serve_wrapper, origin))
    broker.start(race, serve, job.gone.wait)
    return job


def _record_exit(broker: Broker, origin: Origin, ending: Ending) -> None:
    if origin.root is not None:
        broker.recorder.exit(origin.root, ending)
