"""`execbroker serve`: one warm session for `execbroker-bash`, alone or around an agent."""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import resource
import shutil
import signal
import socket
import stat
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from anyio.from_thread import BlockingPortal, start_blocking_portal
from msgspec.structs import replace

from ..approval.inbox import Inbox
from ..approval.own_terminal import in_foreground, ring
from ..base import linux
from ..base.application_call import ApplicationCall
from ..base.locations import native
from ..base.locks import locked_folder
from ..base.paths import touches
from ..base.rlimits import restore_descriptor_limit
from ..base.text import printable, quote, say, say_without_waiting
from ..dropin.listener import VARIABLE, DropInShell, default_socket
from ..dropin.served import ServedAgent
from ..errors import BrokerError
from ..keeper.job import STOP_GRACE, STOPPED, WAS_STOPPED
from ..question import Question
from ..runtime.collect import collect
from ..runtime.launch import LaunchSpec
from ..runtime.owner import Lease, Owner
from .options import add_approval_options, add_server_options, load_setup
from .run import PASSED_ON, not_ignored, restore_locale
from .summary import sum_up

_SHELL_VARIABLES = ("SHELL", "CLAUDE_CODE_SHELL")
_TMPDIR_VARIABLE = "CLAUDE_CODE_TMPDIR"
_PR_SET_PDEATHSIG = 1
_STOP_PATIENCE = 1.0  # seconds, since a command may ignore Ctrl-Z
_UNCOVERED = "`execbroker agent` runs a whole agent in the sandbox"


class _RingingInbox(Inbox):
    """The agent has the screen, so a question only rings the bell."""

    answered_in = "`execbroker approvals`"

    def __init__(self, instead_of: Inbox) -> None:
        super().__init__()
        self.presence = instead_of.presence

    def _announce(self, question: Question) -> None:
        ring()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] [-- AGENT [ARG…]]"
    add_server_options(parser)
    add_approval_options(parser)
    parser.add_argument("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    restore_locale()
    setup = load_setup(args)
    if argv and isinstance(setup.approver, Inbox):
        setup = replace(setup, approver=_RingingInbox(setup.approver))
    lease = Lease(setup)
    with (
        ExitStack() as afterwards,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(lease) as owner,
    ):
        afterwards.callback(sum_up, owner)
        # A sandbox that cannot start is reported now, and not to the agent.
        if (first := portal.call(collect, owner, LaunchSpec(":"))).exit_code:
            raise BrokerError(f"the shell does not start: {printable(os.fsdecode(first.output))}")
        if not argv:
            return _serve(portal, owner)
        name, agent = os.path.basename(argv[0]), ServedAgent(owner.scratch.tmpdir)
        if owner.entry is not None:
            owner.entry.amend(agent=name)
        if name == "codex":
            say(f"Codex starts /bin/bash itself, so its commands are NOT sandboxed: {_UNCOVERED}")
        restored = (*_SHELL_VARIABLES, _TMPDIR_VARIABLE)
        shell = portal.call(
            lambda: DropInShell(owner, ApplicationCall(None), restored=restored, agent=agent)
        )
        status = _run_agent(shell, owner, argv)
        if owner.stopped:
            portal.call(_finish_stop, owner)
            status = STOPPED
    if not agent.used_shell and status not in (126, 127):
        say(
            f"{printable(name)} never used execbroker's shell, so any command that it ran was"
            f" outside the sandbox: {_UNCOVERED}"
        )
    if status < 0:  # a calling shell stops its loop only for a real death by Ctrl-C
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


def _serve(portal: BlockingPortal, owner: Owner) -> int:
    workspace = owner.setup.workspace.root
    named = os.environ.get(VARIABLE)
    address = os.path.abspath(named) if named else default_socket(workspace)
    folder = os.path.dirname(address)
    # `can_write` would count /tmp too, but the sandbox writes only a /tmp of its own.
    if touches(address, owner.writable.folders):
        raise BrokerError(f"the sandbox could replace {quote(address)}: change {VARIABLE}")
    owner.writable.relied_on[address] = "the socket of `serve`"
    if not named and folder != os.path.dirname(owner.scratch.path):
        raise BrokerError(f"{quote(folder)} is not private: name a socket in {VARIABLE}")
    with ExitStack() as stack:
        woken, waker = map(stack.enter_context, socket.socketpair())
        waker.setblocking(False)

        def wake() -> None:
            with suppress(OSError):  # A signal has come first.
                waker.send(b"\0")

        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(waker.fileno()))
        for number in not_ignored(PASSED_ON):
            signal.signal(number, lambda *_: None)
        with locked_folder(folder):  # of two that start together, one must lose
            _clear(address, workspace)
            shell = portal.call(lambda: DropInShell(owner, ApplicationCall(None), address=address))
            stack.callback(shell.close)
        say(f"serving {printable(workspace)} at {printable(address)}")
        owner.exit_when_stopped(wake)
        woken.recv(1)
    if owner.stopped:
        portal.call(_finish_stop, owner)
    return 0


