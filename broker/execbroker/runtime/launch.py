"""Starting an application's command in the sandbox, behind the session's gate."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from io import FileIO

import anyio
from msgspec import Struct, field

from ..base.application_call import ApplicationCall
from ..base.ending import Ending
from ..base.locations import native
from ..base.paths import touches
from ..base.tasks import race
from ..bash import find_bash
from ..decision.judge import OWN_SHELL
from ..errors import BrokerError, SandboxError
from ..keeper.job import Job
from ..keeper.places import Place
from ..keeper.refusals import Refusals, reads_commands
from ..keeper.root import PATIENCE, open_pty
from ..keeper.spawn import Spawn, own_attributes
from ..keeper.tree import Tree
from ..model import Command, Verdict
from ..wire.line import Line
from .owner import Owner
from .shell_gate import LOWEST_NUMBER, ShellGate, overlay


class Pty(Struct, frozen=True):
    """Asks that a command get a pty as its controlling terminal."""

    numbers: Sequence[int]
    """The command's descriptors that are to be on it."""
    foreground: bool
    begin: Callable[[FileIO], None]
    """Is given the master, which is non-blocking, before the command starts. It then owns that."""


class LaunchSpec(Struct, frozen=True):
    """A command to start in the sandbox. `EscalationSession.spawn` describes the first fields."""

    command: str | Sequence[str]
    cwd: str | os.PathLike[str] | None = None
    env: Mapping[str, str] | None = None
    fds: Mapping[int, int] = field(default_factory=dict)
    timeout: float | None = None
    notify: Callable[[str], None] | None = None
    """Gets the notices about this command, in place of the session's own function."""
    explains: bool = True
    """Whether `notify` also gets the refusals of a failed command. Otherwise the caller shows
    those, from `job.tree.refusals`."""
    watched_live: bool = True
    """False if nobody sees the output before the end, so that even a shell is one command."""
    pty: Pty | None = None
    verdict: Verdict | None = None
    """Set if the application chose the program itself, which is then not judged."""
    allowlist: bool = False
    """Whether it gets only the allowlist of variables, whatever the surface."""
    is_native: bool = False
    """Whether the program is execbroker's own and starts no other, so that it needs no shell."""


class Start(Struct, frozen=True):
    """The first process of a tree."""

    argv: tuple[str, ...]
    is_shell: bool
    """Whether the program is the session's own shell, whatever `argv[0]` says."""
    cwd: str
    env: dict[str, str]
    fds: Mapping[int, int]
    attributes: Sequence[int]
    is_native: bool = False


Begin = Callable[[Owner, LaunchSpec, ApplicationCall], Awaitable[Job]]


async def start(owner: Owner, spec: LaunchSpec, begin: Begin | None = None) -> Job:
    """Call this from the application's own task, whose context the command's requests then get.

    `begin` starts the command in another place than the session's sandbox.
    """
    check(spec)
    app_call = ApplicationCall(owner.setup.carry)
    with anyio.move_on_after(None if spec.timeout is None else spec.timeout + PATIENCE) as starting:
        try:
            await anyio.lowlevel.checkpoint_if_cancelled()  # A cancelled caller starts nothing.
            owner.require_running()
            owner.starting.add(starting)
            await owner.reloader.before_command(app_call)
            await owner.places.prepare()
            owner.variables.tell_withheld(owner.setup.notify)
            job = await (begin or _begin)(owner, spec, app_call)
        except ValueError as error:
            raise BrokerError(f"cannot run the command: {error}") from None
        except OSError as error:
            raise BrokerError(f"cannot run the command: {error.strerror}") from None
        finally:
            owner.starting.discard(starting)
    if starting.cancelled_caught:
        owner.require_running()
        raise SandboxError("the sandbox did not start within the command's timeout")
    if spec.timeout is not None:
        owner.start(job.enforce_timeout, app_call.clock.limit(spec.timeout))
    return job


async def _begin(owner: Owner, spec: LaunchSpec, app_call: ApplicationCall) -> Job:
    directory = os.path.abspath(os.path.join(owner.setup.workspace.root, spec.cwd or ""))
    variables = owner.variables.allowlisted if spec.allowlist else owner.variables
    env, command = owner.keyring.concealed(spec.env or {}), spec.command
    tree = sandbox_tree(owner, {}, spec.notify or owner.setup.notify, app_call)
    if not spec.watched_live:
        tree.refusals.tell = None
    tree.allowlist = spec.allowlist
    # In a container the program is looked up on PATH, so with another PATH it could be any.
    tree.first = None if tree.image and "PATH" in env else spec.verdict
    argv = _script(command) if isinstance(command, str) else tuple(map(os.fspath, command))
    with ExitStack() as undo, ExitStack() as lent:
        line = undo.enter_context(await tree.place.keeper.open_job())
        # Only now is the backend certain, and with it the variables that name the caches.
        tree.env = began = variables.sandbox | {"PWD": directory}
        fds = await open_descriptors(line, spec, lent)
        is_shell = isinstance(command, str)
        first = Start(
            argv, is_shell, directory, {**began, **env}, fds, own_attributes(), spec.is_native
        )
        job = behind_gate(owner, line, tree, first)
        undo.pop_all()
    if spec.explains:
        job.on_end.append(tree.explain_failure)
    return job


async def open_descriptors(line: Line, spec: LaunchSpec, lent: ExitStack) -> Mapping[int, int]:
    """The command's descriptors, with its pty if it has one. Close `lent` once it has started."""
    if spec.pty is None:
        return spec.fds
    master, slave = await open_pty(line, spec.pty.foreground)
    lent.callback(os.close, slave)
    os.set_blocking(master, False)
    spec.pty.begin(FileIO(master, "r+"))
    return {**spec.fds, **dict.fromkeys(spec.pty.numbers, slave)}


