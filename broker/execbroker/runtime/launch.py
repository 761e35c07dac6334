"""Starting a host's command in the sandbox, behind the session's gate."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from io import FileIO
from typing import NamedTuple

import anyio
from msgspec import Struct

from ..base.hostcall import HostCall
from ..base.locations import native
from ..base.tasks import race
from ..bash import find_bash
from ..decision.judge import OWN_SHELL
from ..errors import BrokerError
from ..keeper.job import Ending, Job
from ..keeper.root import open_pty
from ..keeper.spawn import Spawn, own_attributes
from ..keeper.tree import Tree
from ..model import Command, Verdict
from ..wire.line import Line
from .owner import Broker
from .shell_gate import LOWEST_NUMBER, ShellGate, overlay


class Pty(NamedTuple):
    """Asks that a command get a pty as its controlling terminal."""

    numbers: Sequence[int]
    """The command's descriptors that are to be on it."""
    foreground: bool
    begin: Callable[[FileIO], None]
    """Comes to own the master, which is non-blocking, before the command starts."""


class Interpreter(list[str]):
    """The words of the command that runs a script for `exec_code`, and what else that needs."""

    verdict: Verdict | None = None
    """If the host chose the program, which is then not judged."""
    fds: Mapping[int, int] = {}


class Shell(Struct, frozen=True):
    """The session's own shell, with all of its arguments."""

    argv: tuple[str, ...]


async def start(
    broker: Broker,
    caller: HostCall,
    command: str | Sequence[str],
    cwd: str | os.PathLike[str] | None,
    env: Mapping[str, str],
    fds: Mapping[int, int],
    notify: Callable[[str], None],
    pty: Pty | None = None,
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
    variables, first = broker.variables, None
    if isinstance(command, Interpreter):
        variables, first, fds = variables.allowlisted, command.verdict, {**fds, **command.fds}
    began = variables.sandbox | {"PWD": directory}
    if broker.places.image and "PATH" in env:
        first = None  # the interpreter is looked up there, so it may not be the image's
    tree = Tree(
        place=broker.places.sandbox,
        can_write=broker.places.image or broker.places.can_write,
        env=began,
        notify=notify,
        host_call=caller,
        first=first,
        allowlist=isinstance(command, Interpreter),
    )
    words = _script(command) if isinstance(command, str) else tuple(map(os.fspath, command))
    try:
        with ExitStack() as undo, ExitStack() as lent:
            line = undo.enter_context(await tree.place.keeper.open_job())
            if pty is not None:
                master, slave = await open_pty(line, pty.foreground)
                lent.callback(os.close, slave)
                os.set_blocking(master, False)
                pty.begin(FileIO(master, "r+"))
                fds = {**fds, **dict.fromkeys(pty.numbers, slave)}
            job = launch(
                broker, line, tree, words, directory, {**began, **env}, fds, own_attributes()
            )
            tree.place.keeper.explain_expiry(job)
            undo.pop_all()
        return job
    except ValueError as error:
        raise BrokerError(f"cannot run the command: {error}") from None
    except OSError as error:
        raise BrokerError(f"cannot run the command: {error.strerror}") from None


def launch(
    broker: Broker,
    line: Line,
    tree: Tree,
    command: Shell | tuple[str, ...],
    cwd: str,
    env: dict[str, str],
    fds: Mapping[int, int],
    attributes: Sequence[int],
) -> Job:
    """`line` is a new job keeper's, in the sandbox. If this returns, the job owns it."""
    behind_gate = _behind_trace_gate if broker.setup.gate == "trace" else _behind_shell_gate
    job = behind_gate(broker, line, tree, command, cwd, env, fds, attributes)
    job.moved, job.clock = tree.moved, tree.host_call.clock
    return job


def _check_descriptor(number: int, fd: int) -> None:
    """Found any later, either fault would look like the keeper's death."""
    if not 0 <= number < 2**31:
        raise BrokerError(f"{number} cannot be the number of a descriptor")
    try:
        os.fstat(fd)
    except OSError:
        raise BrokerError(f"the host's descriptor {fd} is not open") from None


def _script(script: str) -> Shell:
    return Shell(("bash", "-c", *(["--"] if script.startswith(("-", "+")) else []), script))


def _shell(broker: Broker, tree: Tree) -> str:
    if call := tree.place.keeper.call:
        return call.shell or "/bin/sh"
    return shutil.which("bash", path=broker.variables.safe_path(tree.can_write)) or "/bin/sh"


def _behind_trace_gate(
    broker: Broker,
    line: Line,
    tree: Tree,
    command: Shell | tuple[str, ...],
    cwd: str,
    env: dict[str, str],
    fds: Mapping[int, int],
    attributes: Sequence[int],
) -> Job:
    if isinstance(command, Shell):
        # The session's own shell is not judged, so the sandbox must not get to choose it.
        program, command = _shell(broker, tree), command.argv
        if command[0] == "bash":
            command = (os.path.basename(program), *command[1:])  # BusyBox goes by this name
        tree.first = OWN_SHELL
    else:
        program = command[0]
    first = Command(program=program, argv=command, cwd=cwd, env=env)
    return broker.start_job(line, Spawn(first, fds, attributes), tree, traced=True)


def _behind_shell_gate(
    broker: Broker,
    line: Line,
    tree: Tree,
    command: Shell | tuple[str, ...],
    cwd: str,
    env: dict[str, str],
    fds: Mapping[int, int],
    attributes: Sequence[int],
) -> Job:
    """Even a program is started by the shell, since only the shell asks."""
    shell = find_bash()
    if isinstance(command, Shell):
        argv = command.argv
    elif command[0] == "bash":
        argv = ("bash", "-c", 'exec -a bash "$@"', "bash", shell, *command[1:])
    else:
        argv = ("bash", "-c", 'exec -- "$@"', "bash", *command)
    number = next(n for n in itertools.count(LOWEST_NUMBER) if n not in fds)
    first = Command(
        program=native("execve-wrapper"),
        argv=("execve-wrapper", shell, *argv),
        cwd=cwd,
        env=env | overlay(number),
    )
    tree.first = OWN_SHELL
    gate = ShellGate()
    try:
        with gate.client:
            spawn = Spawn(first, {**fds, number: gate.number}, attributes)
            job = broker.start_job(line, spawn, tree, traced=False)
    except BaseException:
        gate.close()
        raise
    job.on_end.append(partial(_record_exit, broker, tree))
    serve = partial(gate.serve, broker.start, partial(broker.take_wrapper, tree))
    broker.start(race, serve, job.gone.wait)
    return job


def _record_exit(broker: Broker, tree: Tree, ending: Ending) -> None:
    if tree.root is not None:
        broker.recorder.exit(tree.root, ending)