async def _finish_stop(owner: Owner) -> None:
    """Leaving the session would kill the commands that a stop has only just asked to end."""
    for job in list(owner.jobs):
        await job.gone.wait()
    say_without_waiting(WAS_STOPPED)


def _clear(address: str, workspace: str) -> None:
    """Remove a socket that a killed broker left, and nothing else."""
    try:
        if not stat.S_ISSOCK(os.lstat(address).st_mode):
            raise BrokerError(f"{quote(address)} exists and is not a socket")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(address)
    except FileNotFoundError:
        return
    except ConnectionRefusedError:
        os.unlink(address)
        return
    raise BrokerError(f"{quote(workspace)} is already served at {quote(address)}")


def _launcher(argv: Sequence[str]) -> list[str]:
    """A `#!/usr/bin/env bash` launcher would find our bash, and put the agent in the sandbox."""
    program, bash = shutil.which(argv[0]), shutil.which("bash")
    if program and bash:
        with suppress(OSError), open(program, "rb") as file:
            if re.match(rb"#![ \t]*\S*/env[ \t]+bash[ \t]*\n", file.read(256)):
                return [bash, program, *argv[1:]]
    return list(argv)


def _in_foreground() -> bool:
    with suppress(BrokerError, OSError):
        return in_foreground()
    return False


def _is_running_client(pid: int) -> bool:
    """Whether it is a drop-in shell of our own job that has yet to stop."""
    try:
        return (
            os.getpgid(pid) == os.getpgrp()
            and os.path.samefile(f"/proc/{pid}/exe", native("execbroker-bash"))
            and not linux.is_stopped(pid)
        )
    except OSError:
        return False


def _suspend() -> None:
    """Stop last. A Ctrl-Z that we relayed only after `fg` would stop the job a second time."""
    deadline = time.monotonic() + _STOP_PATIENCE
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        while _is_running_client(pid) and time.monotonic() < deadline:
            time.sleep(0.005)
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


def _run_agent(shell: DropInShell, owner: Owner, argv: Sequence[str]) -> int:
    """Its status, or minus the signal that killed it."""
    env = {
        **os.environ,
        **shell.env,
        **dict.fromkeys(_SHELL_VARIABLES, str(shell.path)),
        _TMPDIR_VARIABLE: owner.scratch.tmpdir,
        "PATH": f"{shell.path.parent}:{os.environ.get('PATH', os.defpath)}",
    }
    agent: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if agent is None:
            early.append(number)
        # The terminal sends these two to the whole group, and twice may mean "quit" to an agent.
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
            with suppress(ProcessLookupError):
                if agent.returncode is None:
                    os.kill(agent.pid, number)

    def end_agent() -> None:
        pass_on(signal.SIGTERM, None)
        pass_on(signal.SIGCONT, None)
        timer = threading.Timer(STOP_GRACE, pass_on, [signal.SIGKILL, None])
        timer.daemon = True
        timer.start()

    owner.exit_when_stopped(end_agent)
    for number in not_ignored(PASSED_ON):
        signal.signal(number, pass_on)
    if signal.getsignal(signal.SIGTSTP) is not signal.SIG_IGN:
        # In the foreground we stop when the agent has, below.
        signal.signal(signal.SIGTSTP, lambda *_: None if _in_foreground() else _suspend())
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        restore_descriptor_limit()
        # Left behind by a killed broker, it could come to find the real bash on its PATH.
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))

    try:
        agent = subprocess.Popen(_launcher(argv), env=env, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        say(f"cannot start {printable(argv[0])}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    for pending in early:
        os.kill(agent.pid, pending)
    while os.WIFSTOPPED(status := os.waitpid(agent.pid, os.WUNTRACED)[1]):
        if _in_foreground():  # the user's shell gets the terminal back only if we stop too
            _suspend()
            os.kill(agent.pid, signal.SIGCONT)
    agent.returncode = os.waitstatus_to_exitcode(status)
    return agent.returncode