def sandbox_tree(
    owner: Owner,
    env: Mapping[str, str],
    notify: Callable[[str], None],
    app_call: ApplicationCall,
    place: Place | None = None,
) -> Tree:
    """A new tree in the session's sandbox, or in the one at `place`."""
    if loss := owner.places.loss():
        notify(loss)
    refusals = Refusals(notify)
    refusals.last_word, refusals.offers = owner.last_word, owner.openings
    refusals.ends_session = owner.setup.one_call
    return Tree(
        place=place or owner.places.sandbox,
        can_write=owner.writable.can_write,
        image=owner.places.image,
        env=env,
        notify=notify,
        refusals=refusals,
        app_call=app_call,
    )


def behind_gate(owner: Owner, line: Line, tree: Tree, first: Start) -> Job:
    """`line` leads to a new job keeper in the sandbox. If this returns, the job owns it."""
    owner.require_running()
    launch = _behind_trace_gate if owner.setup.gate == "trace" else _behind_shell_gate
    job = launch(owner, line, tree, first)
    job.argv = first.argv
    return job


def check(spec: LaunchSpec) -> None:
    env = spec.env or {}
    if spec.timeout is not None and not spec.timeout > 0:
        raise BrokerError(f"a timeout must be more than 0 seconds, not {spec.timeout}")
    if not isinstance(spec.command, str) and not spec.command:
        raise BrokerError("the command is empty")
    if bad := [name for name in env if not name or "=" in name]:
        raise BrokerError(f"{bad[0]!r} cannot be the name of a variable")
    if bad := [name for name in env if not isinstance(env[name], str | os.PathLike)]:
        raise BrokerError(f"the value of the variable {bad[0]} must be text")
    if not all(isinstance(word, str | os.PathLike) for word in spec.command):
        raise BrokerError("a command must be text, or a list of words")
    # If these two faults were found any later, they would look like the keeper's death.
    for number, fd in spec.fds.items():
        if not 0 <= number < 2**31:
            raise BrokerError(f"{number} cannot be the number of a descriptor")
        try:
            os.fstat(fd)
        except OSError:
            raise BrokerError(f"the application's descriptor {fd} is not open") from None


def _script(script: str) -> tuple[str, ...]:
    return ("bash", "-c", *(["--"] if script.startswith(("-", "+")) else []), script)


def _past_overlays(owner: Owner, shell: str) -> str:
    """A sandbox can replace a link in an overlay for installs, so the broker follows it."""
    overlaid = [overlay.real for overlay in owner.places.profile.installs]
    return os.path.realpath(shell) if overlaid and touches(shell, overlaid) else shell


def _own_shell(owner: Owner, tree: Tree) -> str:
    """The session's own shell is not judged, so the sandbox must not get to choose it.

    A bash in an overlay for installs is passed over, since a command could replace it there.
    """
    for folder in owner.variables.safe_path(tree.can_write).split(os.pathsep):
        shell = shutil.which("bash", path=folder)
        if shell and not any(
            each.takes(os.path.realpath(shell)) for each in owner.places.profile.installs
        ):
            return shell
    return "/bin/sh"


def _behind_trace_gate(owner: Owner, line: Line, tree: Tree, first: Start) -> Job:
    program, argv = first.argv[0], first.argv
    if first.is_shell:
        program = tree.place.keeper.launch.shell or _own_shell(owner, tree)
        if argv[0] == "bash":
            argv = (os.path.basename(program), *argv[1:])  # BusyBox goes by this name.
        program = _past_overlays(owner, program)
        tree.first = OWN_SHELL
    command = Command(program=program, argv=argv, cwd=first.cwd, env=first.env)
    return owner.start_job(line, Spawn(command, first.fds, first.attributes), tree, traced=True)


def _behind_shell_gate(owner: Owner, line: Line, tree: Tree, first: Start) -> Job:
    """Even a program is started by the shell, since only the shell asks for verdicts."""
    shell = first.argv[0] if first.is_native else _past_overlays(owner, find_bash())
    if first.is_shell or first.is_native:
        argv = first.argv
    elif first.argv[0] == "bash":
        argv = ("bash", "-c", 'exec -a bash "$@"', "bash", shell, *first.argv[1:])
    else:
        argv = ("bash", "-c", 'exec -- "$@"', "bash", *first.argv)
    number = next(n for n in itertools.count(LOWEST_NUMBER) if n not in first.fds)
    command = Command(
        program=native("execve-wrapper"),
        argv=("execve-wrapper", shell, *argv),
        cwd=first.cwd,
        env=first.env | overlay(number),
    )
    tree.first = tree.first if first.is_native else OWN_SHELL
    tree.refusals.at_once = reads_commands(first.argv)
    gate = ShellGate()
    try:
        with gate.client:
            spawn = Spawn(command, {**first.fds, number: gate.number}, first.attributes)
            job = owner.start_job(line, spawn, tree, traced=False)
    except BaseException:
        gate.close()
        raise
    job.on_end.append(partial(_record_exit, owner, tree))
    serve = partial(gate.serve, owner.requests, owner.workers, tree)
    owner.start(race, serve, job.gone.wait)
    return job


def _record_exit(owner: Owner, tree: Tree, ending: Ending) -> None:
    if tree.root is not None:
        owner.recorder.exit(tree.root, ending)
